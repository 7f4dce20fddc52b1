//! Calls the sidecar as the filter does, for tests and benchmarks that must leave Envoy out.

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt as _, Full};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use usher_api::{Head, response::End};
use usher_wire::{Answer, Ask, Call, CallKind, HEARTBEAT_PERIOD, Heartbeat, Phase, Report, Settings, Verdict};

use crate::{client::CHAT, root, usher_path};

pub struct Filter {
    sender: http1::SendRequest<Full<Bytes>>,
    seq: u64,
    last_id: u64,
    last_heartbeat: Instant,
    settings_version: u64,
}

impl Filter {
    pub async fn connect(socket: &Path) -> Self {
        let (sender, connection) =
            http1::handshake(TokioIo::new(UnixStream::connect(socket).await.unwrap())).await.unwrap();
        tokio::spawn(connection);
        Self { sender, seq: 0, last_id: 0, last_heartbeat: Instant::now(), settings_version: 0 }
    }

    /// Asks for a new, short prompt, and reports that the last was served. Returns how long the pick took.
    pub async fn request(&mut self, model: &str) -> Duration {
        let end = End { status: 200, complete: true, duration: Duration::from_millis(20), ..End::default() };
        let mut reports = vec![Report { id: self.last_id, phase: Phase::Routed, end: Some(end), ..Report::default() }];
        if self.last_heartbeat.elapsed() >= HEARTBEAT_PERIOD {
            self.last_heartbeat = Instant::now();
            self.call(CallKind::Heartbeat(Heartbeat::default()), std::mem::take(&mut reports), String::new()).await;
        }
        self.last_id += 1;
        let (id, words) = (self.last_id, "word ".repeat(110));
        let body = format!(r#"{{"model":"{model}","messages":[{{"role":"user","content":"{id} {words}"}}]}}"#);
        let head = Head { method: "POST".into(), path: CHAT.into(), request_id: id.to_string(), ..Head::default() };
        let (ask, asked) = (Ask { id, head, body_bytes: body.len() as u64, ..Ask::default() }, Instant::now());
        let answer = self.call(CallKind::Ask(ask), reports, body).await;
        assert!(matches!(answer.verdicts[..], [(_, Verdict::Route(_))]), "{:?}", answer.verdicts);
        asked.elapsed()
    }

    async fn call(&mut self, kind: CallKind, reports: Vec<Report>, body: String) -> Answer {
        self.seq += 1;
        let frame =
            Call { vm: 1, seq: self.seq, settings_version: self.settings_version, reports, kind }.encode(body.into());
        let frame = self.send(frame).await;
        let (answer, settings) = Answer::decode(&frame).unwrap();
        self.settings_version = Settings::decode(settings).map_or(self.settings_version, |(version, _)| version);
        answer
    }

    /// Sends any bytes as a call, and gives those of the answer.
    pub async fn send(&mut self, frame: Vec<u8>) -> Bytes {
        self.sender.ready().await.unwrap();
        let response = self.sender.send_request(Request::post("/").body(Full::from(frame)).unwrap()).await.unwrap();
        response.into_body().collect().await.unwrap().to_bytes()
    }
}

/// The filter, built to trap on a header.
pub fn module_that_traps() -> PathBuf {
    let mut build = Command::new(root().join("wasm-build.sh"));
    build.args(["--features", "trap"]).env("USHER_WASM_TARGET_DIR", usher_path().with_file_name("trap"));
    let output = build.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}
