//! One client harms only itself.

use std::io::Read as _;

use futures::future::join_all;
use http::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use usher_harness::{
    Gateway, MockPod, chat,
    client::{self, CHAT, full, request},
};

use crate::{serving, with};

/// One client's prompts share a prefix, and its pods answer each with this error. Others' prompts are served.
async fn beside_a_client_that_gets(status: u16, message: &'static str) -> (Gateway, Vec<MockPod>) {
    let pods = serving(&["mock"; 4]);
    for pod in &pods {
        pod.state().responder = Some(Box::new(move |request| {
            let error = json!({"error": {"message": message}}).to_string();
            if request.headers().contains_key("x-bad") { (status, error) } else { (200, "{}".into()) }
        }));
    }
    let gateway = Gateway::over(&pods).await.knows_models().await;
    let prefix = "The same long preamble. ".repeat(2000);
    drop(gateway.stream(&chat([&prefix])).await);
    for turn in 0..40 {
        let reply = gateway.send(client::post(&chat([&prefix, &turn.to_string()]), &[("x-bad", "1")])).await;
        assert_eq!(reply.status, status);
        for _ in 0..3 {
            gateway.post(&chat([fastrand::u128(..).to_string()])).await.pod();
        }
    }
    gateway.settled().await;
    (gateway, pods)
}

#[tokio::test]
async fn its_errors_eject_no_pod_and_unlist_no_model() {
    let errors = [
        (401, "Unauthorized"),
        (404, "The model `other` does not exist."),
        (500, "This model's maximum context length is 8192 tokens."),
    ];
    for (gateway, _pods) in join_all(errors.map(|(status, message)| beside_a_client_that_gets(status, message))).await {
        let log = gateway.sidecar.log();
        assert!(!log.contains("endpoint ejected") && !log.contains("endpoint does not have"), "{log}");
    }
}

#[tokio::test]
async fn its_objective_counts_only_if_that_header_is_trusted() {
    let pods = MockPod::pool(1);
    for (flags, priority) in [(&[][..], 0), (&["--trust-headers=objective"], 10)] {
        let gateway = Gateway::builder().pods(&pods).config("objectives: {urgent: 10}").serve(flags).start().await;
        gateway.send(client::post(&chat(["Hi"]), &[("x-llm-d-inference-objective", "urgent")])).await.pod();
        assert_eq!(gateway.picks().await[0]["priority"], priority);
    }
}

fn gzipped(body: &Value) -> Vec<u8> {
    let mut packed = Vec::new();
    flate2::read::GzEncoder::new(body.to_string().as_bytes(), flate2::Compression::fast())
        .read_to_end(&mut packed)
        .unwrap();
    packed
}

#[tokio::test]
async fn its_highly_compressed_bodies_take_turns_or_are_refused_and_cost_others_no_pick() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::over(&pods).await;
    let send = async |body: Vec<u8>| {
        gateway.send(request(Method::POST, CHAT, &[("content-encoding", "gzip")], full(body))).await.status
    };
    let bomb = gzipped(&chat(["a\n".repeat(5 << 20)]));
    let usual = gzipped(&with(chat(["Hi"]), json!({"stream": true})));
    let (mut bombs, others) =
        tokio::join!(join_all((0..30).map(|_| send(bomb.clone()))), join_all((0..30).map(|_| send(usual.clone()))));
    bombs.sort_unstable();
    bombs.dedup();
    assert_eq!((bombs, others, gateway.failed_open().await), (vec![200, 429], vec![200; 30], 0));
    assert_eq!([send(gzipped(&chat([" ".repeat(17 << 20)]))).await, send(bomb[..99].into()).await], [413, 415]);
}

#[tokio::test]
async fn a_header_that_is_not_text_does_not_stop_the_filter() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::over(&pods).await;
    for header in [&b"x-\xff: a"[..], b"x-usher-tenant: \xff"] {
        let mut socket = tokio::net::TcpStream::connect(gateway.listen).await.unwrap();
        socket.write_all(&[b"GET /health HTTP/1.1\r\nhost: a\r\n", header, b"\r\n\r\n"].concat()).await.unwrap();
        socket.read_u8().await.unwrap();
    }
    gateway.post(&chat(["Hi"])).await.pod();
    assert!(pods[0].state().requests.pop().unwrap().headers().contains_key(usher_wire::DESTINATION_HEADER));
}
