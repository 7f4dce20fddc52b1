//! What one update of the debug page costs Chromium's main thread, with 1,000 pods whose figures all keep changing.
//!
//! The page of another build is measured too if `$USHER_BASELINE_BIN` names it.

use std::{path::PathBuf, time::Duration};

use serde_json::json;
use usher_harness::{Gateway, MockPod, browser::Browser, chat, mock::vllm_page, usher_path};

const PODS: usize = 1000;
/// The charts are full after a minute.
const WARM_UP_SECONDS: u32 = 60;
const MEASURED_SECONDS: u32 = 20;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let baseline = std::env::var_os("USHER_BASELINE_BIN").map(|path| ("The baseline", PathBuf::from(path)));
    for (name, binary) in [("usher", usher_path())].into_iter().chain(baseline) {
        let pods = MockPod::pool(PODS);
        let gateway = Gateway::builder().binary(binary).pods(&pods).start().await;
        let mut browser = Browser::open(&format!("http://{}/", gateway.debug)).await;
        browser.shows(".pod", PODS).await;
        browser.call("Performance.enable", json!({"timeDomain": "threadTicks"})).await;

        stir(&gateway, &pods, WARM_UP_SECONDS).await;
        let before = usage(&mut browser).await;
        stir(&gateway, &pods, MEASURED_SECONDS).await;
        let after = usage(&mut browser).await;
        // The page updates once a second.
        println!("{name}: {:.0} ms an update", 1e3 * (after.busy - before.busy) / (after.now - before.now));
    }
}

async fn stir(gateway: &Gateway, pods: &[MockPod], seconds: u32) {
    for _ in 0..2 * seconds {
        for pod in pods {
            pod.state().metrics = Some(vllm_page(fastrand::u32(..4), fastrand::u32(..100), 0.9 * fastrand::f64()));
        }
        for _ in 0..20 {
            gateway.post(&chat([fastrand::u64(..).to_string()])).await;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

/// In seconds.
struct Usage {
    now: f64,
    busy: f64,
}

async fn usage(browser: &mut Browser) -> Usage {
    let metrics = browser.call("Performance.getMetrics", json!({})).await;
    let value = |name: &str| {
        let mut all = metrics["metrics"].as_array().unwrap().iter();
        all.find(|metric| metric["name"] == name).unwrap()["value"].as_f64().unwrap()
    };
    Usage { now: value("Timestamp"), busy: value("TaskDuration") }
}
