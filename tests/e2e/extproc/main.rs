//! usher in the place of the Go endpoint picker: behind a real Envoy's ext_proc filter, and against a real API server.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod bodies;
mod cluster;
mod parity;
mod protocol;
mod responses;
mod routing;
mod serving;

use usher_harness::{
    MockPod,
    extproc::{Host, Picker, Proxy},
};

struct Stack {
    pods: Vec<MockPod>,
    picker: Picker,
    proxy: Proxy,
}

/// Each way of finding the endpoint, with each way of sending a body that shows usher the prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Setup {
    Standalone,
    OverrideHost,
    Buffered,
    BufferedOverrideHost,
}

impl Setup {
    const ALL: [Self; 4] = [Self::Standalone, Self::OverrideHost, Self::Buffered, Self::BufferedOverrideHost];

    fn host(self, pods: &[MockPod]) -> Host {
        eprintln!("with {self:?}");
        match self {
            Self::Standalone => Host::default(),
            Self::OverrideHost => Host::default().overriding(pods),
            Self::Buffered => Host::modes("BUFFERED", "STREAMED"),
            Self::BufferedOverrideHost => Host::modes("BUFFERED", "STREAMED").overriding(pods),
        }
    }

    async fn start(self, pods: usize) -> Stack {
        Stack::start(pods, &[], |pods| self.host(pods)).await
    }
}

impl Stack {
    async fn start(pods: usize, flags: &[&str], host: impl FnOnce(&[MockPod]) -> Host) -> Self {
        let (pods, picker) = picker(pods, flags).await;
        let proxy = host(&pods).start(picker.grpc).await;
        Self { pods, picker, proxy }
    }

    /// The last request that the pod which gave this reply received.
    fn received(&self, reply: &usher_harness::Reply) -> http::Request<bytes::Bytes> {
        self.pods.iter().find(|pod| pod.address == reply.pod()).unwrap().state().requests.pop().unwrap()
    }
}

async fn picker(pods: usize, flags: &[&str]) -> (Vec<MockPod>, Picker) {
    let (pods, config) = (MockPod::pool(pods), usher_harness::root().join("tests/e2e/extproc/rewrite.yaml"));
    let picker = Picker::over(&pods, &[&["--config", config.to_str().unwrap()], flags].concat()).await;
    (pods, picker)
}

/// The warnings and errors in a log, but for the scrapes that a busy machine makes late.
fn complaints(log: &str) -> Vec<&str> {
    log.lines()
        .filter(|line| line.contains("\"WARN\"") || line.contains("\"ERROR\""))
        .filter(|line| !line.contains("scrape"))
        .collect()
}
