//! Two llama.cpp servers, with a real model.

use std::{net::SocketAddr, process::Command};

use usher_harness::{Gateway, Process, free_address, get, tool};

use crate::{MODEL, converse, healthy, installed};

async fn start() -> (SocketAddr, Process) {
    let address = free_address();
    let mut command = Command::new(tool("llama-server"));
    command.env_clear().arg("--model").arg(installed("model").join("model.gguf")).args(["--alias", MODEL]);
    command.args(["--host", &address.ip().to_string(), "--port", &address.port().to_string()]);
    command.args(["--metrics", "--offline", "--no-ui", "--threads", "1"]);
    command.args(["--parallel", "4", "--ctx-size", "4096", "--cache-ram", "256"]);
    let mut process = Process::spawn("llama-server", &mut command);
    healthy(&mut process, address).await;
    (address, process)
}

#[tokio::test]
#[ignore = "downloads llama.cpp and a model: 1.5 GB on disk"]
async fn the_openai_client_gets_true_answers_and_its_follow_ups_hit_the_cache() {
    let servers = [start().await, start().await];
    let gateway = Gateway::builder().endpoints(servers.iter().map(|(address, _)| *address)).start().await;

    let turns = converse(&gateway, 1);
    let first = turns.iter().find(|turn| turn.country == "France").unwrap();
    assert!(first.text.contains("Paris"), "{first:?}");

    for (address, _) in &servers {
        let written = get(*address, "/metrics").await.metric("llamacpp:tokens_predicted_total").unwrap();
        println!("{address} wrote {written} tokens");
        assert!(written > 0.0, "one server got every conversation");
    }
    gateway.settled().await;
    assert_eq!(gateway.failed_open().await, 0);
}
