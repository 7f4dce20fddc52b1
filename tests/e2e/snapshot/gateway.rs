//! The parts of a running gateway.

use tempfile::NamedTempFile;
use usher_harness::{
    Gateway, MockPod, free_address,
    mock::vllm_page,
    pages::{Pages, certify},
};

use crate::{Snapshot, assert_failed, keys};

#[tokio::test]
async fn the_sidecar_envoy_and_every_model_server_are_found() {
    let pods = MockPod::pool(2);
    pods[1].state().metrics = Some(vllm_page(7, 0, 0.0));
    let mut gateway = Gateway::over(&pods).await;
    let flags = format!("--debug-url http://{}/", gateway.debug);
    let servers = [0, 1].map(|n| format!("model-server/{}", pods[n].address));

    let components = &Snapshot::take(&flags).await.whole()["components"];
    assert_eq!(keys(components), ["envoy", &servers[0], &servers[1], "sidecar"]);
    assert_eq!(components["envoy"]["metrics"]["envoy_server_live"][0]["value"][1], "1");
    assert_eq!(components[&servers[1]]["metrics"]["vllm:num_requests_waiting"][0]["value"][1], "7");
    assert!(keys(&components["sidecar"]["metrics"]).iter().any(|name| name.starts_with("usher_")));

    gateway.envoy.kill();
    let snapshot = Snapshot::take(&format!("{flags} --target sidecar=http://{}/metrics", pods[0].address)).await;
    assert!(!snapshot.succeeded && snapshot.stderr.contains("1 of 5 components failed"), "{}", snapshot.stderr);
    assert_failed(&snapshot.json()["components"]["envoy"], "connection refused");
}

#[tokio::test]
async fn model_servers_are_reached_as_the_sidecar_reaches_them_but_with_the_users_own_token() {
    let server = Pages::at(free_address(), Some(certify("server").1), "").await;
    server.set("/stats", "tgi_queue_size 1");
    server.require("/stats", "sesame");
    let token = NamedTempFile::new().unwrap();
    std::fs::write(&token, "sesame").unwrap();
    let token = format!("--model-server-metrics-token-file={}", token.path().display());
    let location = ["scheme=https", "https-insecure-skip-verify", "path=/stats"];
    let builder = Gateway::builder().endpoints([server.address]).serve([&token]);
    let gateway = builder.serve(location.map(|flag| format!("--model-server-metrics-{flag}"))).start().await;

    let (flags, name) = (format!("--debug-url http://{}", gateway.debug), format!("model-server/{}", server.address));
    assert_failed(&Snapshot::take(&flags).await.json()["components"][&name], "--model-server-metrics-token-file");
    let file = Snapshot::take(&format!("{flags} {token}")).await.whole();
    assert_eq!(keys(&file["components"][&name]["metrics"]), ["tgi_queue_size"]);
}

#[tokio::test]
async fn an_absent_gateway_is_a_failure_that_names_the_flag() {
    let snapshot = Snapshot::take(&format!("--debug-url http://{}", free_address())).await;
    assert!(!snapshot.succeeded);
    assert_failed(&snapshot.json()["components"]["sidecar"], "(--debug-url): connection refused");
}
