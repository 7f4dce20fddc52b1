//! Lets Envoy's `/ready` pass once Envoy has a list of endpoints and its filter has called.
//!
//! An Envoy that cannot load the filter still starts, and then answers every request with an empty 500.

use std::{convert::Infallible, fs, time::Duration};

use tokio::{sync::watch, time::sleep};

use crate::{
    base::{client::Client, fault::Fault, readiness::Readiness},
    envoy::{Dir, health},
};

pub const NO_FILTER: &str = "Envoy runs, but usher's filter has not called the sidecar. Envoy's log says why. \
                             It must be a build with the V8 runtime, such as the official image";
/// A filter calls as soon as it is loaded, and several times a second while it gets no answer.
pub const FILTER_CALLS_WITHIN: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(500);

pub async fn keep(
    dir: Dir,
    mut has_list: watch::Receiver<bool>,
    mut has_called: watch::Receiver<bool>,
    readiness: Readiness,
) -> Infallible {
    let mut filter = Fault::new("loading the filter", dir.filter.display());
    let mut file = Fault::new("writing Envoy's readiness", dir.health.display());
    let without_filter = async {
        let _ = has_list.wait_for(|&has_list| has_list).await;
        file.observe(health::hold_back(&dir, "waiting for the filter's first call"));
        envoy_is_live(&dir).await;
        sleep(FILTER_CALLS_WITHIN).await;
        filter.fail(NO_FILTER);
        file.observe(health::hold_back(&dir, NO_FILTER));
        let _unready = readiness.block(NO_FILTER);
        std::future::pending().await
    };
    tokio::select! {
        biased;
        _ = has_called.wait_for(|&has_called| has_called) => {}
        () = without_filter => {}
    }
    filter.clear();
    let _ = has_list.wait_for(|&has_list| has_list).await;
    while file.observe(health::pass(&dir)).is_none() {
        sleep(PAUSE).await;
    }
    std::future::pending().await
}

/// Never returns beside an Envoy that `usher init` did not configure.
async fn envoy_is_live(dir: &Dir) {
    let client = Client::plain();
    loop {
        if let Ok(admin) = fs::read_to_string(&dir.admin)
            && client.get(&format!("http://{admin}/ready")).await.is_ok()
        {
            return;
        }
        sleep(PAUSE).await;
    }
}
