//! Each server's `/v1/models`.

use serde_json::json;
use tempfile::TempDir;
use usher_harness::{
    Gateway,
    client::{full, request},
    get,
    mock::vllm_page,
    pages::{Pages, Reply},
    until,
};

use crate::{gateway, lines, save};

const MODELS: &str = "/v1/models";

async fn server(models: &[&str]) -> Pages {
    let server = Pages::serving(vllm_page(0, 0, 0.0)).await;
    list(&server, models);
    server
}

fn list(server: &Pages, models: &[&str]) {
    let data: Vec<_> = models.iter().map(|id| json!({"id": id, "object": "model"})).collect();
    server.set(MODELS, json!({"object": "list", "data": data}).to_string());
}

/// Waits until a client with this key is shown these models.
async fn lists(gateway: &Gateway, key: &str, expected: &[&str]) {
    until(&format!("the pool to list {expected:?}"), async || {
        let headers = [("authorization", &*format!("Bearer {key}"))];
        let reply = gateway.send(request(http::Method::GET, MODELS, &headers, full(""))).await;
        reply.status == 200 && reply.json()["data"].as_array().unwrap().iter().map(|model| &model["id"]).eq(expected)
    })
    .await;
}

#[tokio::test]
async fn the_pools_list_follows_its_servers_and_outlasts_a_failure() {
    let (a, b) = (server(&["a"]).await, server(&["b"]).await);
    let gateway = gateway([a.address, b.address], "").await;
    lists(&gateway, "", &["a", "b"]).await;
    b.set(MODELS, Reply::Status(503));
    list(&a, &["a", "adapter"]);
    b.asked(MODELS, 1).await;
    lists(&gateway, "", &["a", "b", "adapter"]).await;
}

#[tokio::test]
async fn a_refused_key_is_one_line_for_the_pool_until_it_is_replaced() {
    let (dir, servers) = (TempDir::new().unwrap(), [server(&["a"]).await, server(&["b"]).await]);
    servers.iter().for_each(|server| server.require(MODELS, "right"));
    let file = dir.path().join("key");
    save(&file, "wrong");
    let flags = format!("--model-server-api-key-file={}", file.display());
    let gateway = gateway(servers.iter().map(|server| server.address), &flags).await;
    gateway.sidecar.logs("check --model-server-api-key-file").await;

    save(&file, "right\n");
    lists(&gateway, "right", &["a", "b"]).await;
    assert_eq!(lines(&gateway, "listing models").len(), 2);
    assert_eq!(get(gateway.listen, MODELS).await.status, 401, "the sidecar's key is not for clients");
    assert_eq!(servers[0].seen("/metrics").authorization, None);
}
