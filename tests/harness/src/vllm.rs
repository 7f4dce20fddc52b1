//! An official vLLM server, whose forward pass is replaced by the plugin in `no_gpu`.

use std::{collections::BTreeSet, fs, net::SocketAddr, process::Command, time::Duration};

use tempfile::TempDir;

use crate::{
    Process,
    engines::{MODEL, healthy, here, installed},
    free_address, get,
    process::Signal,
};

pub const ADAPTERS: [&str; 2] = ["poet", "lawyer"];
pub const BLOCK_TOKENS: u32 = 16;

pub struct Vllm {
    pub address: SocketAddr,
    pub process: Process,
    _home: TempDir,
}

impl Vllm {
    /// It serves both adapters, and has a slot for one.
    pub async fn start() -> Self {
        Self::with(&[], &[]).await
    }

    pub async fn with(flags: &[&str], variables: &[(&str, &str)]) -> Self {
        let (address, home, environment) = (free_address(), TempDir::new().unwrap(), installed("vllm"));
        // vLLM finds plugins among installed packages, and this is the least that counts as one.
        let package = home.path().join("no_gpu-0.dist-info");
        fs::create_dir(&package).unwrap();
        fs::write(package.join("METADATA"), "Name: no_gpu\nVersion: 0\n").unwrap();
        fs::write(package.join("entry_points.txt"), "[vllm.platform_plugins]\nno_gpu = no_gpu:platform\n").unwrap();

        let mut command = Command::new(environment.join("bin/vllm"));
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", home.path()).env("OMP_NUM_THREADS", "1");
        let nixl = flags.iter().any(|flag| flag.contains("NixlConnector")).then(|| installed("nixl"));
        command.env("PYTHONPATH", std::env::join_paths([home.path().into(), here()].into_iter().chain(nixl)).unwrap());
        command.env("PYTHONPYCACHEPREFIX", environment.join("pycache"));
        // Without these it reports its use, asks the model hub, and finds its own address by a route to the internet.
        command.envs([("VLLM_NO_USAGE_STATS", "1"), ("HF_HUB_OFFLINE", "1")]);
        command.env("VLLM_HOST_IP", address.ip().to_string());

        command.arg("serve").arg(installed("model")).args(["--served-model-name", MODEL]);
        command.args([format!("--host={}", address.ip()), format!("--port={}", address.port())]);
        command.args(["--enforce-eager", "--max-model-len=8192", "--enable-prompt-tokens-details"]);
        command.args([&format!("--block-size={BLOCK_TOKENS}"), "--num-gpu-blocks-override=4096"]);
        command.args(["--enable-lora", "--max-loras=1", "--lora-modules"]);
        command.args(ADAPTERS.map(|name| format!("{name}={}", home.path().display())));
        command.args(flags).envs(variables.iter().copied());

        let mut server = Self { address, process: Process::spawn("vllm", &mut command), _home: home };
        healthy(&mut server.process, address).await;
        server
    }

    pub async fn metric(&self, name: &str) -> f64 {
        get(self.address, "/metrics").await.metric(name).unwrap()
    }

    /// Every adapter that it has run or queued: each list that there has been leaves a series behind.
    pub async fn adapters_seen(&self) -> BTreeSet<&'static str> {
        let page = get(self.address, "/metrics").await.text();
        let series = || page.lines().filter(|line| line.starts_with("vllm:lora_requests_info"));
        ADAPTERS.into_iter().filter(|name| series().any(|line| line.contains(name))).collect()
    }
}

/// SIGKILL would leave its engine process behind.
impl Drop for Vllm {
    fn drop(&mut self) {
        if self.process.is_running() {
            self.process.signal(Signal::TERM);
        }
        for _ in 0..300 {
            if self.process.is_running() {
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    }
}
