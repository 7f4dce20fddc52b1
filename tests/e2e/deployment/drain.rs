//! `usher drain`, and a sidecar that is told to stop.

use usher_harness::{
    Gateway, MockPod, Process, chat, free_address, get, mock::LAST_CHUNK, process::Signal, until, usher,
};

fn drain(gateway: &Gateway, flags: [&str; 2]) -> Process {
    Process::spawn("drain", usher().args(["drain", "--envoy-admin", &gateway.admin.to_string()]).args(flags))
}

#[tokio::test]
async fn readiness_falls_and_picks_go_on() {
    let pods = MockPod::pool(1);
    let mut gateway = Gateway::builder().pods(&pods).serve(["--drain-timeout=1h"]).start().await;
    let first = gateway.stream(&chat(["first"])).await;

    // Where containers are stopped in no order, the sidecar gets its signal at once.
    let _hook = drain(&gateway, ["--drain-grace=1h", "--drain-timeout=2h"]);
    gateway.sidecar.signal(Signal::TERM);
    until("Envoy's readiness to fail", async || get(gateway.health, "/ready").await.status == 503).await;
    until("the sidecar's readiness to fail", async || get(gateway.metrics, "/readyz").await.status == 503).await;

    let second = gateway.stream(&chat(["second"])).await;
    assert_eq!(second.headers["connection"], "close");
    assert_eq!((gateway.in_flight().await, gateway.failed_open().await), (2, 0));
    pods[0].release();
    for stream in [first, second] {
        assert!(stream.finish().await.unwrap().text().ends_with(LAST_CHUNK));
    }
    assert!(gateway.sidecar.exit().await.success());
}

#[tokio::test]
async fn a_stream_that_never_ends_holds_nothing_past_its_deadline() {
    let pods = MockPod::pool(1);
    let mut gateway = Gateway::builder().pods(&pods).serve(["--drain-timeout=1s"]).start().await;
    let _stream = gateway.stream(&chat(["endless"])).await;

    let mut hook = drain(&gateway, ["--drain-grace=0s", "--drain-timeout=1s"]);
    gateway.sidecar.signal(Signal::TERM);
    assert!(!hook.exit().await.success());
    assert!(hook.log().contains("requests still open: 1"), "{}", hook.log());
    assert!(gateway.sidecar.exit().await.success());
}

#[tokio::test]
async fn an_idle_connection_does_not_hold_the_drain() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::over(&pods).await;
    let _idle = tokio::net::TcpStream::connect(gateway.listen).await.unwrap();
    assert!(drain(&gateway, ["--drain-grace=0s", "--drain-timeout=1h"]).exit().await.success());
}

#[tokio::test]
async fn a_missing_envoy_is_named() {
    let admin = free_address().to_string();
    let mut hook = Process::spawn("drain", usher().args(["drain", "--envoy-admin", &admin]));
    assert!(!hook.exit().await.success());
    assert!(hook.log().contains(&admin) && hook.log().contains("connection refused"), "{}", hook.log());
}
