//! A real vLLM that stops or sleeps, and one whose stream opens before its prefill.

use std::time::{Duration, Instant};

use futures::future::join_all;
use http::Method;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use usher_harness::{Gateway, chat, client, until, vllm::Vllm};

use crate::MODEL;

/// Sends ten requests a second, whose clients give up after five seconds. Returns how many did.
async fn lost(gateway: &Gateway, requests: u32) -> usize {
    let ask = async |serial: u32| {
        tokio::time::sleep(Duration::from_millis(100) * serial).await;
        let mut body = chat([format!("Case {}.", fastrand::u64(..)), "Go on.".into()]);
        (body["model"], body["max_tokens"], body["stream"]) = (json!(MODEL), json!(8), json!(true));
        let reply = tokio::time::timeout(Duration::from_secs(5), gateway.post(&body)).await;
        !reply.is_ok_and(|reply| reply.status == 200)
    };
    join_all((0..requests).map(ask)).await.into_iter().filter(|&is_lost| is_lost).count()
}

fn engine_of(server: &Vllm) -> Pid {
    let name = |pid: &Pid| std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    server.process.children().into_iter().find(|pid| name(pid).contains("EngineCor")).unwrap()
}

#[tokio::test]
#[ignore = "downloads vLLM, torch and a model: 3.5 GB on disk"]
async fn a_stopped_or_sleeping_engine_loses_only_the_first_few_requests() {
    let servers = join_all([(); 2].map(|()| Vllm::with(&[], &[("VLLM_SERVER_DEV_MODE", "1")]))).await;
    let gateway = async || Gateway::builder().endpoints(servers.iter().map(|server| server.address)).start().await;
    let control =
        async |path| client::send(servers[0].address, client::request(Method::POST, path, &[], client::full(""))).await;

    let first = gateway().await;
    assert_eq!(lost(&first, 40).await, 0);
    kill_process(engine_of(&servers[0]), Signal::STOP).unwrap();
    let (while_stopped, row) = (lost(&first, 300).await, first.endpoint(servers[0].address).await);
    kill_process(engine_of(&servers[0]), Signal::CONT).unwrap();
    println!("stopped: {while_stopped} of 300 lost; {} because {}", row["state"], row["reason"]);
    assert!(while_stopped <= 6 && row["state"] == "ejected");

    let second = gateway().await;
    assert_eq!(lost(&second, 40).await, 0);
    assert_eq!(control("/sleep?level=1").await.status, 200);
    let (while_asleep, row) = (lost(&second, 300).await, second.endpoint(servers[0].address).await);
    println!("asleep: {while_asleep} of 300 lost; {} because {}", row["state"], row["reason"]);
    assert!(while_asleep <= 6 && row["reason"] == "its engine is asleep");
    assert_eq!(control("/wake_up").await.status, 200);
    until("it to be back", async || second.endpoint(servers[0].address).await["state"] == "ready").await;
}

#[tokio::test]
#[ignore = "downloads vLLM, torch and a model: 3.5 GB on disk"]
async fn the_first_token_of_a_response_is_the_one_that_the_client_sees() {
    let server = Vllm::start().await;
    let gateway = Gateway::builder().endpoints([server.address]).start().await;
    let mut waited = Duration::ZERO;
    for serial in 0..10 {
        let input = format!("{serial} {}", "word ".repeat(4000));
        let body = json!({"model": MODEL, "input": input, "stream": true, "max_output_tokens": 16}).to_string();
        let request =
            client::request(Method::POST, "/v1/responses", &[("content-type", "application/json")], client::full(body));
        let sent = Instant::now();
        let mut stream = client::open(gateway.listen, request).await.unwrap();
        while !String::from_utf8_lossy(&stream.chunk().await.unwrap().unwrap()).contains("output_text.delta") {}
        waited += sent.elapsed();
        stream.finish().await.unwrap();
    }
    gateway.settled().await;
    let ratio = gateway.metric("usher_time_to_first_token_seconds_sum").await / waited.as_secs_f64();
    println!("usher's time to first token is {ratio:.3} of the client's {:?}", waited / 10);
    assert!((0.9..=1.1).contains(&ratio));
}
