//! The routers that are compared.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use usher_harness::{
    Gateway, Process,
    extproc::{Host, Picker},
    go_picker::GoPicker,
    peers::Peer,
    usher_path,
};

pub const DIRECT: &str = "no router";
pub const ENVOY: &str = "envoy";
pub const USHER: &str = "usher";
pub const BASELINE: &str = "usher-baseline";
pub const EXT_PROC: &str = "usher-ext_proc";
pub const PEERS: [&str; 2] = ["sglang-router", "smg"];
pub const GO_PICKER: &str = "go-picker";
pub const ALL: [&str; 8] = [DIRECT, ENVOY, USHER, BASELINE, EXT_PROC, GO_PICKER, PEERS[0], PEERS[1]];

/// An earlier build of `usher`, to compare with.
pub fn baseline() -> Option<PathBuf> {
    std::env::var_os("USHER_BASELINE_BIN").map(PathBuf::from)
}

pub struct Contender {
    pub name: &'static str,
    pub address: SocketAddr,
    pub processes: Vec<Process>,
    _dir: Option<tempfile::TempDir>,
}

impl Contender {
    pub async fn start(name: &'static str, pods: &[SocketAddr]) -> Self {
        let peer = async |peer: Peer| {
            let router = peer.start(pods).await;
            (router.address, vec![router.process], None)
        };
        let (address, processes, dir) = match name {
            DIRECT => (pods[0], Vec::new(), None),
            ENVOY => peer(Peer::EnvoyLeastRequest).await,
            USHER | BASELINE => {
                let binary = baseline().filter(|_| name == BASELINE).unwrap_or_else(usher_path);
                let gateway = Gateway::builder().binary(binary).endpoints(pods.to_vec()).real_timeout().start().await;
                (gateway.listen, vec![gateway.envoy, gateway.sidecar], Some(gateway.dir))
            }
            EXT_PROC => {
                let list = pods.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
                let picker = Picker::start(["--secure-serving=false", "--endpoints", &list]).await;
                let proxy = Host::default().start(picker.grpc).await;
                (proxy.listen, vec![proxy.envoy, picker.process], None)
            }
            GO_PICKER => {
                let picker = GoPicker::start(pods).await;
                let proxy = Host::default().start(picker.grpc).await;
                (proxy.listen, vec![proxy.envoy, picker.process], None)
            }
            _ => peer(if name == PEERS[0] { Peer::SglangRouter } else { Peer::Smg }).await,
        };
        Self { name, address, processes, _dir: dir }
    }

    pub fn cpu_times(&self) -> Vec<Duration> {
        self.processes.iter().map(Process::cpu_time).collect()
    }

    pub fn is_usher(&self) -> bool {
        self.name.starts_with(USHER)
    }
}
