//! A real API server, and the kubelet's part in the three `kubectl` commands that need one.

use std::net::{IpAddr, SocketAddr};

use futures::future::join_all;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use usher_harness::control_plane::{Api, ControlPlane, Namespace};

use crate::kubelet::Pod;

/// What the guides take to be installed.
const CUSTOM_RESOURCES: [(&str, &str); 4] = [
    ("inference.networking.k8s.io/v1", "InferencePool"),
    ("gateway.networking.k8s.io/v1", "HTTPRoute"),
    ("monitoring.coreos.com/v1", "ServiceMonitor"),
    ("keda.sh/v1alpha1", "ScaledObject"),
];
const NAMESPACE: &str = "llm";

pub struct Cluster {
    /// One pod of the latest rollout of usher.
    gateway: Option<Pod>,
    others: Vec<Pod>,
    has_store: bool,
    forwards: JoinSet<()>,
    pub plane: ControlPlane,
}

impl Cluster {
    pub async fn start() -> Self {
        let plane = ControlPlane::start().await;
        join_all(CUSTOM_RESOURCES.map(|(version, kind)| plane.install_crd(version, kind))).await;
        Self { gateway: None, others: Vec::new(), has_store: false, forwards: JoinSet::new(), plane }
    }

    /// Does what a node would do for a command, and returns what is left for the reader's terminal at `ip` to run.
    pub async fn stand_in(&mut self, command: &str, ip: IpAddr) -> String {
        let words: Vec<_> = command.split(' ').collect();
        match words[..] {
            ["kubectl", "-n", NAMESPACE, "rollout", "status", "deploy/usher"] => self.roll_gateway().await,
            ["kubectl", "-n", NAMESPACE, "rollout", "status", "deploy/sim-server"] => self.start_servers().await,
            ["kubectl", "-n", NAMESPACE, "exec", "deploy/usher", "-c", "usher", "--", ref program @ ..] => {
                return format!("USHER_DEBUG_URL=http://{} {}", self.gateway_port(9091), program.join(" "));
            }
            ["kubectl", "-n", NAMESPACE, "port-forward", "deploy/usher", ref ports @ .., "&"] => {
                for port in ports.iter().map(|port| port.parse().unwrap()) {
                    let listener = TcpListener::bind((ip, port)).await.unwrap();
                    self.forwards.spawn(forward(listener, self.gateway_port(port)));
                }
                // A job for the reader to end.
                return "sleep infinity &".into();
            }
            _ => return command.into(),
        }
        "true".into()
    }

    fn gateway_port(&self, port: u16) -> SocketAddr {
        self.gateway.as_ref().unwrap().address(port)
    }

    fn namespace(&self) -> Namespace {
        Namespace { api: Api::clone(&self.plane), name: NAMESPACE.into() }
    }

    async fn start_pod(&self, deployment: &str) -> Pod {
        let mut pod = Pod::start(&self.plane, &self.namespace(), deployment).await;
        pod.ready().await;
        self.namespace().run_pod(&pod.name, pod.ip()).await;
        pod
    }

    async fn start_servers(&mut self) {
        // The controller manager's part.
        let account = serde_json::json!({"metadata": {"name": "default"}});
        self.plane.create(&self.namespace().path("v1", "serviceaccounts"), account).await;
        let deployment = self.plane.get(&self.namespace().path("apps/v1", "deployments/sim-server")).await;
        for _ in 0..deployment["spec"]["replicas"].as_u64().unwrap() {
            self.others.push(self.start_pod("sim-server").await);
        }
    }

    async fn roll_gateway(&mut self) {
        if !std::mem::replace(&mut self.has_store, true) {
            self.others.push(self.start_pod("usher-valkey").await);
        }
        self.gateway = None;
        self.gateway = Some(self.start_pod("usher").await);
    }
}

async fn forward(listener: TcpListener, target: SocketAddr) {
    while let Ok((mut client, _)) = listener.accept().await {
        tokio::spawn(async move { copy_bidirectional(&mut client, &mut TcpStream::connect(target).await?).await });
    }
}
