use std::net::SocketAddr;

use http::Method;
use serde_json::{Value, json};
use usher_harness::{Gateway, Reply, SimServer, Stream, chat, client, get, process::Signal, until};

struct Server {
    address: SocketAddr,
    _server: SimServer,
}

impl Server {
    async fn start(flags: &[&str]) -> Self {
        let server = SimServer::start(flags).await;
        Self { address: server.address, _server: server }
    }

    async fn post(&self, path: &str, body: Value) -> Reply {
        client::send(self.address, client::request(Method::POST, path, &[], client::full(body.to_string()))).await
    }

    /// A reply that would take most of an hour.
    async fn endless(&self, model: &str) -> Stream {
        let body = with(chat(["Go on."]), json!({"model": model, "stream": true, "max_tokens": 200_000}));
        client::open(self.address, client::post(&body, &[])).await.unwrap()
    }

    async fn reaches(&self, running: f64, waiting: f64) {
        until("the gauges to change", async || {
            let page = get(self.address, "/metrics").await;
            let gauges = ["vllm:num_requests_running", "vllm:num_requests_waiting"].map(|name| page.metric(name));
            gauges == [Some(running), Some(waiting)]
        })
        .await;
    }
}

fn with(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn events(reply: &Reply) -> Vec<Value> {
    assert_eq!(reply.header("content-type"), "text/event-stream");
    let text = reply.text();
    let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
}

#[tokio::test]
async fn a_follow_up_finds_the_whole_blocks_of_its_first_turn_in_the_cache() {
    let (server, system) = (Server::start(&[]).await, "word ".repeat(1000));
    let first = server.post(client::CHAT, with(chat([&system, "Hi"]), json!({"max_tokens": 3}))).await.json();
    assert_eq!(first["choices"][0]["message"]["content"], " This reply comes");
    let details = json!({"cached_tokens": 0});
    let usage =
        json!({"prompt_tokens": 1012, "completion_tokens": 3, "total_tokens": 1015, "prompt_tokens_details": details});
    assert_eq!(first["usage"], usage);

    let options = json!({"max_completion_tokens": 2, "stream": true, "stream_options": {"include_usage": true}});
    let events = events(&server.post(client::CHAT, with(chat([&system, "Hi", "Yes?", "More"]), options)).await);
    assert_eq!(events[0]["choices"][0]["delta"], json!({"role": "assistant", "content": " This"}));
    assert_eq!(events[1]["choices"][0]["finish_reason"], "length");
    assert_eq!(events[2]["usage"]["prompt_tokens_details"]["cached_tokens"], 1008);
    assert_eq!(get(server.address, "/metrics").await.metric("vllm:prefix_cache_hits_total"), Some(1008.0));
}

#[tokio::test]
async fn a_completion_streams_its_text_and_has_no_usage_unless_asked() {
    let server = Server::start(&[]).await;
    let events =
        events(&server.post("/v1/completions", json!({"prompt": "Hi", "max_tokens": 2, "stream": true})).await);
    assert_eq!(events.iter().map(|event| &event["choices"][0]["text"]).collect::<Vec<_>>(), [" This", " reply"]);
}

#[tokio::test]
async fn a_request_waits_for_room_which_a_client_that_leaves_gives_back() {
    let server = Server::start(&["--kv-tokens=30000"]).await;
    let long = async |word: &str| {
        let body = with(chat([word.repeat(16_000)]), json!({"stream": true, "max_tokens": 13_000}));
        client::open(server.address, client::post(&body, &[])).await.unwrap()
    };
    let (mut first, mut second) = (long("one ").await, long("two ").await);
    first.chunk().await.unwrap();
    server.reaches(1.0, 1.0).await;
    drop(first);
    second.chunk().await.unwrap();
    drop(second);
    server.reaches(0.0, 0.0).await;
    assert_eq!(get(server.address, "/metrics").await.metric("vllm:kv_cache_usage_perc"), Some(0.0));
}

#[tokio::test]
async fn an_adapter_is_served_while_it_is_loaded_and_waits_for_a_slot() {
    let server = Server::start(&["--adapter=a", "--adapter-slots=1"]).await;
    let ask = async || server.post(client::CHAT, with(chat(["Hi"]), json!({"model": "b"}))).await;
    assert_eq!(ask().await.json()["error"]["message"], "The model `b` does not exist.");

    assert_eq!(server.post("/v1/load_lora_adapter", json!({"lora_name": "b", "lora_path": "/b"})).await.status, 200);
    let models = get(server.address, "/v1/models").await.json();
    assert_eq!([&models["data"][2]["id"], &models["data"][2]["parent"]], ["b", "mock"]);
    let (first, mut second) = (server.endless("a").await, server.endless("b").await);
    server.reaches(1.0, 1.0).await;
    assert!(get(server.address, "/metrics").await.text().contains(r#"max_lora="1",running_lora_adapters="a,b""#));
    drop(first);
    second.chunk().await.unwrap();

    assert_eq!(server.post("/v1/unload_lora_adapter", json!({"lora_name": "b"})).await.status, 200);
    assert_eq!(ask().await.status, 404);
}

#[tokio::test]
async fn the_api_key_guards_the_api_but_not_health_or_metrics() {
    let server = Server::start(&["--api-key=sesame"]).await;
    for (key, status) in [("Bearer sesame", 200), ("Bearer other", 401)] {
        let request = client::post(&chat(["Hi"]), &[("authorization", key)]);
        assert_eq!(client::send(server.address, request).await.status, status);
    }
    for (path, status) in [("/v1/models", 401), ("/health", 200), ("/metrics", 200)] {
        assert_eq!(get(server.address, path).await.status, status, "{path}");
    }
}

#[tokio::test]
async fn a_bad_request_is_told_why() {
    let server = Server::start(&["--kv-tokens=1000"]).await;
    for (body, cause) in [
        (json!("text"), "The body is not valid"),
        (json!({"prompt": "Hi"}), "no `messages`"),
        (with(chat(["Hi"]), json!({"max_tokens": u32::MAX})), "the KV cache holds 1000"),
    ] {
        let reply = server.post(client::CHAT, body).await;
        assert!(reply.status == 400 && reply.text().contains(cause), "{reply:?}");
    }
}

#[tokio::test]
async fn traffic_recorded_at_a_gateway_replays_with_its_cache_hits_and_holds_no_text() {
    let (server, trace) = (Server::start(&[]).await, tempfile::NamedTempFile::new().unwrap());
    let record = ["--record-trace".as_ref(), trace.path().as_os_str()];
    let gateway = Gateway::builder().endpoints([server.address]).serve(record).start().await;
    let system = "secret ".repeat(10_000);
    for turns in [&[&system, "Hi"][..], &[&system, "Hi", "Yes?", "More"]] {
        assert_eq!(gateway.post(&chat(turns)).await.status, 200);
    }

    let recorded = || std::fs::read_to_string(&trace).unwrap();
    until("both requests to be recorded", async || recorded().matches('\n').count() == 2).await;
    assert!(recorded().contains(r#""input_length":10012,"output_length":32"#) && !recorded().contains("secret"));
    let result = &crate::command::results(&trace, "--load 1 --pods 1 --policy usher")[0];
    assert!((0.47..0.5).contains(&result["hit_ratio"].as_f64().unwrap()), "{result}");
}

#[tokio::test]
async fn ranks_slots_and_the_context_limit_are_as_given() {
    let server = Server::start(&["--ranks=2", "--slots=1", "--context-tokens=300000"]).await;
    let mut streams = Vec::new();
    for (running, waiting) in [(1.0, 0.0), (2.0, 0.0), (2.0, 1.0)] {
        streams.push(server.endless("mock").await);
        server.reaches(running, waiting).await;
    }
    assert_eq!(server.post(client::CHAT, with(chat(["Hi"]), json!({"max_tokens": 300_000}))).await.status, 400);
}

#[tokio::test]
async fn a_page_can_be_absent_or_stuck_and_a_fault_can_end() {
    assert_eq!(get(Server::start(&["--page=absent"]).await.address, "/metrics").await.status, 404);
    Server::start(&["--page=stuck"]).await.reaches(2.0, 5.0).await;
    let server = Server::start(&["--fault=hang", "--fault-for=200ms"]).await;
    assert_eq!(server.post(client::CHAT, chat(["Hi"])).await.status, 200);
}

#[tokio::test]
async fn sigterm_ends_it_cleanly() {
    let mut server = SimServer::start(&[]).await.process;
    server.signal(Signal::TERM);
    assert!(server.exit().await.success());
}
