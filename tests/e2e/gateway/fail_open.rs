//! Without its sidecar, or its own VM, the gateway goes on serving, and obeys no client.

use std::cell::Cell;

use futures::future::join_all;
use http::HeaderValue;
use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _},
    net::{TcpStream, UnixListener},
};
use usher_harness::{
    Gateway, MockPod, chat, client,
    filter::module_that_traps,
    mock::{FIRST_CHUNK, LAST_CHUNK, REPLY},
    process::Signal,
    until,
};
use usher_wire::{Answer, DESTINATION_HEADER};

use crate::{prose, release, was_picked};

/// Runs `trouble` while eight clients send requests, every one of which must be served whole.
async fn under_load(listen: std::net::SocketAddr, trouble: impl AsyncFnOnce(&Cell<usize>)) {
    let (served, over) = (Cell::new(0), Cell::new(false));
    let client = async |n| {
        while !over.get() {
            let reply = client::send(listen, client::post(&chat([prose(n, 300)]), &[])).await;
            assert_eq!((reply.status, reply.text().as_str()), (200, REPLY));
            served.set(served.get() + 1);
        }
    };
    tokio::join!(join_all((0..8).map(client)), async {
        more_are_served(&served).await;
        trouble(&served).await;
        over.set(true);
    });
}

async fn more_are_served(served: &Cell<usize>) {
    let goal = served.get() + 200;
    until("more requests to be served", async || served.get() >= goal).await;
}

async fn picking_resumes(gateway: &Gateway, pods: &[MockPod]) {
    until("picking to resume", async || {
        let reply = gateway.send(client::post(&chat(["again"]), &[("x-probe", "1")])).await;
        let probe = |pod: &MockPod| {
            pod.state().requests.iter().any(|got| got.headers().contains_key("x-probe") && was_picked(got))
        };
        reply.status == 200 && pods.iter().any(probe)
    })
    .await;
    pods.iter().for_each(|pod| pod.state().requests.clear());
}

#[tokio::test]
async fn every_reply_is_whole_while_the_sidecar_is_killed_and_each_worker_says_so_once() {
    let pods = MockPod::pool(2);
    let mut gateway = Gateway::builder().pods(&pods).workers(2).start().await;
    let stream = gateway.stream(&chat(["open all along"])).await;
    under_load(gateway.listen, async |served| {
        gateway.sidecar.kill();
        more_are_served(served).await;
        assert!(gateway.failed_open().await >= 100);
        let lines = gateway.envoy.log().matches("wasm log").count();
        assert!((1..=2).contains(&lines), "{lines} lines from 2 workers");

        gateway.restart_sidecar().await;
        picking_resumes(&gateway, &pods).await;
    })
    .await;
    gateway.envoy.logs("the sidecar is back").await;
    release(&pods);
    assert_eq!(stream.finish().await.unwrap().text(), [FIRST_CHUNK, LAST_CHUNK].concat());
    gateway.settled().await;
}

#[tokio::test]
async fn every_reply_is_whole_while_the_sidecar_is_frozen() {
    let pods = MockPod::pool(2);
    let gateway = Gateway::builder().pods(&pods).real_timeout().start().await;
    under_load(gateway.listen, async |served| {
        gateway.sidecar.signal(Signal::STOP);
        more_are_served(served).await;
        let timeouts = gateway.envoy_stat("cluster.usher_sidecar.upstream_rq_timeout").await;
        assert!(timeouts < 100, "after a few timeouts requests no longer wait for one, but {timeouts} did");
        gateway.sidecar.signal(Signal::CONT);
        picking_resumes(&gateway, &pods).await;
    })
    .await;
    gateway.settled().await;
}

#[tokio::test]
async fn failing_closed_answers_503_until_the_sidecar_is_back() {
    let pods = MockPod::pool(1);
    let mut gateway = Gateway::builder().pods(&pods).init(["--fail-closed"]).real_timeout().start().await;
    for signal in [Signal::STOP, Signal::KILL] {
        gateway.sidecar.signal(signal);
        for _ in 0..5 {
            let reply = gateway.post(&chat(["a"])).await;
            assert_eq!((reply.status, &reply.json()["error"]["code"]), (503, &"picker_unavailable".into()));
        }
        assert_eq!(pods[0].received(), 0);
        gateway.restart_sidecar().await;
        picking_resumes(&gateway, &pods).await;
    }
}

#[tokio::test]
async fn a_sidecar_that_resets_or_talks_nonsense_causes_no_trap() {
    let pods = MockPod::pool(1);
    let mut other_version = Answer::default().encode(None);
    *other_version.last_mut().unwrap() += 1;
    let http =
        |body: &[u8]| [format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len()).as_bytes(), body].concat();
    let cut = b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\nshort".to_vec();
    let silent = "does not answer";
    for (answer, line) in [
        (vec![], silent),
        (cut, silent),
        (http(&[0xf5, usher_wire::VERSION]), silent),
        (http(&other_version), "another version"),
    ] {
        let mut gateway = Gateway::over(&pods).await;
        gateway.sidecar.kill();
        let path = gateway.dir.path().join("usher.sock");
        std::fs::remove_file(&path).unwrap();
        let socket = UnixListener::bind(path).unwrap();
        let impostor = tokio::spawn(async move {
            while let Ok((mut call, _)) = socket.accept().await {
                let answer = answer.clone();
                tokio::spawn(async move {
                    while call.read(&mut [0; 4096]).await.is_ok_and(|size| size > 0) {
                        if call.write_all(&answer).await.is_err() || line == silent {
                            break;
                        }
                    }
                });
            }
        });
        let calls = async || gateway.envoy_stat("cluster.usher_sidecar.upstream_cx_destroy_remote").await;
        until("Envoy to see the old connections close", async || calls().await > 0).await;
        for _ in 0..5 {
            gateway.post(&chat(["a"])).await.pod();
        }
        assert_eq!(gateway.failed_open().await, 5, "the VM is alive and counting");
        assert_eq!(gateway.envoy.log().matches(line).count(), 1);
        impostor.abort();
    }
}

async fn trap(gateway: &Gateway) {
    let _ = client::try_send(gateway.listen, client::post(&chat(["a"]), &[("x-usher-trap", "1")])).await;
    gateway.envoy.logs("unreachable").await;
}

#[tokio::test]
async fn after_a_trap_streams_complete_and_picking_resumes_by_itself() {
    let pods = MockPod::pool(2);
    let mut gateway = Gateway::builder().pods(&pods).module(module_that_traps()).start().await;
    let stream = gateway.stream(&chat(["open all along"])).await;
    trap(&gateway).await;
    gateway.post(&chat(["unfiltered"])).await.pod();

    picking_resumes(&gateway, &pods).await;
    release(&pods);
    assert_eq!(stream.finish().await.unwrap().text(), [FIRST_CHUNK, LAST_CHUNK].concat());
    gateway.settled().await;
    gateway.sidecar.logs("filter VM recovered").await;

    // A VM that dies just before its sidecar does is found by the next.
    let _ = client::try_send(gateway.listen, client::post(&chat(["a"]), &[("x-usher-trap", "1")])).await;
    gateway.restart_sidecar().await;
    picking_resumes(&gateway, &pods).await;
}

#[tokio::test]
async fn a_client_cannot_name_its_destination() {
    let (pods, decoy) = (MockPod::pool(2), MockPod::start());
    let mut gateway = Gateway::builder().pods(&pods).module(module_that_traps()).start().await;
    let spoof = async |gateway: &Gateway| {
        // hyper would send the names in lower case.
        let mut socket = TcpStream::connect(gateway.listen).await.unwrap();
        let (decoy, member) = (decoy.address, pods[0].address);
        let request = format!(
            "GET /health HTTP/1.1\r\nhost: a\r\nconnection: close\r\nX-Gateway-Destination-Endpoint: {decoy}\r\n\
             {DESTINATION_HEADER}: {decoy},{member}\r\nx-envoy-original-dst-host: {decoy}\r\n\r\n"
        );
        socket.write_all(request.as_bytes()).await.unwrap();
        let mut reply = String::new();
        socket.read_to_string(&mut reply).await.unwrap();
        assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
    };
    spoof(&gateway).await;
    gateway.sidecar.kill();
    spoof(&gateway).await;
    trap(&gateway).await;
    spoof(&gateway).await;

    assert_eq!(decoy.connections(), 0);
    let names_decoy = |value: &HeaderValue| value.to_str().unwrap().contains(&decoy.address.to_string());
    for pod in &pods {
        assert!(
            !pod.state().requests.iter().any(|got| got.headers().get_all(DESTINATION_HEADER).iter().any(names_decoy))
        );
    }
}

#[tokio::test]
async fn without_a_list_a_retry_avoids_the_dead_pod() {
    let pod = MockPod::start();
    let mut gateway = Gateway::builder().endpoints([pod.address, usher_harness::free_address()]).start().await;
    gateway.sidecar.kill();
    for _ in 0..300 {
        assert_eq!(gateway.post(&chat(["a"])).await.pod(), pod.address);
    }
}
