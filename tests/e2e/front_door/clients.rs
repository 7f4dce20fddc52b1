//! Old clients, guarded servers, and an Envoy that is short of memory.

use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _},
    net::TcpStream,
};
use usher_harness::{Gateway, MockPod, chat, eventually, until};

#[tokio::test]
async fn an_http_1_0_client_is_served() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::over(&pods).await;
    let (mut socket, mut reply) = (TcpStream::connect(gateway.listen).await.unwrap(), String::new());
    socket.write_all(b"POST /v1/completions HTTP/1.0\r\ncontent-length: 2\r\n\r\n{}").await.unwrap();
    socket.read_to_string(&mut reply).await.unwrap();
    assert!(reply.starts_with("HTTP/1.0 200") && reply.contains("Hello"), "{reply}");
}

#[tokio::test]
async fn a_metrics_page_that_wants_the_api_key_gets_it() {
    let (pods, key) = (MockPod::pool(1), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&key, "sesame").unwrap();
    pods[0].state().metrics_key = Some("Bearer sesame");
    let gateway = Gateway::builder()
        .pods(&pods)
        .serve(["--model-server-api-key-file".as_ref(), key.path().as_os_str()])
        .start()
        .await;
    until("a scrape", async || gateway.endpoint(pods[0].address).await["waiting"] == 0).await;
    assert!(!gateway.sidecar.log().contains("WARN"));
}

#[tokio::test]
async fn an_overloaded_envoy_answers_in_json_and_the_log_says_so() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::builder().pods(&pods).init(["--envoy-memory-limit=1Mi"]).launch().await;
    let reply = eventually("a refusal", async || {
        Some(gateway.post(&chat(["Hi"])).await).filter(|it| it.status == 503 && it.text().contains("overloaded"))
    })
    .await;
    assert_eq!((reply.json()["error"]["code"].as_str(), reply.header("retry-after")), (Some("overloaded"), "1"));
    gateway.sidecar.logs("it is overloaded").await;
}
