//! What is compared, and the processes behind each.

use std::net::SocketAddr;

use usher_harness::{Gateway, Process, free_address, peers::Peer, usher, valkey::Valkey};
use usher_picker::Policy;
use usher_sim::{Setup, engine::Hardware};

pub const PODS: usize = 4;
/// The pool's caches hold the users' live conversations with a little to spare.
const KV_TOKENS: u64 = 200_000;
const REPLICAS: usize = 3;

#[derive(Clone, Copy)]
pub enum Contender {
    Usher,
    Peer(Peer),
    Replicas { store: bool },
}

/// A contender that is running, with its pool.
#[derive(Default)]
pub struct Rig {
    pub entrances: Vec<SocketAddr>,
    gateways: Vec<Gateway>,
    processes: Vec<Process>,
    store: Option<Valkey>,
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Self::Usher => "usher",
            Self::Peer(peer) => peer.name(),
            Self::Replicas { store: true } => "3 ushers with Valkey",
            Self::Replicas { store: false } => "3 ushers without a store",
        }
    }

    /// The same in the simulator, which does not have smg's rule.
    pub fn model(self, seed: u64) -> Option<Setup> {
        let pods = [Hardware { kv_tokens: KV_TOKENS, ..Hardware::default() }; PODS];
        let setup =
            |policy| Setup { servers: pods.iter().map(|&pod| pod.into()).collect(), ..Setup::new(policy, PODS, seed) };
        match self {
            Self::Usher => Some(setup(Policy::Usher)),
            Self::Peer(Peer::EnvoyLeastRequest) => Some(setup(Policy::LeastRequest)),
            Self::Peer(Peer::SglangRouter) => Some(setup(Policy::Sglang)),
            Self::Peer(Peer::Smg) => None,
            Self::Replicas { store } => Some(Setup { replicas: REPLICAS, shared_store: store, ..setup(Policy::Usher) }),
        }
    }

    pub async fn start(self) -> Rig {
        let mut rig = Rig::default();
        let pods = [(); PODS].map(|()| free_address());
        for pod in pods {
            let flags = ["sim-server", &format!("--listen={pod}"), &format!("--kv-tokens={KV_TOKENS}")];
            let mut server = Process::spawn("sim-server", usher().args(flags));
            server.listens_on(pod).await;
            rig.processes.push(server);
        }

        let mut gateway = Gateway::builder().endpoints(pods).real_timeout();
        let gateways = match self {
            Self::Usher => 1,
            Self::Replicas { store: false } => REPLICAS,
            Self::Replicas { store: true } => {
                let store = rig.store.insert(Valkey::start().await);
                gateway = gateway.serve([format!("--state-url={}", store.url())]);
                REPLICAS
            }
            Self::Peer(peer) => {
                let router = peer.start(&pods).await;
                rig.entrances.push(router.address);
                rig.processes.push(router.process);
                0
            }
        };
        for _ in 0..gateways {
            let gateway = gateway.clone().start().await;
            rig.entrances.push(gateway.listen);
            rig.gateways.push(gateway);
        }
        rig
    }
}

impl Rig {
    /// Requests that went unpicked, as happens when the machine is too busy for the run to mean much.
    pub async fn failed_open(&self) -> u64 {
        futures::future::join_all(self.gateways.iter().map(Gateway::failed_open)).await.into_iter().sum()
    }
}
