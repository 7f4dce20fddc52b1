//! Says when Envoy refuses requests for lack of memory, which Envoy itself only counts.

use std::{convert::Infallible, fs, time::Duration};

use super::Dir;
use crate::base::{client::Client, fault::Fault};

const PERIOD: Duration = Duration::from_secs(2);
const GAUGE: &str = "overload.envoy.overload_actions.stop_accepting_requests.active";

pub async fn watch(dir: Dir) -> Infallible {
    let (client, mut fault) = (Client::plain(), Fault::new("accepting requests", "Envoy"));
    loop {
        tokio::time::sleep(PERIOD).await;
        let Ok(admin) = fs::read_to_string(&dir.admin) else { continue };
        match client.get(&format!("http://{admin}/stats?type=Gauges&filter={GAUGE}")).await {
            Ok(page) if page.trim_ascii_end().ends_with(b": 1") => {
                fault.fail("it is overloaded: its heap has reached 80% of --envoy-memory-limit");
            }
            Ok(_) => fault.clear(),
            Err(_) => {}
        }
    }
}
