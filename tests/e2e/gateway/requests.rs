//! Whatever a client sends, and however it sends it, reaches a pod unchanged.

use std::convert::Infallible;

use bytes::Bytes;
use futures::{future::join_all, stream};
use http::{HeaderMap, HeaderValue, Method, Version};
use http_body_util::{BodyExt as _, StreamBody};
use hyper::body::Frame;
use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _},
    net::TcpStream,
};
use usher_harness::{
    Gateway, MockPod, chat,
    client::{self, CHAT, full, request},
    free_address,
    mock::{FIRST_CHUNK, LAST_CHUNK, SCRIPT_HEADER},
    process::Signal,
    until,
};

use crate::{in_flight_becomes, received, release, was_picked};

#[tokio::test]
async fn the_picker_is_no_validator_and_rebuilds_nothing() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::builder().pods(&pods).init(["--path=*"]).start().await;
    let odd = "{ \"z_vendor\":[1.0e0,-0,1E+2,12345678901234567890123],\r\n\"model\":\"\\u006d\",\"messages\":[],\"model\":\"m\" }";
    let cases: [(Method, &str, &str, &[u8]); 8] = [
        (Method::POST, CHAT, "application/json", odd.as_bytes()),
        (Method::POST, "/v1/embeddings", "application/json", br#"{"model":"m","input":[[1,2],[3]]}"#),
        (Method::POST, "/v1/audio/transcriptions", "multipart/form-data; boundary=b", b"--b\r\n\r\n\xff\x00\r\n--b--"),
        (Method::GET, "/version?a=%20b", "text/plain", b""),
        (Method::POST, "/no/such/path", "application/json", b"{}"),
        (Method::POST, CHAT, "application/json", br#"{"messages": [{"#),
        (Method::POST, CHAT, "application/json", br#"{"messages":7,"model":null,"stream":"perhaps"}"#),
        (Method::PUT, "/v1/files/a", "text/plain", b"some text"),
    ];
    let send = |(method, path, kind, body): &(Method, &str, &str, &[u8])| {
        let headers = [("content-type", *kind), (SCRIPT_HEADER, "headers")];
        gateway.send(request(method.clone(), path, &headers, full(body.to_vec())))
    };
    let (replies, ()) = tokio::join!(join_all(cases.iter().map(send)), async {
        until("all to arrive", async || received(&pods) == cases.len()).await;
        assert_eq!(gateway.in_flight().await, cases.len() as u64, "each is counted as load");
        release(&pods);
    });

    assert!(replies.iter().all(|reply| reply.status == 200));
    for (method, path, _, body) in &cases {
        let same = |got: &http::Request<Bytes>| got.method() == method && got.uri() == path && got.body() == body;
        assert!(pods[0].state().requests.iter().any(|got| same(got) && was_picked(got)), "{method} {path}");
    }
    gateway.settled().await;
}

#[tokio::test]
async fn the_first_chunk_reaches_the_client_before_the_server_sends_its_second() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::over(&pods).await;
    let mut body = chat(["Be brief.", "Hello"]);
    (body["stream"], body["stream_options"]["include_usage"]) = (true.into(), true.into());
    let mut stream = client::open(gateway.listen, client::post(&body, &[(SCRIPT_HEADER, "stream")])).await.unwrap();
    assert_eq!(stream.chunk().await.unwrap().unwrap(), FIRST_CHUNK);
    release(&pods);
    assert_eq!(stream.finish().await.unwrap().text(), [FIRST_CHUNK, LAST_CHUNK].concat());
}

#[tokio::test]
async fn every_way_to_end_a_request_gets_exactly_one_pick() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::builder().pods(&pods).serve(["--log-level=trace"]).start().await;
    let body = chat(["a", "b"]).to_string();
    let data = |text: &str| Frame::data(Bytes::from(text.to_owned()));
    let trailers = || Frame::trailers(HeaderMap::from_iter([("x-sum".parse().unwrap(), HeaderValue::from(1))]));
    let endings = || {
        [
            ("nothing", "", vec![]),
            ("bytes", &*body, body.split("").map(data).collect()),
            ("empty-last", &*body, vec![data(&body), data("")]),
            ("trailers", &*body, vec![data(&body), trailers()]),
            ("only-trailers", "", vec![trailers()]),
        ]
    };
    let mut names = Vec::new();
    for version in [Version::HTTP_11, Version::HTTP_2] {
        for (name, expected, frames) in endings() {
            let name = format!("{name}-{version:?}");
            let frames = StreamBody::new(stream::iter(frames.into_iter().map(Ok::<_, Infallible>))).boxed_unsync();
            let mut request = request(Method::POST, CHAT, &[("x-request-id", &name), ("trailer", "x-sum")], frames);
            *request.version_mut() = version;
            assert_eq!(gateway.send(request).await.status, 200, "{name}");
            assert_eq!(pods[0].state().requests.last().unwrap().body(), expected, "{name}");
            names.push(name);
        }
    }

    // This client waits for leave to send, and then pauses for as long as a whole other request takes.
    let mut socket = TcpStream::connect(gateway.listen).await.unwrap();
    let head = format!(
        "POST {CHAT} HTTP/1.1\r\nhost: a\r\nx-request-id: pause\r\nexpect: 100-continue\r\nconnection: close\r\n\
         content-length: {}\r\n\r\n",
        body.len()
    );
    socket.write_all(head.as_bytes()).await.unwrap();
    assert!(socket.read_u8().await.is_ok());
    socket.write_all(&body.as_bytes()[..9]).await.unwrap();
    gateway.post(&chat(["meanwhile"])).await.pod();
    socket.write_all(&body.as_bytes()[9..]).await.unwrap();
    let mut reply = String::new();
    socket.read_to_string(&mut reply).await.unwrap();
    assert!(reply.contains("200 OK"), "{reply}");
    names.push("pause".into());

    gateway.settled().await;
    let log = gateway.sidecar.log();
    for name in names {
        let picks = log.lines().filter(|line| line.contains("\"picked\"") && line.contains(&format!("\"{name}\"")));
        assert_eq!(picks.count(), 1, "{name}");
    }
}

#[tokio::test]
async fn headers_that_are_not_utf8_cause_no_trap() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::builder().pods(&pods).serve(["--trust-headers=priority,tenant"]).start().await;
    let value = HeaderValue::from_bytes(&[b"\xff\xc3".as_slice(), "é".repeat(300).as_bytes()].concat()).unwrap();
    for _ in 0..2 {
        let mut request = client::post(&chat(["a"]), &[]);
        for name in ["x-request-id", "x-usher-tenant", "x-usher-priority", "content-type", "x-other"] {
            request.headers_mut().insert(name, value.clone());
        }
        assert_eq!(gateway.send(request).await.status, 200);
    }
    assert!(pods[0].state().requests.iter().all(was_picked));
}

#[tokio::test]
async fn a_server_that_closes_idle_connections_causes_no_503() {
    let pod = MockPod::start();
    let gateway = Gateway::builder().endpoints([pod.address]).start().await;
    gateway.post(&chat(["a"])).await.pod();
    let dump = usher_harness::get(gateway.admin, "/config_dump").await.text();
    assert!(dump.contains(r#""idle_timeout": "4s""#) && dump.contains("reset-before-request"));
    let closed = async || gateway.envoy_stat("cluster.usher_pool.upstream_cx_idle_timeout").await == 1;
    until("Envoy to close the idle connection itself", closed).await;

    // A frozen Envoy finds the server's close and the next request at the same moment.
    gateway.post(&chat(["b"])).await.pod();
    gateway.envoy.signal(Signal::STOP);
    let address = pod.address;
    drop(pod);
    until("the pod to be gone", async || TcpStream::connect(address).await.is_err()).await;
    let _pod = MockPod::at(address);
    let (reply, ()) = tokio::join!(client::send(gateway.listen, client::post(&chat(["c"]), &[])), async {
        tokio::task::yield_now().await;
        gateway.envoy.signal(Signal::CONT);
    });
    assert_eq!(reply.pod(), address);
}

#[tokio::test]
async fn a_request_that_reached_a_server_is_never_sent_again() {
    let pods = MockPod::pool(2);
    let gateway = Gateway::over(&pods).await;
    let headers = [(SCRIPT_HEADER, "503"), ("x-envoy-retry-on", "5xx"), ("x-envoy-max-retries", "5")];
    assert_eq!(gateway.send(client::post(&chat(["a"]), &headers)).await.status, 503);
    assert_eq!(received(&pods), 1);
}

#[tokio::test]
async fn in_headers_only_mode_requests_are_picked_on_load() {
    let pods = MockPod::pool(2);
    let gateway = Gateway::builder().pods(&pods).init(["--headers-only"]).start().await;
    let body = chat([crate::prose(1, 2_000_000)]);
    let streams = [gateway.stream(&body).await, gateway.stream(&body).await];
    in_flight_becomes(&gateway, 2).await;
    for pod in &pods {
        let requests = &pod.state().requests;
        assert!(requests.len() == 1 && was_picked(&requests[0]) && requests[0].body().len() > 2_000_000);
    }
    drop(streams);
    gateway.settled().await;
}

#[tokio::test]
async fn errors_of_the_gateway_itself_are_json_in_openais_shape() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "# nobody yet\n").unwrap();
    let empty = Gateway::builder().serve(["--endpoints-file".as_ref(), file.path().as_os_str()]).start().await;
    let dead = Gateway::builder().endpoints([free_address()]).start().await;
    for (gateway, says) in [(empty, "No model server is ready"), (dead, "connect")] {
        let reply = gateway.post(&chat(["a"])).await;
        assert_eq!((reply.status, reply.header("content-type")), (503, "application/json"));
        assert!(reply.json()["error"]["message"].as_str().unwrap().contains(says), "{reply:?}");
        gateway.settled().await;
    }
}
