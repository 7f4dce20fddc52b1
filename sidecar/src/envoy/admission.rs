//! Follows whether Envoy admits requests. It only counts those that it refuses for lack of memory, and `usher drain`
//! does not pass through the sidecar.

use std::{convert::Infallible, fs, time::Duration};

use tokio::sync::watch;

use super::Dir;
use crate::base::{client::Client, fault::Fault};

const PERIOD: Duration = Duration::from_secs(2);
const OVERLOADED: &str = "overload.envoy.overload_actions.stop_accepting_requests.active";
const LIVE: &str = "server.live";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Admission {
    /// Or not known to be anything else.
    #[default]
    Open,
    Overloaded,
    Draining,
}

pub async fn watch(dir: Dir, admission: watch::Sender<Admission>) -> Infallible {
    let client = Client::plain();
    let mut fault = Fault::new("accepting requests", "Envoy");
    loop {
        tokio::time::sleep(PERIOD).await;
        let Ok(admin) = fs::read_to_string(&dir.admin) else { continue };
        let Ok(page) = client.get(&format!("http://{admin}/stats?type=Gauges&filter={OVERLOADED}%7C{LIVE}")).await
        else {
            admission.send_replace(Admission::Open);
            continue;
        };
        let page = String::from_utf8_lossy(&page);
        let shows = |gauge, value| page.lines().any(|line| line.split_once(": ") == Some((gauge, value)));
        if shows(OVERLOADED, "1") {
            fault.fail("it is overloaded: its heap has reached 80% of --envoy-memory-limit");
            admission.send_replace(Admission::Overloaded);
        } else {
            fault.clear();
            admission.send_replace(if shows(LIVE, "0") { Admission::Draining } else { Admission::Open });
        }
    }
}
