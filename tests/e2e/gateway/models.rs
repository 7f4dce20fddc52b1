//! A pool whose pods serve different models and adapters.

use std::net::SocketAddr;

use http::Method;
use serde_json::{Value, json};
use usher_harness::{
    Gateway, MockPod, Process, chat,
    client::{self, full, request},
    eventually, free_address, get, until, usher,
};

use crate::{prose, tally};

const KEY: (&str, &str) = ("authorization", "Bearer sesame");

async fn server(model: &str, adapter: &str) -> (SocketAddr, Process) {
    let address = free_address();
    let flags = [format!("--listen={address}"), format!("--model={model}"), format!("--adapter={adapter}")];
    let mut process = Process::spawn("sim-server", usher().args(["sim-server", "--api-key=sesame"]).args(flags));
    process.listens_on(address).await;
    (address, process)
}

fn ask(model: &str) -> Value {
    json!({"model": model, "max_tokens": 1, "messages": [{"role": "user", "content": prose(fastrand::u64(..), 100)}]})
}

async fn all_are_served(gateway: &Gateway, models: &[&str]) {
    for model in models.iter().cycle().take(models.len() * 12) {
        let reply = gateway.send(client::post(&ask(model), &[KEY])).await;
        assert_eq!(reply.status, 200, "{model}: {reply:?}");
    }
}

#[tokio::test]
async fn requests_reach_only_servers_of_their_model_even_without_the_sidecar() {
    let servers = [server("big", "sql").await, server("big", "law").await, server("small", "chat").await];
    let key = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&key, "sesame\n").unwrap();
    let gateway = Gateway::builder().endpoints(servers.iter().map(|(address, _)| *address));
    let mut gateway = gateway.serve(["--model-server-api-key-file".as_ref(), key.path().as_os_str()]).start().await;
    let listed = |row: &Value| row["models"].as_array().is_some_and(|models| models.len() == 2);
    until("the lists to be read", async || gateway.endpoints().await.iter().all(listed)).await;
    all_are_served(&gateway, &["big", "small", "sql", "law", "chat"]).await;

    let load = json!({"lora_name": "late", "lora_path": "/late"}).to_string();
    let load = request(Method::POST, "/v1/load_lora_adapter", &[KEY], full(load));
    assert_eq!(client::send(servers[1].0, load).await.status, 200);
    until("the sidecar to learn of it", async || gateway.endpoint(servers[1].0).await.to_string().contains("late"))
        .await;
    all_are_served(&gateway, &["late"]).await;

    assert_eq!(get(gateway.listen, "/v1/models").await.status, 401, "the sidecar's key is not the client's");
    assert_eq!(gateway.post(&ask("big")).await.status, 401);
    let list = gateway.send(request(Method::GET, "/v1/models", &[KEY], full(""))).await.json();
    let mut names: Vec<_> =
        list["data"].as_array().unwrap().iter().map(|model| model["id"].as_str().unwrap()).collect();
    names.sort();
    assert_eq!(names, ["big", "chat", "late", "law", "small", "sql"]);

    gateway.sidecar.kill();
    all_are_served(&gateway, &["big", "small", "sql", "law", "chat", "late"]).await;
}

#[tokio::test]
async fn a_pod_that_says_it_lacks_a_model_gets_no_more_of_it() {
    let pods = MockPod::pool(2);
    pods[0].state().status = Some(404);
    pods[0].state().reply = Some(r#"{"error":{"message":"The model `mock` does not exist."}}"#.into());
    let gateway = Gateway::over(&pods).await;
    let next = async || gateway.post(&chat([prose(fastrand::u64(..), 100)])).await;
    until("the 404", async || next().await.status == 404).await;
    gateway.settled().await;
    for _ in 0..20 {
        assert_eq!(next().await.pod(), pods[1].address);
    }
}

#[tokio::test]
async fn a_retry_stays_with_the_model() {
    let mut pods = MockPod::pool(4);
    for (pod, model) in pods.iter().zip(["mock", "mock", "other", "other"]) {
        pod.state().models = Some(vec![model.into()]);
    }
    // No scrape may eject the pod before a request has had to be retried. A reading of the models still may, so
    // this goes on until Envoy has counted a retry.
    let gateway = Gateway::builder().pods(&pods).serve(["--refresh-metrics-interval=1h"]).start().await;
    until("the lists to be read", async || gateway.endpoints().await.iter().all(|row| row["models"].is_array())).await;
    let gone = pods[0].address;
    let mut turn = 0;
    while gateway.envoy_stat("cluster.usher_pool.upstream_rq_retry").await == 0 {
        if pods[0].address != gone {
            pods.insert(0, MockPod::at(gone));
        }
        let prompt = eventually("a prompt that is cached on the pod", async || {
            turn += 1;
            let prompt = chat([prose(turn, 5000)]);
            (gateway.post(&prompt).await.pod() == gone).then_some(prompt)
        })
        .await;
        pods.remove(0);
        until("the pod to be gone", async || tokio::net::TcpStream::connect(gone).await.is_err()).await;
        assert_eq!(gateway.post(&prompt).await.pod(), pods[0].address);
    }
    let mut served = Vec::new();
    for n in 0..20 {
        served.push(gateway.post(&chat([prose(n, 100)])).await.pod());
    }
    assert_eq!(tally(served), [(pods[0].address, 20)].into());
}
