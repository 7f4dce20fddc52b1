//! Clients that do not send a plain JSON chat: Claude Code, speech, compressed bodies and WebSockets.

use std::io::Read as _;

use flate2::{Compression, read::GzEncoder};
use http::Method;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _},
    net::TcpStream,
};
use usher_harness::{
    Gateway, MockPod, chat,
    client::{self, CHAT, full},
    get,
    mock::CLOSE_FRAME,
    until,
};
use usher_wire::INSPECT_LIMIT_BYTES;

use crate::{in_flight_becomes, prose, received, release, tally};

/// The last pod alone serves `speech`, which is also called `dictation`.
async fn two_models() -> (Gateway, [MockPod; 4]) {
    let pods = ["mock", "mock", "mock", "speech"].map(MockPod::serving);
    let rule = json!({"matches": [{"model": {"value": "dictation"}}], "targets": [{"modelRewrite": "speech"}]});
    let builder = Gateway::builder().pods(&pods).config(json!({"modelRewrites": [{"rules": [rule]}]}));
    (builder.start().await.knows_models().await, pods)
}

fn last_body(pod: &MockPod) -> bytes::Bytes {
    pod.state().requests.last().unwrap().body().clone()
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    GzEncoder::new(plain, Compression::fast()).read_to_end(&mut packed).unwrap();
    packed
}

/// Four conversations of five turns, whose system prompts open with a line that changes. Gives the pods of each.
async fn converse(gateway: &Gateway, line: &str) -> Vec<usize> {
    let mut pods = vec![Vec::new(); 4];
    for (turn, user) in (0..5).flat_map(|turn| (0..4).map(move |user| (turn, (user + turn) % 4))) {
        let system = [format!("{line}{}", fastrand::u64(..)), prose("Rules", 500)];
        let system = system.map(|text| json!({"type": "text", "text": text}));
        let message = |n| json!({"role": (["user", "assistant"][n % 2]), "content": prose(user * 100 + n, 8000)});
        let body =
            json!({"model": "mock", "system": system, "messages": Value::from_iter((0..=2 * turn).map(message))});
        pods[user].push(client::stream(gateway.listen, "/v1/messages", &body).await.pod());
        gateway.settled().await;
    }
    pods.into_iter().map(|pods| tally(pods).len()).collect()
}

#[tokio::test]
async fn claude_codes_billing_line_costs_no_affinity_and_any_other_changing_line_is_pointed_out() {
    let pods = MockPod::pool(4);
    let gateway = Gateway::over(&pods).await;
    let notes = async || get(gateway.debug, "/debug/endpoints").await.json()["notes"].to_string();
    assert_eq!(converse(&gateway, "x-anthropic-billing-header: cch=").await, [1; 4]);
    assert!(gateway.picks().await[0]["predicted_cached_tokens"].as_u64() > Some(10_000));
    assert_eq!(notes().await, "[]");

    converse(&gateway, "The time is ").await;
    assert!(notes().await.contains("prompts diverge in the system prompt"));
    assert!(gateway.picks().await[0]["note"].as_str().unwrap().contains("system prompt"));
}

#[tokio::test]
async fn a_form_reaches_its_model_and_its_upload_is_no_prompt() {
    let (mut gateway, pods) = two_models().await;
    let form = |model: &str| {
        let part = |name, value| format!("--B\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n");
        [part("model", model), part("file", &prose("RIFF", 400_000)), "--B--\r\n".into()].concat()
    };
    let transcribe = async |gateway: &Gateway, model| {
        let headers = [("content-type", "multipart/form-data; boundary=B")];
        gateway.send(client::request(Method::POST, "/v1/audio/transcriptions", &headers, full(form(model)))).await.pod()
    };
    for model in ["speech", "dictation"].repeat(4) {
        assert_eq!(transcribe(&gateway, model).await, pods[3].address);
        assert!(last_body(&pods[3]) == form("speech"));
    }
    assert!(gateway.picks().await[0]["estimated_prompt_tokens"].as_u64().unwrap() < 2000);

    gateway.sidecar.kill();
    for _ in 0..8 {
        assert_eq!(transcribe(&gateway, "speech").await, pods[3].address);
    }
}

#[tokio::test]
async fn a_compressed_body_is_read_unless_it_inflates_past_the_limit() {
    let (gateway, pods) = two_models().await;
    let send = async |body: &[u8]| {
        let request = client::request(Method::POST, CHAT, &[("content-encoding", "gzip")], full(body.to_vec()));
        gateway.send(request).await.pod()
    };
    let ask = |model: &str, bytes| json!({"model": model, "prompt": " ".repeat(bytes)}).to_string().into_bytes();
    for bytes in 0..8 {
        let packed = gzip(&ask("speech", bytes));
        assert_eq!((send(&packed).await, last_body(&pods[3])), (pods[3].address, packed.into()));
    }

    assert_eq!(send(&gzip(&ask("dictation", 9))).await, pods[3].address);
    assert_eq!(last_body(&pods[3]), ask("speech", 9));
    assert!(!pods[3].state().requests.last().unwrap().headers().contains_key("content-encoding"));

    let bomb = gzip(&ask("speech", INSPECT_LIMIT_BYTES));
    assert_eq!(gateway.send(client::request(Method::POST, CHAT, &[], full(bomb))).await.status, 413);
    assert_eq!(gateway.picks().await[0]["state"], "rejected");
}

#[tokio::test]
async fn a_websocket_reaches_the_model_in_its_query_and_is_load_until_it_closes() {
    let (gateway, pods) = two_models().await;
    let mut sockets = Vec::new();
    for _ in 0..4 {
        let mut socket = TcpStream::connect(gateway.listen).await.unwrap();
        let upgrade = "host: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";
        socket.write_all(format!("GET /v1/realtime?model=sp%65ech HTTP/1.1\r\n{upgrade}").as_bytes()).await.unwrap();
        sockets.push(socket);
    }
    until("the sockets to open", async || received(&pods) == 4).await;
    assert_eq!(pods[3].received(), 4);
    in_flight_becomes(&gateway, 4).await;

    release(&pods);
    for mut socket in sockets {
        let mut read = Vec::new();
        while !read.ends_with(CLOSE_FRAME) {
            assert!(socket.read_buf(&mut read).await.unwrap() > 0);
        }
    }
    gateway.settled().await;
    assert!(gateway.picks().await.iter().all(|pick| pick["state"] == "served"), "{:?}", gateway.picks().await);
}

#[tokio::test]
async fn aliases_are_listed_with_the_models() {
    let (gateway, _pods) = two_models().await;
    until("the whole list", async || {
        let list = get(gateway.listen, "/v1/models").await.json();
        list["data"].as_array().unwrap().iter().map(|model| &model["id"]).eq(["mock", "speech", "dictation"])
    })
    .await;
    assert_eq!(gateway.post(&chat(["Hi"])).await.status, 200);
}
