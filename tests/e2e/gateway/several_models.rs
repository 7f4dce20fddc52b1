//! Models that the config file names, their fallbacks, and pools that it lists.

use serde_json::{Value, json};
use usher_harness::{Gateway, MockPod, until, usher};

#[tokio::test]
async fn a_named_model_without_pods_is_unavailable_or_falls_back() {
    let pods = ["big", "small"].map(MockPod::serving);
    let config = "models:\n  - name: later\n  - { name: big, fallback: small }\n";
    let gateway = Gateway::builder().pods(&pods).config(config).start().await.knows_models().await;
    let ask = async |model: &str| gateway.post(&json!({"model": model, "prompt": "Hi"})).await;
    let refused = ask("later").await;
    assert_eq!((refused.status, refused.header("x-usher-reason")), (503, "no_endpoints"));
    assert_eq!(ask("big").await.pod(), pods[0].address);

    let [big, small] = pods;
    let gone = big.address;
    drop(big);
    until("the pod to be ejected", async || gateway.endpoint(gone).await["state"] == "ejected").await;
    assert_eq!(ask("big").await.pod(), small.address);
    assert_eq!(serde_json::from_slice::<Value>(small.state().requests[0].body()).unwrap()["model"], "small");

    let status = usher().args(["status", &format!("--debug-url={}", gateway.debug)]).output().unwrap();
    let status = String::from_utf8(status.stdout).unwrap();
    let ready_pods = |model| status.lines().find_map(|line| line.strip_prefix(model)?.split_whitespace().next());
    assert_eq!(["big ", "later ", "small "].map(ready_pods), ["0", "0", "1"].map(Some), "{status}");
}

#[tokio::test]
async fn each_listed_pool_is_scraped_in_its_own_way() {
    let (pods, exporter) = (["big", "small"].map(MockPod::serving), MockPod::start());
    exporter.state().metrics = Some(usher_harness::mock::vllm_page(7, 1, 0.5));
    let pools = json!({"pools": [
        {"endpoints": [pods[0].address]},
        {"endpoints": [pods[1].address], "scrape": {"port": exporter.address.port()}},
    ]});
    let gateway = Gateway::builder().config(pools).start().await.knows_models().await;
    for (pod, model, waiting) in [(&pods[0], "big", 0), (&pods[1], "small", 7)] {
        until("its scrape", async || gateway.endpoint(pod.address).await["waiting"] == waiting).await;
        assert_eq!(gateway.post(&json!({"model": model})).await.pod(), pod.address);
    }
}

#[test]
fn a_mistake_in_a_pool_is_named() {
    for (pool, cause) in [
        ("{selector: app=a}", "pools[0] of the config file: give ports with a selector"),
        ("{name: a, endpoints: ['127.0.0.1:1']}", "give one of name, selector and endpoints"),
        ("{endpoints: ['127.0.0.1:1'], scrape: {interval: soon}}", "interval"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("config"), format!("pools: [{pool}]")).unwrap();
        let output = usher().current_dir(&dir).args(["serve", "--dir=.", "--config=config"]).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr) + String::from_utf8_lossy(&output.stdout);
        assert!(!output.status.success() && said.contains(cause), "{said}");
    }
}
