//! The log speaks only when something changes.

use std::process::Command;

use serde_json::Value;
use usher_harness::{Gateway, MockPod, chat, process::usher_path, until};

use crate::prose;

#[tokio::test]
async fn a_healthy_steady_state_logs_nothing_at_debug_level() {
    let pods = MockPod::pool(1);
    // Ten minutes' worth of refreshes.
    let fast = ["--log-level=debug", "--refresh-prometheus-metrics-interval=20ms", "--refresh-metrics-interval=2ms"];
    let gateway = Gateway::builder().pods(&pods).serve(fast).start().await;
    gateway.sidecar.logs("ready endpoints changed").await;
    let before = (gateway.sidecar.log(), gateway.envoy.log());

    until("600 idle scrapes", async || pods[0].state().scrapes > 600).await;
    until("600 more under traffic", async || {
        gateway.post(&chat([prose(fastrand::u8(..), 500)])).await.pod();
        drop(gateway.stream(&chat(["a client that leaves"])).await);
        pods[0].state().scrapes > 1200
    })
    .await;
    gateway.settled().await;

    assert_eq!((gateway.sidecar.log(), gateway.envoy.log()), before);
    assert!(before.0.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{}", before.0);
}

#[tokio::test]
async fn the_level_can_be_changed_live() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::over(&pods).await;
    let picks_logged = async |level| {
        assert_eq!(gateway.set_log_level(level).await.status, 200);
        gateway.post(&chat(["a"])).await.pod();
        // The change of level is written after any earlier line, and before it is answered.
        assert_eq!(gateway.set_log_level("error").await.status, 200);
        gateway.sidecar.log().matches("\"picked\"").count()
    };
    assert_eq!([picks_logged("debug").await, picks_logged("trace").await, picks_logged("info").await], [0, 1, 1]);
    assert_eq!(gateway.set_log_level("loud").await.status, 400);
}

#[test]
fn a_terminal_gets_text() {
    let dir = tempfile::tempdir().unwrap();
    let mut on_terminal = Command::new("python3");
    on_terminal.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])"]).arg(usher_path());
    let output = on_terminal.args(["init", "--dir"]).arg(dir.path()).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("wrote Envoy's configuration") && !text.contains('{'), "{text}");
}
