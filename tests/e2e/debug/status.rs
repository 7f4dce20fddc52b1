//! `usher status`.

use usher_harness::{Gateway, MockPod, Process, free_address, mock::vllm_page, process::Signal, until, usher};

use crate::*;

fn status(address: SocketAddr, flags: &[&str]) -> Process {
    Process::spawn("status", usher().args(["status", "--debug-url", &format!("http://{address}/")]).args(flags))
}

async fn output(mut process: Process, code: i32) -> String {
    assert_eq!(process.exit().await.code(), Some(code));
    process.log()
}

#[tokio::test]
async fn the_pool_is_a_table_or_json() {
    let pods = MockPod::pool(2);
    pods[0].state().metrics = Some(vllm_page(2, 1, 0.25));
    let gateway = prompt_gateway().pods(&pods).start().await;
    until("the first page", async || gateway.endpoint(pods[0].address).await["waiting"] == 2).await;

    let (table, pod) = (output(status(gateway.debug, &[]), 0).await, pods[0].address.to_string());
    assert!(table.starts_with("2/2 ready, 0 in flight, 0 queued\n") && table.contains("\n\nNAME "), "{table}");
    let row: Vec<_> = table.lines().find(|line| line.starts_with(&pod)).unwrap().split_whitespace().collect();
    assert_eq!(row[..8], [&pod, &pod, "ready", "0", "2", "1", "25%", "-"]);
    let json: Value = serde_json::from_str(&output(status(gateway.debug, &["--json"]), 0).await).unwrap();
    assert_eq!(json["endpoints"].as_array().unwrap().len(), 2);
}

#[tokio::test]
async fn what_is_wrong_comes_first_as_on_the_page() {
    let mut pods = MockPod::pool(3);
    pods[1].state().metrics = Some(vllm_page(80, 1, 1.0));
    let gateway = prompt_gateway().pods(&pods).start().await;
    let dead = pods.pop().unwrap().address;
    until("the pod to be ejected", async || gateway.endpoint(dead).await["state"] == "ejected").await;
    until("the first page", async || gateway.endpoint(pods[1].address).await["waiting"] == 80).await;

    let table = output(status(gateway.debug, &[]), 0).await;
    assert!(table.contains(&format!("\nProblem: usher has ejected {dead}")), "{table}");
    let rows: Vec<_> = table.split_once("\nNAME ").unwrap().1.lines().skip(1).collect();
    assert!(rows[0].starts_with(&dead.to_string()), "{table}");
    assert!(rows[1].ends_with("80 requests wait in its engine; its KV cache is full"), "{table}");
}

#[tokio::test]
async fn watching_outlasts_a_restart_and_ends_on_ctrl_c() {
    let pods = MockPod::pool(1);
    let mut gateway = Gateway::over(&pods).await;
    let watch = status(gateway.debug, &["--watch"]);
    watch.logs("1/1 ready, 0 in flight").await;
    gateway.sidecar.kill();
    watch.logs("found no gateway").await;
    gateway.restart_sidecar().await;
    let _open = gateway.stream(&essay("tides")).await;
    watch.logs("1/1 ready, 1 in flight").await;
    watch.signal(Signal::INT);
    assert!(!output(watch, 0).await.contains('\u{1b}'), "a file is not a terminal");
}

#[tokio::test]
async fn a_wrong_address_is_named() {
    let (nothing, model_server) = (free_address(), MockPod::start());
    for (address, cause) in [(nothing, "connection refused"), (model_server.address, "the response is not usher's")] {
        let said = output(status(address, &["--watch"]), 1).await;
        assert!(said.contains(&format!("http://{address} (--debug-url): {cause}")), "{said}");
    }
}
