//! The sidecar's CPU and memory with 100 pods: idle, and with every prefix index full.
//!
//! Argument: a file with a real vLLM metrics page, as `curl http://POD:8000/metrics` saves it.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt as _, Full};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use usher_harness::{Gateway, MockPod, client::CHAT, mock::vllm_page, until};
use usher_wire::{Answer, Ask, Call, CallKind, End, Head, Heartbeat, Phase, Report, Verdict};

const PODS: usize = 100;
const IDLE: Duration = Duration::from_secs(20);
const PROMPTS: u64 = 1_000_000;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let page = std::env::args().skip(1).find(|argument| !argument.starts_with("--"));
    let page = std::fs::read_to_string(page.expect("give the absolute path of a vLLM metrics page")).unwrap();
    let pods = MockPod::pool(PODS);
    let serve = |page: &str| pods.iter().for_each(|pod| pod.state().metrics = Some(page.into()));
    serve(&page);
    let gateway = Gateway::over(&pods).await;
    let megabytes = || gateway.sidecar.resident_bytes() as f64 / 1e6;
    until("every page to be read", async || gateway.endpoints().await.iter().all(|row| row["waiting"].is_u64())).await;

    let scrapes = || pods.iter().map(|pod| pod.state().scrapes).sum::<usize>();
    let before = (gateway.sidecar.cpu_time(), scrapes(), Instant::now());
    tokio::time::sleep(IDLE).await;
    let seconds = before.2.elapsed().as_secs_f64();
    println!(
        "Idle, reading {:.0} pages of {} KB a second: {:.1}% of a core, {:.0} MB",
        (scrapes() - before.1) as f64 / seconds,
        page.len() / 1000,
        (gateway.sidecar.cpu_time() - before.0).as_secs_f64() / seconds * 100.0,
        megabytes(),
    );

    // Each pod now has the 467,280 tokens of cache of an 8B model on an H100.
    serve(&vllm_page(0, 0, 0.0));
    let mut filter = Filter::connect(&gateway.dir.path().join("usher.sock")).await;
    for id in 1..=PROMPTS {
        filter.request(id).await;
        if id % (PROMPTS / 5) == 0 {
            let tokens: u64 = gateway.endpoints().await.iter().filter_map(|row| row["indexed_tokens"].as_u64()).sum();
            println!(
                "After {id} distinct prompts: {:.0} MB, {} tokens indexed a pod",
                megabytes(),
                tokens / PODS as u64
            );
        }
    }
}

/// Calls the sidecar as the filter does, since a million requests through Envoy would only take longer.
struct Filter {
    sender: http1::SendRequest<Full<Bytes>>,
    seq: u64,
}

impl Filter {
    async fn connect(socket: &Path) -> Self {
        let (sender, connection) =
            http1::handshake(TokioIo::new(UnixStream::connect(socket).await.unwrap())).await.unwrap();
        tokio::spawn(connection);
        Self { sender, seq: 0 }
    }

    /// Asks for this request, and reports that the last was served. Short prompts make the largest index.
    async fn request(&mut self, id: u64) {
        let body =
            format!(r#"{{"model":"m","messages":[{{"role":"user","content":"{id} {}"}}]}}"#, "word ".repeat(110));
        let head = Head { method: "POST".into(), path: CHAT.into(), request_id: id.to_string(), headers: Vec::new() };
        let end = End { status: 200, complete: true, duration_us: 20_000, chunks: 1, ..End::default() };
        let mut reports = vec![Report { id: id - 1, phase: Phase::Routed, end: Some(end), ..Report::default() }];
        if id.is_multiple_of(10_000) {
            self.call(CallKind::Heartbeat(Heartbeat::default()), std::mem::take(&mut reports), String::new()).await;
        }
        let ask = Ask { id, head, body_bytes: body.len() as u64, annotate: false };
        let answer = self.call(CallKind::Ask(ask), reports, body).await;
        assert!(matches!(answer.verdicts[..], [(_, Verdict::Route(_))]), "{answer:?}");
    }

    async fn call(&mut self, errand: CallKind, reports: Vec<Report>, body: String) -> Answer {
        self.seq += 1;
        let frame = Call { vm: 1, seq: self.seq, directions: 0, reports, errand }.encode(body.into());
        self.sender.ready().await.unwrap();
        let reply = self.sender.send_request(Request::post("/").body(Full::from(frame)).unwrap()).await.unwrap();
        Answer::decode(&reply.into_body().collect().await.unwrap().to_bytes()).unwrap()
    }
}
