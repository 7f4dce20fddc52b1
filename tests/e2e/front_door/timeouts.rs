//! Past a time limit the client is told so, and the model server's request is cancelled.

use futures::future::join_all;
use serde_json::Value;
use usher_harness::{
    Gateway, MockPod, Reply, SimServer, Stream, chat,
    client::{self, CHAT, post_to},
    mock::{FIRST_CHUNK, SCRIPT_HEADER},
    until,
    wait::PATIENCE,
};

use crate::streamed;

async fn limited(flag: &str) -> (Gateway, MockPod) {
    let pod = MockPod::start();
    (Gateway::builder().endpoints([pod.address]).init([flag]).start().await, pod)
}

#[track_caller]
fn assert_timed_out(reply: &Reply, code: &str) {
    assert_eq!((reply.status, reply.json()["error"]["code"].as_str()), (504, Some(code)), "{reply:?}");
}

/// The text of a stream that is broken off, and the JSON of its last event.
async fn cut_short(mut stream: Stream) -> (String, Value) {
    let mut text = String::new();
    while let Ok(chunk) = stream.chunk().await {
        text += str::from_utf8(&chunk.expect("the stream ended as if it were whole")).unwrap();
    }
    let last = serde_json::from_str(text.rsplit_once("data: ").unwrap().1).unwrap();
    (text, last)
}

async fn assert_cancelled(gateway: &Gateway, pod: &MockPod) {
    until("the pod's requests to be cancelled", async || pod.holding() == 0).await;
    gateway.settled().await;
    let pick = &gateway.picks().await[0];
    assert!(pick["status"] == 504 && pick["state"] == "failed", "{pick}");
}

#[tokio::test]
async fn a_late_first_token_is_a_504_even_if_the_stream_had_opened_and_an_unstreamed_request_may_take_longer() {
    let (gateway, pod) = limited("--first-token-timeout=500ms").await;
    let unstreamed =
        tokio::spawn(client::send(gateway.listen, client::post(&chat(["a"]), &[(SCRIPT_HEADER, "headers")])));
    until("it to arrive", async || pod.received() == 1).await;
    for script in ["headers", "opens"] {
        let reply = gateway.send(client::post(&streamed("b"), &[(SCRIPT_HEADER, script)])).await;
        assert_timed_out(&reply, "first_token_timeout");
    }
    until("those to be cancelled", async || pod.holding() == 1).await;
    pod.release();
    assert_eq!(unstreamed.await.unwrap().status, 200);
    assert_cancelled(&gateway, &pod).await;
}

#[tokio::test]
async fn a_late_first_token_is_a_504_without_the_sidecar_too() {
    let (mut gateway, _pod) = limited("--first-token-timeout=500ms").await;
    gateway.sidecar.kill();
    let reply = gateway.send(client::post(&streamed("b"), &[(SCRIPT_HEADER, "headers")])).await;
    assert_timed_out(&reply, "first_token_timeout");
}

#[tokio::test]
async fn a_stream_that_falls_silent_ends_with_its_apis_error_event_even_without_the_sidecar() {
    let (mut gateway, pod) = limited("--stream-idle-timeout=500ms").await;
    let stall = async |gateway: &Gateway, path| {
        let request = post_to(path, &streamed("a"), &[(SCRIPT_HEADER, "stream")]);
        let (text, last) = cut_short(client::open(gateway.listen, request).await.unwrap()).await;
        assert!(text.starts_with(FIRST_CHUNK) && text.ends_with("\n\n"), "{text}");
        assert_eq!(last["error"]["code"], "stream_idle_timeout");
        text.contains("\nevent: error\n")
    };
    assert_eq!(
        join_all([CHAT, "/v1/messages", "/v1/responses"].map(|path| stall(&gateway, path))).await,
        [false, true, true]
    );
    assert_cancelled(&gateway, &pod).await;
    gateway.sidecar.kill();
    stall(&gateway, CHAT).await;
}

#[tokio::test]
async fn comments_that_keep_a_stalled_stream_alive_do_not_put_off_its_end() {
    let (gateway, _pod) = limited("--stream-idle-timeout=500ms").await;
    let stream = client::open(gateway.listen, client::post(&streamed("a"), &[(SCRIPT_HEADER, "pings")])).await.unwrap();
    let (_, last) = tokio::time::timeout(*PATIENCE, cut_short(stream)).await.unwrap();
    assert_eq!(last["error"]["code"], "stream_idle_timeout");
}

#[tokio::test]
async fn the_request_timeout_ends_a_request_at_any_stage() {
    let (gateway, pod) = limited("--request-timeout=2s").await;
    assert_timed_out(&gateway.send(client::post(&chat(["a"]), &[(SCRIPT_HEADER, "headers")])).await, "request_timeout");
    assert_cancelled(&gateway, &pod).await;

    let server = SimServer::start(&[]).await;
    let builder = Gateway::builder().endpoints([server.address]).init(["--request-timeout=2s"]);
    let builder = builder.config("models: [{name: later}]").serve(["--empty-pool-wait=1h"]);
    let gateway = builder.start().await.knows_models().await;
    let (mut endless, mut waiting) = (streamed("b"), chat(["c"]));
    (endless["max_tokens"], waiting["model"]) = (100_000.into(), "later".into());
    let stream = client::open(gateway.listen, client::post(&endless, &[])).await.unwrap();
    let ((text, last), refused) = tokio::join!(cut_short(stream), gateway.post(&waiting));
    assert!(text.matches("\"content\"").count() > 1 && last["error"]["code"] == "request_timeout");
    assert_timed_out(&refused, "request_timeout");
    gateway.settled().await;
    until("the engine to stop", async || gateway.endpoint(server.address).await["running"] == 0).await;
}

#[tokio::test]
async fn streams_within_the_limits_arrive_whole() {
    let server = SimServer::start(&["--decode-speed=20", "--opens-early"]).await;
    let flags = ["--request-timeout=1h", "--first-token-timeout=1h", "--stream-idle-timeout=1h", "--retry-failed"];
    let gateway = Gateway::builder().endpoints([server.address]).init(flags).start().await;
    let mut body = streamed("a");
    (body["max_tokens"], body["stream_options"]) = (500.into(), serde_json::json!({"include_usage": true}));
    let events = |reply: Reply| (reply.text().lines().count(), reply.text().ends_with("[DONE]\n\n"));
    let direct = events(client::send(server.address, client::post(&body, &[])).await);
    for reply in join_all((0..20).map(|_| gateway.post(&body))).await {
        assert_eq!(events(reply), direct);
    }
    gateway.settled().await;
    assert!(gateway.picks().await.iter().all(|pick| pick["state"] == "served" && pick["output_tokens"] == 500));
}
