//! Tenants: their keys, their models, their limits, and the report of what they have used.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod keys;
mod limits;
mod models;
mod usage;

use std::net::SocketAddr;

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use usher_api::tenants::KeyHash;
use usher_harness::{
    Gateway, MockPod, Reply, chat, client,
    extproc::{Host, Picker},
    gateway::CONFIG_FILE,
    get, until,
};

/// 1,000 tokens in all.
const COUNTED: &str = r#"{"choices":[],"usage":{"prompt_tokens":900,"completion_tokens":100,"prompt_tokens_details":{"cached_tokens":400}}}"#;

/// A config in which each tenant's key is its name after `key-`.
fn config(mut tenants: Value) -> Value {
    for (name, tenant) in tenants.as_object_mut().unwrap() {
        tenant["keys"] = json!([KeyHash::of(format!("key-{name}").as_bytes()).to_string()]);
    }
    json!({"tenants": tenants})
}

fn counting(model: &str) -> MockPod {
    let pod = MockPod::serving(model);
    pod.state().reply = Some(COUNTED.into());
    pod
}

/// It is about as large as [`COUNTED`] says.
fn question() -> Value {
    let mut body = chat(["a ".repeat(900)]);
    body["max_tokens"] = 100.into();
    body
}

async fn send(listen: SocketAddr, tenant: &str, path: &str, body: &Value) -> Reply {
    client::send(listen, client::post_to(path, body, &[("authorization", &format!("Bearer key-{tenant}"))])).await
}

async fn ask(listen: SocketAddr, tenant: &str) -> Reply {
    send(listen, tenant, client::CHAT, &question()).await
}

fn reconfigure(gateway: &Gateway, config: &Value) {
    std::fs::write(gateway.dir.path().join(CONFIG_FILE), config.to_string()).unwrap();
}

/// The filter and ext_proc, each before the same pods, whose models they know.
struct Fronts {
    filter: Gateway,
    /// Where clients connect, and the debug listener.
    each: [(SocketAddr, SocketAddr); 2],
    _rest: Box<dyn std::any::Any>,
}

impl Fronts {
    async fn start(pods: &[MockPod], config: &Value, flags: &[&str]) -> Self {
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, config.to_string()).unwrap();
        let picker_flags = [flags, &["--config", file.path().to_str().unwrap()]].concat();
        let (filter, picker) = tokio::join!(
            Gateway::builder().pods(pods).config(config).serve(flags).start(),
            Picker::over(pods, &picker_flags)
        );
        let proxy = Host::default().start(picker.grpc).await;
        let each = [(filter.listen, filter.debug), (proxy.listen, picker.debug)];
        for (_, debug) in each {
            let rows = async || get(debug, "/debug/endpoints").await.json()["endpoints"].take();
            until("the lists to be read", async || {
                rows().await.as_array().unwrap().iter().all(|it| it["models"].is_array())
            })
            .await;
        }
        Self { filter, each, _rest: Box::new((file, picker, proxy)) }
    }
}
