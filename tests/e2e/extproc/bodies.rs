//! However a body is cut or ended, the pod gets the same bytes.

use std::convert::Infallible;

use bytes::Bytes;
use futures::{StreamExt as _, future};
use http::{HeaderMap, Method, Version};
use http_body_util::{BodyExt as _, StreamBody};
use hyper::body::Frame;
use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _},
    net::TcpStream,
    sync::mpsc,
    task::JoinHandle,
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use usher_harness::{
    Reply,
    client::{self, CHAT, full},
    eventually,
    extproc::Host,
    get, until,
};

use crate::{Setup, Stack};

type Frames = mpsc::UnboundedSender<Frame<Bytes>>;

/// Starts a request whose body ends when the sender is dropped.
fn upload(stack: &Stack, version: Version) -> (Frames, JoinHandle<Reply>) {
    let (frames, receiver) = mpsc::unbounded_channel();
    let body = StreamBody::new(UnboundedReceiverStream::new(receiver).map(Ok::<_, Infallible>));
    let mut request = client::request(Method::POST, CHAT, &[("trailer", "x-sum")], body.boxed_unsync());
    *request.version_mut() = version;
    (frames, tokio::spawn(client::send(stack.proxy.listen, request)))
}

fn body(model: &str, filler: usize) -> String {
    format!(
        r#"{{ "z": 1.50e0, "model": "{model}", "messages": [{{"role": "user", "content": "{}"}}] }}"#,
        "a".repeat(filler)
    )
}

#[tokio::test]
async fn a_body_that_is_split_inside_the_model_name_is_rewritten_with_or_without_trailers() {
    for setup in Setup::ALL {
        // In full duplex with a retry policy, Envoy sends the pod the body of a request with trailers twice.
        let stack = Stack::start(2, &[], |pods| Host { retries: false, ..setup.host(pods) }).await;
        for (version, trailers) in [Version::HTTP_11, Version::HTTP_2].into_iter().flat_map(|v| [(v, false), (v, true)])
        {
            let (frames, reply) = upload(&stack, version);
            let (start, rest) =
                body("old-name", 9).split_once("d-n").map(|(a, b)| (format!("{a}d"), format!("-n{b}"))).unwrap();
            frames.send(Frame::data(start.into())).unwrap();
            // A whole other request goes through meanwhile, so that Envoy has passed on the first part alone.
            assert_eq!(get(stack.proxy.listen, "/health").await.status, 200);
            rest.bytes().for_each(|byte| frames.send(Frame::data(vec![byte].into())).unwrap());
            if trailers {
                frames.send(Frame::trailers(HeaderMap::from_iter([("x-sum".parse().unwrap(), 7.into())]))).unwrap();
            }
            drop(frames);
            assert_eq!(stack.received(&reply.await.unwrap()).body(), &body("the-new-name", 9), "{version:?}");
        }
        stack.picker.settled().await;
    }
}

#[tokio::test]
async fn a_body_on_either_side_of_the_limit_is_renamed_and_delivered_whole() {
    for setup in Setup::ALL {
        let stack = setup.start(2).await;
        for size in [10_000_000, 17 << 20] {
            let (frames, chunked) = upload(&stack, Version::HTTP_11);
            frames.send(Frame::data(body("old-name", size).into())).unwrap();
            drop(frames);
            let is_renamed = |reply| {
                let parse = |bytes: &[u8]| serde_json::from_slice::<serde_json::Value>(bytes).unwrap();
                parse(stack.received(&reply).body()) == parse(body("the-new-name", size).as_ref())
            };
            assert!(is_renamed(chunked.await.unwrap()), "{size}, chunked");
            let declared =
                stack.proxy.send(client::request(Method::POST, CHAT, &[], full(body("old-name", size)))).await;
            assert!(is_renamed(declared), "{size}");
        }
        stack.picker.settled().await;
    }
}

#[tokio::test]
async fn what_is_not_a_prompt_reaches_a_pod() {
    for setup in Setup::ALL {
        let stack = setup.start(2).await;
        for bytes in [&b""[..], b"{\"model\": \"old-", b"\xff\xfe--boundary"] {
            let reply = stack.proxy.send(client::request(Method::POST, "/v1/audio?key=1", &[], full(bytes))).await;
            assert_eq!(stack.received(&reply).body(), bytes);
        }
        let (frames, empty) = upload(&stack, Version::HTTP_2);
        drop(frames);
        assert_eq!(stack.received(&empty.await.unwrap()).body(), "");
        stack.picker.settled().await;
    }
}

#[tokio::test]
async fn an_upgrade_is_routed_without_waiting_for_a_body() {
    let stack = Setup::Standalone.start(1).await;
    let mut socket = TcpStream::connect(stack.proxy.listen).await.unwrap();
    let request = "GET /v1/realtime HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";
    socket.write_all(request.as_bytes()).await.unwrap();
    until("the pod to get it", async || stack.pods[0].received() == 1).await;
    assert!(socket.read(&mut [0; 64]).await.unwrap() > 0);
}

#[tokio::test]
async fn uploads_beyond_the_budget_go_on_at_once_and_small_requests_are_still_read() {
    const SIZE: usize = 15 << 20;
    let stack = Setup::Standalone.start(1).await;
    let whole = Bytes::from(body("mock", SIZE));
    let uploads = [(); 20].map(|()| upload(&stack, Version::HTTP_11));
    uploads.iter().for_each(|(frames, _)| frames.send(Frame::data(whole.slice(..SIZE))).unwrap());
    // None has ended, and 128 MiB holds eight.
    eventually("the rest to be picked", async || stack.picker.bookings().await.pop().filter(|(_, n)| *n >= 12)).await;

    let small = stack.proxy.send(client::request(Method::POST, CHAT, &[], full(body("old-name", 9)))).await;
    assert_eq!(stack.received(&small).body(), &body("the-new-name", 9));
    let replies = uploads.map(|(frames, reply)| frames.send(Frame::data(whole.slice(SIZE..))).map(|()| reply).unwrap());
    for reply in future::join_all(replies).await {
        assert!(stack.received(&reply.unwrap()).body() == &whole);
    }
    stack.picker.settled().await;
}
