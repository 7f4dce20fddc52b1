//! The routers that are compared.

use std::{net::SocketAddr, path::PathBuf, process::Command, time::Duration};

use serde_json::{Value, json};
use tempfile::TempDir;
use usher_api::tenants::KeyHash;
use usher_harness::{
    Gateway, Process,
    extproc::{Host, Picker},
    free_address,
    go_picker::GoPicker,
    peers::Peer,
    usher_path,
};

use crate::load::KEY;

pub const DIRECT: &str = "no router";
pub const ENVOY: &str = "envoy";
pub const USHER: &str = "usher";
/// With 10,000 tenants, each of which has a key and all four limits.
pub const WITH_KEYS: &str = "usher-keys";
pub const LITELLM: &str = "litellm";
pub const BASELINE: &str = "usher-baseline";
pub const EXT_PROC: &str = "usher-ext_proc";
pub const PEERS: [&str; 2] = ["sglang-router", "smg"];
pub const GO_PICKER: &str = "go-picker";
pub const ALL: [&str; 10] =
    [DIRECT, ENVOY, USHER, WITH_KEYS, BASELINE, EXT_PROC, GO_PICKER, PEERS[0], PEERS[1], LITELLM];

/// An earlier build of `usher`, to compare with.
pub fn baseline() -> Option<PathBuf> {
    std::env::var_os("USHER_BASELINE_BIN").map(PathBuf::from)
}

/// The program of LiteLLM's proxy.
pub fn litellm() -> Option<PathBuf> {
    std::env::var_os("LITELLM_BIN").map(PathBuf::from)
}

pub fn tenants() -> Value {
    let limits = ["tokensPerMinute", "tokensPerDay", "requestsPerMinute", "concurrent"].map(|name| (name, 1u64 << 50));
    let tenant = |number| {
        let hash = KeyHash::of(if number == 0 { KEY.into() } else { format!("{number}") }.as_bytes());
        (
            format!("team-{number}"),
            json!({"keys": [hash.to_string()], "models": ["mock"], "limits": Value::from_iter(limits)}),
        )
    };
    json!({"tenants": Value::from_iter((0..10_000).map(tenant))})
}

/// With its master key, which needs no database and has no budget. By default it would listen on every interface, and fetch
/// a list of prices.
async fn start_litellm(pods: &[SocketAddr]) -> (SocketAddr, Vec<Process>, Option<TempDir>) {
    let (address, dir) = (free_address(), TempDir::new().unwrap());
    let parameters = |pod| json!({"model": "hosted_vllm/mock", "api_base": format!("http://{pod}/v1")});
    let models =
        Vec::from_iter(pods.iter().map(|pod| json!({"model_name": "mock", "litellm_params": parameters(pod)})));
    let config = json!({"model_list": models, "general_settings": {"master_key": KEY}});
    std::fs::write(dir.path().join("config.yaml"), config.to_string()).unwrap();
    let mut command = Command::new(litellm().unwrap());
    command.env_clear().current_dir(&dir).envs([("LITELLM_LOCAL_MODEL_COST_MAP", "True"), ("LITELLM_LOG", "ERROR")]);
    command.args(["--config=config.yaml", &format!("--host={}", address.ip()), &format!("--port={}", address.port())]);
    let mut process = Process::spawn(LITELLM, &mut command);
    process.listens_on(address).await;
    (address, vec![process], Some(dir))
}

pub struct Contender {
    pub name: &'static str,
    pub address: SocketAddr,
    pub processes: Vec<Process>,
    _dir: Option<TempDir>,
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
            USHER | BASELINE | EXT_PROC => return Self::usher(name, pods, &json!({}), &[]).await,
            WITH_KEYS => return Self::usher(name, pods, &tenants(), &[]).await,
            LITELLM => start_litellm(pods).await,
            GO_PICKER => {
                let picker = GoPicker::start(pods).await;
                let proxy = Host::default().start(picker.grpc).await;
                (proxy.listen, vec![proxy.envoy, picker.process], None)
            }
            _ => peer(if name == PEERS[0] { Peer::SglangRouter } else { Peer::Smg }).await,
        };
        Self { name, address, processes, _dir: dir }
    }

    /// With this config file, and these flags for `usher serve`.
    pub async fn usher(name: &'static str, pods: &[SocketAddr], config: &Value, flags: &[String]) -> Self {
        if name == EXT_PROC {
            let dir = TempDir::new().unwrap();
            let file = dir.path().join("config.yaml");
            std::fs::write(&file, config.to_string()).unwrap();
            let list = pods.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
            let own = ["--secure-serving=false", "--endpoints", &list, "--config", file.to_str().unwrap()];
            let picker = Picker::start(own.into_iter().chain(flags.iter().map(String::as_str))).await;
            let proxy = Host::default().start(picker.grpc).await;
            return Self { name, address: proxy.listen, processes: vec![proxy.envoy, picker.process], _dir: Some(dir) };
        }
        let binary = baseline().filter(|_| name == BASELINE).unwrap_or_else(usher_path);
        let builder = Gateway::builder().binary(binary).endpoints(pods.to_vec()).real_timeout();
        let gateway = builder.config(config).serve(flags).start().await;
        Self { name, address: gateway.listen, processes: vec![gateway.envoy, gateway.sidecar], _dir: Some(gateway.dir) }
    }

    pub fn cpu_times(&self) -> Vec<Duration> {
        self.processes.iter().map(Process::cpu_time).collect()
    }

    pub fn is_usher(&self) -> bool {
        self.name.starts_with(USHER)
    }
}
