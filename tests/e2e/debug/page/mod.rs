//! The live page, in a real browser, with pods from a real API server.

mod incidents;
mod liveness;
mod navigation;
mod picks;
mod pods;

use usher_harness::{
    browser::Browser,
    control_plane::{ControlPlane, pod_addresses},
};

use crate::*;

struct Scene {
    browser: Browser,
    gateway: Gateway,
    /// The pod `llm/pN` is at position N.
    pods: Vec<MockPod>,
    _plane: ControlPlane,
}

impl Scene {
    async fn open(pods: usize) -> Self {
        Self::with(prompt_gateway(), pods).await
    }

    async fn with(builder: Builder, pods: usize) -> Self {
        let (plane, addresses) = (ControlPlane::start().await, pod_addresses(pods));
        let namespace = plane.namespace("llm").await;
        for (index, address) in addresses.iter().enumerate() {
            namespace.ready_pod(&format!("p{index}"), "model", address.ip()).await;
        }
        let source =
            ["--endpoint-selector=app=model".into(), format!("--endpoint-target-ports={}", addresses[0].port())];
        let pods: Vec<_> = addresses.into_iter().map(MockPod::at).collect();
        let gateway = builder.env("KUBECONFIG", plane.kubeconfig()).env("NAMESPACE", "llm").serve(source).start().await;
        let mut browser = Browser::open(&format!("http://{}/", gateway.debug)).await;
        browser.shows(".pod .state.good", pods.len()).await;
        Self { browser, gateway, pods, _plane: plane }
    }
}
