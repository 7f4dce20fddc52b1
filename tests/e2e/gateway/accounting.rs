//! The counts of requests in flight stay true however requests end.

use usher_harness::{
    Gateway, MockPod, chat,
    client::{self, open},
    free_address,
    mock::SCRIPT_HEADER,
    process::Signal,
    until,
};

use crate::{in_flight_becomes, prose, received, release};

#[tokio::test]
async fn counts_return_to_zero_however_a_request_ends() {
    let pods = MockPod::pool(2);
    let gateway = Gateway::over(&pods).await;
    let body = chat(["a", "b"]);

    // The client leaves during the pick, and the sidecar gets the ask only after that.
    gateway.sidecar.signal(Signal::STOP);
    let open_requests = async || gateway.envoy_stat("http.usher.downstream_rq_active").await;
    tokio::select! {
        reply = gateway.post(&body) => panic!("{reply:?}"),
        () = until("the request to be held", async || open_requests().await == 1) => {}
    }
    until("Envoy to notice", async || open_requests().await == 0).await;
    gateway.sidecar.signal(Signal::CONT);
    gateway.post(&body).await.pod();
    gateway.settled().await;

    // Before the headers.
    tokio::select! {
        reply = gateway.send(client::post(&body, &[(SCRIPT_HEADER, "headers")])) => panic!("{reply:?}"),
        () = until("it to reach a pod", async || received(&pods) == 2) => assert_eq!(gateway.in_flight().await, 1),
    }
    gateway.settled().await;

    // In the middle of a stream.
    let stream = gateway.stream(&body).await;
    assert_eq!(gateway.in_flight().await, 1);
    drop(stream);
    gateway.settled().await;

    // The pod resets.
    let mut stream = open(gateway.listen, client::post(&body, &[(SCRIPT_HEADER, "reset")])).await.unwrap();
    stream.chunk().await.unwrap();
    release(&pods);
    assert!(stream.finish().await.is_err(), "a cut reply must not look whole");
    gateway.settled().await;
}

#[tokio::test]
async fn a_restarted_sidecar_rebuilds_its_counts_and_a_killed_envoy_frees_them() {
    let pods = MockPod::pool(2);
    let mut gateway = Gateway::over(&pods).await;
    let picked = gateway.stream(&chat(["picked"])).await;
    gateway.sidecar.kill();
    let failed_open = gateway.stream(&chat(["failed open"])).await;
    gateway.restart_sidecar().await;
    in_flight_becomes(&gateway, 2).await;
    for pod in &pods {
        assert_eq!(gateway.endpoint(pod.address).await["in_flight"], pod.received());
    }

    gateway.envoy.kill();
    gateway.settled().await;
    drop((picked, failed_open));
}

#[tokio::test]
async fn a_retry_is_booked_on_the_pod_that_served() {
    let mut pods = MockPod::pool(2);
    // The sidecar is not to find the refusal by itself.
    let gateway =
        Gateway::builder().pods(&pods).serve([format!("--model-server-metrics-port={}", free_address().port())]);
    let gateway = gateway.start().await;
    let body = chat([prose("retry", 8000)]);
    let first = gateway.post(&body).await.pod();
    gateway.settled().await;
    pods.retain(|pod| pod.address != first);
    until("the pod to be gone", async || tokio::net::TcpStream::connect(first).await.is_err()).await;

    let _stream = gateway.stream(&body).await;
    assert_eq!(pods[0].received(), 1);
    until("the load to move", async || gateway.endpoint(pods[0].address).await["in_flight"] == 1).await;
    assert_eq!(gateway.endpoint(first).await["in_flight"], 0);
    assert!(gateway.endpoint(pods[0].address).await["indexed_tokens"].as_u64() > Some(1000));
}

#[tokio::test]
async fn a_black_hole_is_ejected_and_returns_when_it_recovers() {
    let pods = MockPod::pool(3);
    let gateway = Gateway::over(&pods).await;
    let state = async || gateway.endpoint(pods[0].address).await["state"].clone();
    for n in 0..30 {
        assert_eq!(gateway.send(client::post(&chat([prose(n, 100)]), &[(SCRIPT_HEADER, "400")])).await.status, 400);
    }
    gateway.settled().await;
    assert!(gateway.endpoints().await.iter().all(|row| row["state"] == "ready"), "4xx ejects nobody");

    pods[0].state().status = Some(503);
    let before = pods[0].received();
    for n in 0..400 {
        gateway.post(&chat([prose(n, 100)])).await;
    }
    assert!(pods[0].received() - before < 20, "it got {} of 400", pods[0].received() - before);
    assert_eq!(state().await, "ejected");

    pods[0].state().status = None;
    until("it to be restored", async || {
        gateway.post(&chat([prose(fastrand::u64(..), 100)])).await.pod();
        state().await == "ready"
    })
    .await;
    let log = gateway.sidecar.log();
    assert_eq!((log.matches("endpoint ejected").count(), log.matches("endpoint restored").count()), (1, 1));
}
