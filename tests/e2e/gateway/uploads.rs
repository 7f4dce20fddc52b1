//! Large bodies, and many of them.

use std::convert::Infallible;

use bytes::Bytes;
use futures::{future::join_all, stream};
use http::{Method, Version};
use http_body_util::{BodyExt as _, StreamBody};
use hyper::body::Frame;
use tokio::{io::AsyncWriteExt as _, net::TcpStream};
use usher_harness::{
    Gateway, MockPod, chat,
    client::{CHAT, full, request},
    get, until,
};

use crate::{prose, was_picked};

const MIB: usize = 1 << 20;
const INSPECTION_LIMIT: usize = 16 * MIB;
const BUFFER_LIMIT: usize = 32 * MIB;

fn body_of(size: usize) -> Bytes {
    let mut body = br#"{"model":"mock","prompt":""#.to_vec();
    body.extend(b"Some words. ".repeat(size / 12));
    body.truncate(size - 2);
    [&body, &b"\"}"[..]].concat().into()
}

#[tokio::test]
async fn bodies_on_either_side_of_each_limit_are_delivered_whole() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::over(&pods).await;
    let sizes =
        [256 << 10, (256 << 10) + 1, MIB + 1, INSPECTION_LIMIT, INSPECTION_LIMIT + 1, BUFFER_LIMIT, BUFFER_LIMIT + 1];
    for size in sizes {
        let body = body_of(size);
        for (version, chunked) in [(Version::HTTP_11, false), (Version::HTTP_11, true), (Version::HTTP_2, true)] {
            let pieces: Vec<_> =
                body.chunks(100_000).map(|piece| Ok::<_, Infallible>(Frame::data(body.slice_ref(piece)))).collect();
            let sent = if chunked { StreamBody::new(stream::iter(pieces)).boxed_unsync() } else { full(body.clone()) };
            let mut request = request(Method::POST, CHAT, &[], sent);
            *request.version_mut() = version;
            let case = format!("{size} bytes over {version:?}, chunked: {chunked}");
            assert_eq!(gateway.send(request).await.status, 200, "{case}");
            let got = pods[0].state().requests.pop().unwrap();
            assert!(got.body() == &body, "{case}");
            assert_eq!(was_picked(&got), size <= INSPECTION_LIMIT, "{case}");
        }
    }
    until("all to be reported", async || gateway.metric("usher_requests_total").await == 21.0).await;
    gateway.settled().await;
}

#[tokio::test]
async fn stalled_uploads_neither_fill_envoy_nor_keep_others_from_a_pick() {
    // It reads and forgets, as the pod behind a plain Service would.
    let sink = tokio::net::TcpListener::bind(usher_harness::free_address()).await.unwrap();
    let gateway = Gateway::builder().endpoints([sink.local_addr().unwrap()]).start().await;
    let _sink = tokio::spawn(async move {
        while let Ok((mut socket, _)) = sink.accept().await {
            tokio::spawn(async move { tokio::io::copy(&mut socket, &mut tokio::io::sink()).await });
        }
    });

    let most = body_of(12 * MIB);
    let stall = async |_| {
        let mut socket = TcpStream::connect(gateway.listen).await.unwrap();
        let head = format!("POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n", most.len() + 1);
        socket.write_all(head.as_bytes()).await.unwrap();
        socket.write_all(&most).await.unwrap();
        socket
    };
    let stalled = join_all((0..60).map(stall)).await;
    let heap =
        async || get(gateway.admin, "/memory").await.json()["allocated"].as_str().unwrap().parse::<usize>().unwrap();
    assert!(heap().await < 300 * MIB, "720 MiB were sent");
    until("Envoy to pass on what it holds", async || heap().await < 100 * MIB).await;

    let large = chat([prose(1, MIB)]);
    tokio::select! {
        reply = gateway.post(&large) => panic!("the sink answered {reply:?}"),
        () = until("a large prompt to be read", async || gateway.endpoints().await[0]["indexed_tokens"].as_u64() > Some(0)) => {}
    }
    drop(stalled);
    gateway.settled().await;
}

#[tokio::test]
async fn many_large_bodies_at_once_are_all_delivered() {
    let pods = MockPod::pool(2);
    pods.iter().for_each(|pod| pod.state().metrics = None);
    let gateway = Gateway::builder().pods(&pods).serve(["--late-binding=0"]).start().await;
    let body = body_of(10 * MIB);
    let replies = join_all((0..30).map(|_| gateway.send(request(Method::POST, CHAT, &[], full(body.clone()))))).await;
    assert!(replies.iter().all(|reply| reply.status == 200));
    assert!(pods.iter().all(|pod| pod.state().requests.iter().all(|got| got.body() == &body)));
    gateway.settled().await;
}
