//! Envoy stays within the memory that it is given.

use bytes::Bytes;
use futures::future::join_all;
use http::Method;
use usher_harness::{
    Gateway, MockPod, chat,
    client::{self, CHAT, full, request},
    mock::SCRIPT_HEADER,
    until,
};

const MIB: u64 = 1 << 20;

#[tokio::test(flavor = "multi_thread")]
async fn large_bodies_that_await_answers_and_a_burst_of_more_stop_no_small_request() {
    let pods = MockPod::pool(2);
    for pod in &pods {
        pod.state().metrics = None;
    }
    let gateway =
        Gateway::builder().pods(&pods).init(["--envoy-memory-limit=256Mi"]).serve(["--late-binding=0"]).start().await;
    let image = serde_json::json!({"type": "image_url", "image_url": {"url": "QUJD".repeat(1 << 20)}});
    let body = Bytes::from(format!(r#"{{"model":"mock","messages":[{{"role":"user","content":[{image}]}}]}}"#));
    let upload = || {
        tokio::spawn(client::try_send(
            gateway.listen,
            request(Method::POST, CHAT, &[(SCRIPT_HEADER, "headers")], full(body.clone())),
        ))
    };
    let holding = || pods.iter().map(MockPod::holding).sum::<usize>();
    let before = gateway.envoy.resident_bytes();

    let mut uploads = Vec::new();
    for _ in 0..2 {
        // One after another, and then all at once.
        let is_burst = !uploads.is_empty();
        for serial in 0..60 {
            uploads.push(upload());
            if !is_burst || serial == 59 {
                let ended = || uploads.iter().filter(|upload| upload.is_finished()).count();
                until("each upload to wait or be refused", async || holding() + ended() == uploads.len()).await;
            }
        }
        gateway.post(&chat(["Hi"])).await.pod();
    }
    assert!(holding() >= 20, "only {} are at their pods", holding());
    assert!(gateway.envoy.peak_resident_bytes() - before < 200 * MIB);
    pods.iter().for_each(MockPod::release);
    join_all(uploads).await;
    gateway.settled().await;
}
