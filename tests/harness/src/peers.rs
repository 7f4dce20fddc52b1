//! Other routers, with their default rules, to set usher beside.

use std::{fs, net::SocketAddr, path::PathBuf, process::Command};

use serde_json::{Value, json};

use crate::{Process, free_address, get, root, tool, until};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// Plain Envoy, with one worker thread.
    EnvoyLeastRequest,
    /// Its workers must answer `GET /health`.
    SglangRouter,
    /// Its workers must answer `GET /health`, and list the requests' model in `GET /v1/models` with `owned_by: vllm`.
    Smg,
}

/// A running peer, which is one process.
pub struct Router {
    pub address: SocketAddr,
    pub process: Process,
}

impl Peer {
    pub const ALL: [Self; 3] = [Self::EnvoyLeastRequest, Self::SglangRouter, Self::Smg];

    pub fn name(self) -> &'static str {
        match self {
            Self::EnvoyLeastRequest => "envoy least-request",
            Self::SglangRouter => "sglang-router",
            Self::Smg => "smg",
        }
    }

    /// Its program, which is first installed if need be.
    pub fn install(self) -> PathBuf {
        match self {
            Self::EnvoyLeastRequest => tool("envoy"),
            Self::SglangRouter => install("sglang-router", "0.3.2").join("bin/python"),
            Self::Smg => install("smg", "1.13.0").join("bin/smg"),
        }
    }

    /// Installs it if need be, and returns once it routes to all of `workers`.
    pub async fn start(self, workers: &[SocketAddr]) -> Router {
        self.start_with(workers, &[]).await
    }

    pub async fn start_with(self, workers: &[SocketAddr], flags: &[String]) -> Router {
        let address = free_address();
        let mut command = match self {
            Self::EnvoyLeastRequest => envoy(address, workers),
            Self::SglangRouter => {
                let mut command = Command::new(self.install());
                command.args(["-m", "sglang_router.launch_router"]);
                cache_aware(command, address, workers)
            }
            Self::Smg => {
                let mut command = Command::new(self.install());
                command.args(["launch", "--disable-tokenizer-autoload"]);
                cache_aware(command, address, workers)
            }
        };
        let mut process = Process::spawn(self.name(), command.args(flags));
        process.listens_on(address).await;
        if self != Self::EnvoyLeastRequest {
            let what = format!("{} to find its workers", self.name());
            until(&what, async || healthy_workers(address).await == workers.len()).await;
        }
        Router { address, process }
    }
}

/// Gives each package a virtual environment of its own, since both bring a command named `smg`.
fn install(package: &str, version: &str) -> PathBuf {
    let tools = std::env::var_os("USHER_TOOLS").map_or_else(|| root().join(".tools"), PathBuf::from);
    let folder = tools.join(format!("{package}-{version}"));
    fs::create_dir_all(&tools).unwrap();
    let lock = fs::File::create(folder.with_added_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !folder.join(".complete").exists() {
        eprintln!("Installing {package} {version}");
        let run = |command: &mut Command| assert!(command.status().unwrap().success(), "cannot install {package}");
        run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&folder));
        run(Command::new(folder.join("bin/pip")).args(["install", "--quiet", &format!("{package}=={version}")]));
        fs::write(folder.join(".complete"), "").unwrap();
    }
    folder
}

/// Both routers listen on every interface unless they are told otherwise, and log every request.
fn cache_aware(mut command: Command, address: SocketAddr, workers: &[SocketAddr]) -> Command {
    for (prefix, address) in [("", address), ("prometheus-", free_address())] {
        command.args([format!("--{prefix}host={}", address.ip()), format!("--{prefix}port={}", address.port())]);
    }
    command.env_clear().env("HF_HUB_OFFLINE", "1").args(["--policy=cache_aware", "--log-level=warn", "--worker-urls"]);
    command.args(workers.iter().map(|worker| format!("http://{worker}")));
    command
}

async fn healthy_workers(router: SocketAddr) -> usize {
    let list: Value = get(router, "/workers").await.json();
    list["workers"].as_array().into_iter().flatten().filter(|worker| worker["is_healthy"] == true).count()
}

fn envoy(address: SocketAddr, workers: &[SocketAddr]) -> Command {
    const EXTENSIONS: &str = "type.googleapis.com/envoy.extensions.filters";
    let socket = |at: &SocketAddr| json!({"socket_address": {"address": at.ip(), "port_value": at.port()}});
    let endpoints: Vec<_> = workers.iter().map(|worker| json!({"endpoint": {"address": socket(worker)}})).collect();
    let route = json!({"match": {"prefix": "/"}, "route": {"cluster": "pool", "timeout": "0s"}});
    let manager = json!({
        "@type": format!("{EXTENSIONS}.network.http_connection_manager.v3.HttpConnectionManager"),
        "stat_prefix": "plain",
        "route_config": {"virtual_hosts": [{"name": "pool", "domains": ["*"], "routes": [route]}]},
        "http_filters": [{"name": "router", "typed_config": {"@type": format!("{EXTENSIONS}.http.router.v3.Router")}}],
    });
    let unlimited = json!({"max_connections": 100_000, "max_pending_requests": 100_000, "max_requests": 100_000});
    let bootstrap = json!({"static_resources": {
        "listeners": [{
            "address": socket(&address),
            "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
        }],
        "clusters": [{
            "name": "pool",
            "lb_policy": "LEAST_REQUEST",
            "circuit_breakers": {"thresholds": [unlimited]},
            "load_assignment": {"cluster_name": "pool", "endpoints": [{"lb_endpoints": endpoints}]},
        }],
    }});
    let mut command = Command::new(tool("envoy"));
    command.args(["--concurrency", "1", "--disable-hot-restart", "--log-level", "warn", "--config-yaml"]);
    command.arg(bootstrap.to_string());
    command
}
