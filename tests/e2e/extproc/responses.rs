//! Replies pass through whole, and however they end the counts return to zero.

use serde_json::json;
use usher_harness::{
    chat,
    client::{self, post},
    eventually, get,
    mock::{FIRST_CHUNK, LAST_CHUNK, SCRIPT_HEADER},
    until,
};

use crate::{Setup, Stack};

async fn open(stack: &Stack, script: &str) -> client::Stream {
    let request = post(&json!({"model": "mock", "prompt": "Hi", "stream": true}), &[(SCRIPT_HEADER, script)]);
    let mut stream = client::open(stack.proxy.listen, request).await.unwrap();
    assert_eq!(stream.chunk().await.unwrap().unwrap(), FIRST_CHUNK);
    assert_eq!(stack.picker.bookings().await, [(stack.pods[0].address, 1)]);
    stream
}

#[tokio::test]
async fn a_stream_flows_chunk_by_chunk_and_a_long_reply_is_whole() {
    for setup in Setup::ALL {
        let stack = setup.start(1).await;
        let stream = open(&stack, "stream").await;
        stack.pods[0].release();
        assert_eq!(stream.finish().await.unwrap().text(), [FIRST_CHUNK, LAST_CHUNK].concat());

        let long = "0123456789".repeat(300_000);
        stack.pods[0].state().reply = Some(long.clone());
        assert!(stack.proxy.post(&chat(["Hi"])).await.text() == long);
        stack.picker.settled().await;
    }
}

#[tokio::test]
async fn every_ending_releases_the_booking() {
    for setup in Setup::ALL {
        let mut stack = setup.start(1).await;
        let before_headers = post(&chat(["Hi"]), &[(SCRIPT_HEADER, "headers")]);
        let leaver = tokio::spawn(client::send(stack.proxy.listen, before_headers));
        until("the pod to have it", async || stack.pods[0].received() == 1).await;
        leaver.abort();
        stack.picker.settled().await;

        drop(open(&stack, "stream").await);
        stack.picker.settled().await;

        let broken = open(&stack, "reset").await;
        stack.pods[0].release();
        assert!(broken.finish().await.is_err());
        stack.picker.settled().await;

        for status in [400, 500] {
            let reply = stack.proxy.send(post(&chat(["Hi"]), &[(SCRIPT_HEADER, &status.to_string())])).await;
            assert_eq!(reply.status, status);
        }
        stack.picker.settled().await;

        let _orphan = open(&stack, "stream").await;
        stack.proxy.envoy.kill();
        stack.picker.settled().await;
    }
}

#[tokio::test]
async fn a_pod_that_fails_its_requests_is_ejected() {
    let stack = Setup::Standalone.start(2).await;
    stack.pods[0].state().status = Some(503);
    let mut number = 0;
    until("the ejection", async || {
        number += 1;
        stack.proxy.post(&chat([number.to_string()])).await;
        stack.picker.process.log().contains("endpoint ejected")
    })
    .await;
}

#[tokio::test]
async fn an_error_in_a_200_stream_is_a_failure() {
    let stack = Setup::Standalone.start(2).await;
    stack.pods[0].state().reply = Some("data: {\"error\":{\"code\":503}}\n\ndata: [DONE]\n\n".into());
    let mut number = 0;
    until("the ejection", async || {
        number += 1;
        stack.proxy.post(&chat([number.to_string()])).await;
        stack.picker.process.log().contains("its requests fail with status 503")
    })
    .await;
}

#[tokio::test]
async fn the_model_list_is_the_union_of_the_pool() {
    for setup in [Setup::Standalone, Setup::BufferedOverrideHost] {
        let pods = usher_harness::MockPod::pool(2);
        pods.iter().zip(["a", "b"]).for_each(|(pod, name)| pod.state().models = Some(vec![name.into()]));
        let picker = usher_harness::extproc::Picker::over(&pods, &[]).await;
        let proxy = setup.host(&pods).start(picker.grpc).await;
        let both = |reply: &usher_harness::Reply| reply.json()["data"].as_array().unwrap().len() == 2;
        let reply = eventually("both models", async || Some(get(proxy.listen, "/v1/models").await).filter(both)).await;
        assert_eq!(reply.header("content-type"), "application/json");
        assert!(pods.iter().any(|pod| pod.address == reply.pod()), "the pod's other headers are kept");
        assert_eq!(
            proxy
                .send(client::request(http::Method::GET, "/v1/models", &[(SCRIPT_HEADER, "401")], client::full("")))
                .await
                .status,
            401
        );
        picker.settled().await;
    }
}
