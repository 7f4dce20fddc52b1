//! Where requests go.

use std::{collections::BTreeSet, net::SocketAddr};

use http::Method;
use serde_json::{Value, json};
use usher_harness::{
    MockPod, chat,
    client::{self, full, post},
    extproc::{Host, Picker, SUBSET_HEADER},
    get,
    mock::{SCRIPT_HEADER, vllm_page},
    until,
};
use usher_wire::DESTINATION_HEADER;

use crate::{Setup, Stack, complaints};

/// Keeps a pod saturated, however late its next scrape is.
pub const NEVER_STALE: &str = "--metrics-staleness-threshold=1h";

fn conversation(number: usize, turns: usize) -> Value {
    chat((0..turns).map(|turn| format!("conversation {number}, turn {turn}. ").repeat(400)))
}

async fn conversations_return_to_their_pods(stack: &Stack) {
    let mut homes = Vec::new();
    for number in 0..12 {
        homes.push(client::stream(stack.proxy.listen, client::CHAT, &conversation(number, 2)).await.pod());
        stack.picker.settled().await;
    }
    assert!(BTreeSet::from_iter(&homes).len() > 1, "{homes:?}");
    for (number, home) in homes.into_iter().enumerate().rev() {
        assert_eq!(client::stream(stack.proxy.listen, client::CHAT, &conversation(number, 4)).await.pod(), home);
        stack.picker.settled().await;
    }
}

#[tokio::test]
async fn each_next_turn_returns_to_its_pod_and_the_log_is_quiet() {
    for setup in Setup::ALL {
        let stack = setup.start(3).await;
        conversations_return_to_their_pods(&stack).await;
        assert_eq!(complaints(&stack.picker.process.log()), [""; 0]);
    }
}

#[tokio::test]
async fn a_gateway_that_hides_replies_keeps_its_affinity_and_is_told_once() {
    for headers in ["SEND", "SKIP"] {
        let mut host = Host::modes("BUFFERED", "NONE");
        host.mode["response_header_mode"] = headers.into();
        let stack = Stack::start(3, &[], |_| host).await;
        conversations_return_to_their_pods(&stack).await;
        let log = stack.picker.process.log();
        assert!(matches!(complaints(&log)[..], [line] if line.contains("FULL_DUPLEX_STREAMED")), "{log}");
    }
}

#[tokio::test]
async fn every_other_body_mode_reaches_a_pod_untouched() {
    for (request, reply) in [("NONE", "NONE"), ("STREAMED", "STREAMED"), ("BUFFERED_PARTIAL", "BUFFERED")] {
        let stack = Stack::start(2, &[], |_| Host::modes(request, reply)).await;
        for body in [conversation(0, 2), conversation(1, 40)] {
            let reply = stack.proxy.post(&body).await;
            assert!(stack.received(&reply).body() == body.to_string().as_bytes(), "{request}");
        }
        stack.picker.settled().await;
    }
}

#[tokio::test]
async fn a_client_cannot_name_its_destination() {
    let decoy = MockPod::start();
    let address = decoy.address.to_string();
    let claims = [(DESTINATION_HEADER, address.as_str()), ("X-Gateway-Destination-Endpoint", &address)];
    for setup in Setup::ALL {
        let stack = setup.start(1).await;
        for request in [post(&chat(["Hi"]), &claims), client::request(Method::GET, "/health", &claims, full(""))] {
            let received = stack.received(&stack.proxy.send(request).await);
            let named = Vec::from_iter(received.headers().get_all(DESTINATION_HEADER));
            assert_eq!(named, [&stack.pods[0].address.to_string()]);
        }
    }
    assert_eq!(decoy.connections(), 0);
}

#[tokio::test]
async fn a_subset_hint_binds_the_pick() {
    for setup in Setup::ALL {
        let stack = Stack::start(3, &[], |pods| Host { subsets: true, ..setup.host(pods) }).await;
        let within = async |subset: Value| {
            stack.proxy.send(post(&conversation(0, 2), &[(SUBSET_HEADER, &subset.to_string())])).await
        };
        for pod in &stack.pods {
            assert_eq!(within(json!(["junk", pod.address])).await.pod(), pod.address);
        }
        assert_eq!(within(json!([stack.pods[0].address.ip()])).await.status, 200);
        for subset in [json!([]), json!([usher_harness::free_address()])] {
            assert_eq!(within(subset).await.header("x-usher-reason"), "no_endpoints");
        }
        stack.picker.settled().await;
    }
    let flags = ["--disable-endpoint-subset-filter"];
    let stack = Stack::start(1, &flags, |_| Host { subsets: true, ..Host::default() }).await;
    assert_eq!(stack.proxy.send(post(&chat(["Hi"]), &[(SUBSET_HEADER, "[]")])).await.status, 200);
}

#[tokio::test]
async fn an_empty_pool_is_a_503_in_json() {
    let list = tempfile::NamedTempFile::new().unwrap();
    let picker = Picker::start(["--secure-serving=false", "--endpoints-file", list.path().to_str().unwrap()]).await;
    for setup in Setup::ALL {
        let proxy = setup.host(&MockPod::pool(1)).start(picker.grpc).await;
        for reply in [proxy.post(&chat(["Hi"])).await, get(proxy.listen, "/v1/models").await] {
            assert_eq!((reply.status, reply.header("content-type")), (503, "application/json"));
            assert_eq!(reply.json()["error"]["code"], "no_endpoints");
            assert!(reply.header("retry-after").parse::<u32>().unwrap() > 0);
        }
    }
    picker.settled().await;
}

#[tokio::test]
async fn a_saturated_pool_queues_then_refuses_and_forgets_a_client_that_leaves() {
    for setup in [Setup::Standalone, Setup::BufferedOverrideHost] {
        let stack = Stack::start(1, &["--queue-max-requests=1", NEVER_STALE], |pods| setup.host(pods)).await;
        let held = saturate(&stack.pods[0], stack.proxy.listen, stack.picker.debug).await;
        let send = || tokio::spawn(client::send(stack.proxy.listen, post(&json!({"model": "old-name"}), &[])));

        let leaver = send();
        until("a request to wait", async || stack.picker.queued().await == 1).await;
        leaver.abort();
        until("it to leave the queue", async || stack.picker.queued().await == 0).await;

        let waiter = send();
        until("a request to wait", async || stack.picker.queued().await == 1).await;
        let refused = stack.proxy.post(&chat(["One too many"])).await;
        assert_eq!((refused.status, &refused.json()["error"]["code"]), (429, &json!("queue_full")));

        stack.pods[0].state().metrics = Some(vllm_page(0, 0, 0.0));
        drop(held);
        assert_eq!(stack.received(&waiter.await.unwrap()).body(), r#"{"model":"the-new-name"}"#);
        stack.picker.settled().await;
    }
}

/// Makes the only pod look full, with one request open on it.
pub async fn saturate(pod: &MockPod, listen: SocketAddr, debug: SocketAddr) -> client::Stream {
    let held = client::open(listen, post(&chat(["Hold"]), &[(SCRIPT_HEADER, "stream")])).await.unwrap();
    pod.state().metrics = Some(vllm_page(500, 256, 1.0));
    until("the scrape", async || get(debug, "/debug/endpoints").await.json()["endpoints"][0]["waiting"] == 500).await;
    held
}

#[tokio::test]
async fn a_list_is_walked_and_the_request_is_booked_where_it_was_served() {
    let pods = MockPod::pool(2);
    let picker = Picker::over(&pods, &["--grpc-destinations=2"]).await;
    // Envoy knows only one of the two, so whenever the other is named first the second serves.
    let proxy = Host { reports_served: true, ..Host::default() }.overriding(&pods[..1]).start(picker.grpc).await;
    let mut streams = Vec::new();
    for number in 0..4 {
        let request = post(&conversation(number, 2), &[(SCRIPT_HEADER, "stream")]);
        streams.push(client::open(proxy.listen, request).await.unwrap());
    }
    assert_eq!(picker.bookings().await, [(pods[0].address, 4)]);
    let fallback = format!("{},{}", pods[1].address, pods[0].address);
    assert!(pods[0].state().requests.iter().any(|request| request.headers()[DESTINATION_HEADER] == fallback));
    drop(streams);
    picker.settled().await;
}
