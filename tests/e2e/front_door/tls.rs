//! TLS to the model servers, and certificates of clients.

use usher_harness::{Gateway, MockPod, chat, tls::Authority, until};

use crate::refusal;

#[tokio::test]
async fn only_a_model_server_with_the_right_certificate_gets_requests_or_is_scraped() {
    let (pods, ours, other) = (["mock"; 3].map(MockPod::serving), Authority::named("ours"), Authority::named("other"));
    let identities = [ours.issue("vllm.test"), ours.issue("other.test"), other.issue("vllm.test")];
    let mut fronts = Vec::new();
    for (identity, pod) in identities.iter().zip(&pods) {
        fronts.push(identity.in_front_of(pod.address).await);
    }
    let flags =
        ["--model-server-tls-name=vllm.test".into(), format!("--model-server-ca-file={}", ours.file.path().display())];
    let gateway = Gateway::builder().endpoints(fronts.iter().map(|front| front.0)).init(flags).start().await;
    until("Envoy to have met a wrong certificate", async || {
        assert_eq!(gateway.post(&chat([fastrand::u64(..).to_string()])).await.pod(), pods[0].address);
        gateway.envoy_stat("cluster.usher_pool.ssl.fail_verify_error").await > 0
            && gateway.envoy_stat("cluster.usher_pool.ssl.fail_verify_san").await > 0
    })
    .await;
    until("the scrapes", async || {
        let (good, bad) = (gateway.endpoint(fronts[0].0).await, gateway.endpoint(fronts[1].0).await);
        good["waiting"] == 0 && good["models"][0] == "mock" && bad["metrics_error"].to_string().contains("certificate")
    })
    .await;
    assert!(pods[1..].iter().all(|pod| pod.received() == 0) && pods[1..].iter().all(|pod| pod.state().scrapes == 0));

    let untold =
        Gateway::builder().endpoints([fronts[0].0]).serve(["--model-server-metrics-scheme=https"]).start().await;
    untold.sidecar.logs("the model servers speak TLS, and Envoy was not told").await;
    assert!(refusal(&["--model-server-tls-name=a", "--model-server-ca-file=FILE"], "").contains("no PEM certificate"));
}

#[tokio::test]
async fn only_a_client_with_a_certificate_from_the_authority_gets_in() {
    let (pods, ours, other) = (MockPod::pool(1), Authority::named("ours"), Authority::named("other"));
    let own = ours.issue("usher.test");
    let flags = [("cert", &own.cert), ("key", &own.key), ("client-ca", &ours.file)];
    let flags = flags.map(|(flag, file)| format!("--tls-{flag}={}", file.path().display()));
    let gateway = Gateway::builder().pods(&pods).init(flags).start().await;
    assert_eq!(ours.get(gateway.listen, "usher.test", Some(&ours.issue("client"))).await.unwrap(), "HTTP/1.1 200");
    for stranger in [None, Some(&other.issue("client"))] {
        assert!(ours.get(gateway.listen, "usher.test", stranger).await.is_err());
    }
    assert_eq!(pods[0].received(), 1);
}
