//! A namespace with model servers in it.

use std::{net::SocketAddr, path::PathBuf};

use usher_harness::{
    Gateway, MockPod,
    control_plane::{ControlPlane, Namespace, pod_addresses},
    gateway::Builder,
};

/// The label `app` of the model servers.
pub const APP: &str = "model";

pub struct Site {
    pub namespace: Namespace,
    /// They listen from the start, whether or not a pod has their address.
    pub servers: Vec<MockPod>,
    pub addresses: Vec<SocketAddr>,
    pub kubeconfig: PathBuf,
}

impl Site {
    pub async fn new(plane: &ControlPlane, name: &str, servers: usize) -> Self {
        let addresses = pod_addresses(servers);
        let servers = addresses.iter().copied().map(MockPod::at).collect();
        Self { namespace: plane.namespace(name).await, servers, addresses, kubeconfig: plane.kubeconfig() }
    }

    /// Creates the ready pod `p<index>` for a server.
    pub async fn add(&self, index: usize) {
        self.namespace.ready_pod(&format!("p{index}"), APP, self.addresses[index].ip()).await;
    }

    /// A gateway with credentials for this namespace, and no source yet.
    pub fn gateway(&self) -> Builder {
        Gateway::builder().env("KUBECONFIG", &self.kubeconfig).env("NAMESPACE", &self.namespace.name)
    }

    /// A gateway that selects the model servers by their label.
    pub fn selecting(&self) -> Builder {
        let port = self.addresses[0].port();
        self.gateway().serve([format!("--endpoint-selector=app={APP}"), format!("--endpoint-target-ports={port}")])
    }
}
