//! Requests that go to a service outside the pool.

use std::{fs, net::SocketAddr};

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use usher_harness::{
    Gateway, MockPod, Reply, chat, client,
    extproc::{Host, Picker},
    free_address,
    mock::{FIRST_CHUNK, LAST_CHUNK},
    tls::Authority,
    until,
};

const COUNTED: &str = r#"{"choices":[],"usage":{"prompt_tokens":70,"completion_tokens":5}}"#;

/// The service, and its key.
struct Outside {
    service: MockPod,
    key: NamedTempFile,
}

impl Outside {
    fn start() -> Self {
        let (service, key) = (MockPod::start(), NamedTempFile::new().unwrap());
        service.state().reply = Some(COUNTED.into());
        fs::write(&key, "their-key\n").unwrap();
        Self { service, key }
    }

    fn config(&self) -> Value {
        let overflow = json!({"url": format!("http://{}", self.service.address), "model": "theirs", "apiKeyFile": self.key.path()});
        let late = json!({"ttft": "100ms", "whenLate": "overflow"});
        json!({"models": [{"name": "mock", "overflow": overflow}], "objectives": {"chat": late}, "defaultObjective": "chat"})
    }
}

/// A gateway whose only pod refuses connections.
async fn without_pods(config: &Value) -> Gateway {
    let pod = free_address();
    let gateway = Gateway::builder().endpoints([pod]).config(config).start().await;
    until("the pod to be ejected", async || gateway.endpoint(pod).await["state"] == "ejected").await;
    gateway
}

/// Gives the pod a prompt that it is expected to need many seconds for.
async fn block(gateway: SocketAddr, pod: &MockPod) {
    let request = client::post(&chat(["x".repeat(1_200_000)]), &[("x-mock", "headers")]);
    tokio::spawn(client::try_send(gateway, request));
    until("the pod to be busy", async || pod.received() == 1).await;
}

fn is_from_outside(reply: &Reply) -> bool {
    reply.status == 200 && reply.header("x-usher-overflow") == "true"
}

#[tokio::test]
async fn a_late_request_goes_with_the_services_key_and_model_and_is_counted_apart() {
    let (outside, pod) = (Outside::start(), MockPod::serving("mock"));
    let gateway =
        Gateway::builder().endpoints([pod.address]).config(outside.config()).start().await.knows_models().await;
    block(gateway.listen, &pod).await;
    let secrets = [("authorization", "Bearer mine"), ("x-api-key", "mine"), ("cookie", "mine")];
    let reply = gateway.send(client::post(&chat(["Hi"]), &secrets)).await;
    assert!(is_from_outside(&reply) && reply.text() == COUNTED, "{reply:?}");

    let seen = outside.service.state().requests.pop().unwrap();
    assert_eq!(
        (seen.uri().path(), &seen.headers()["authorization"]),
        ("/v1/chat/completions", &"Bearer their-key".parse().unwrap())
    );
    assert!(!format!("{:?}", seen.headers()).contains("mine"));
    assert_eq!(serde_json::from_slice::<Value>(seen.body()).unwrap()["model"], "theirs");
    let overflowed = async || gateway.metric_of("usher_objective_requests_total", &["chat", "overflowed"]).await;
    until("it to be counted", async || overflowed().await == 1.0).await;
    assert_eq!(gateway.metric_of("usher_tenant_overflow_tokens_total", &["input"]).await, 70.0);
    assert_eq!(gateway.metric_of("usher_tenant_tokens_total", &["input"]).await, 0.0);
}

#[tokio::test]
async fn a_stream_is_relayed_as_it_comes_and_ends_when_its_client_leaves() {
    let outside = Outside::start();
    outside.service.state().script = Some("stream");
    let gateway = without_pods(&outside.config()).await;
    let mut body = chat(["Hi"]);
    body["stream"] = true.into();
    let mut stream = client::open(gateway.listen, client::post(&body, &[])).await.unwrap();
    assert_eq!(stream.chunk().await.unwrap().unwrap(), FIRST_CHUNK);
    outside.service.release();
    assert!(stream.finish().await.unwrap().text().ends_with(LAST_CHUNK));
    let asked: Value = serde_json::from_slice(outside.service.state().requests[0].body()).unwrap();
    assert_eq!(asked["stream_options"], json!({"include_usage": true}));

    for script in ["stream", "headers"] {
        outside.service.state().script = Some(script);
        let leaver = tokio::spawn(client::try_send(gateway.listen, client::post(&body, &[])));
        until("the service to have it", async || outside.service.holding() == 1).await;
        leaver.abort();
        until("the call to end", async || outside.service.holding() == 0).await;
    }
}

#[tokio::test]
async fn when_the_service_fails_the_request_waits_for_the_pool() {
    let (outside, pod) = (Outside::start(), MockPod::serving("mock"));
    outside.service.state().status = Some(500);
    let gateway =
        Gateway::builder().endpoints([pod.address]).config(outside.config()).start().await.knows_models().await;
    block(gateway.listen, &pod).await;
    let waiter = tokio::spawn(client::send(gateway.listen, client::post(&chat(["Hi ".repeat(999)]), &[])));
    until("it to wait", async || outside.service.received() == 1 && gateway.queued().await == 1).await;
    pod.release();
    assert_eq!(waiter.await.unwrap().pod(), pod.address);
}

#[tokio::test]
async fn a_stored_response_stays_in_the_pool_and_a_client_cannot_name_a_ticket() {
    let outside = Outside::start();
    let gateway = without_pods(&outside.config()).await;
    let ask = async |path: &str, more: Value, headers: &[(&str, &str)]| {
        let mut body = json!({"model": "mock", "input": "Hi"});
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        gateway.send(client::post_to(path, &body, headers)).await.status
    };
    for more in [
        json!({}),
        json!({"store": false, "previous_response_id": "resp_1"}),
        json!({"store": false, "background": true}),
    ] {
        assert_eq!(ask("/v1/responses", more, &[]).await, 503);
    }
    assert_eq!(ask("/v1/embeddings", json!({"model": "other"}), &[("x-usher-overflow", "1-1-1")]).await, 503);
    assert_eq!(outside.service.received(), 0);
    assert_eq!(ask("/v1/responses", json!({"store": false}), &[]).await, 200);
}

#[tokio::test]
async fn the_services_certificate_is_verified() {
    let (outside, authority) = (Outside::start(), Authority::named("theirs"));
    let own = free_address().ip().to_string();
    for (host, ca_file, status) in
        [(&*own, None, 503), ("other.invalid", Some(&authority.file), 503), (&own, Some(&authority.file), 200)]
    {
        let (address, _server) = authority.issue(host).in_front_of(outside.service.address).await;
        let mut config = outside.config();
        config["models"][0]["overflow"]["url"] = format!("https://{address}/v1/").into();
        config["models"][0]["overflow"]["caFile"] = json!(ca_file.map(NamedTempFile::path));
        assert_eq!(without_pods(&config).await.post(&chat(["Hi"])).await.status, status, "{host} {ca_file:?}");
    }
    assert_eq!(outside.service.received(), 1);
}

#[tokio::test]
async fn a_gateway_that_uses_ext_proc_gets_the_response_too() {
    let (outside, pods, config) = (Outside::start(), [MockPod::start()], NamedTempFile::new().unwrap());
    fs::write(&config, outside.config().to_string()).unwrap();
    let picker = Picker::over(&pods, &["--config", config.path().to_str().unwrap()]).await;
    let proxy = Host::default().start(picker.grpc).await;
    block(proxy.listen, &pods[0]).await;
    let reply = proxy.post(&chat(["Hi"])).await;
    assert!(is_from_outside(&reply) && reply.text() == COUNTED, "{reply:?}");
}
