//! An official vLLM server, whose forward pass is replaced by the plugin in `no_gpu`.

use std::{collections::BTreeSet, net::SocketAddr};

use tempfile::TempDir;

use crate::{
    Process,
    engines::{MODEL, healthy, installed, python_command},
    free_address, get,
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
        let nixl = flags.iter().any(|flag| flag.contains("NixlConnector")).then(|| installed("nixl"));
        let plugin = "[vllm.platform_plugins]\nno_gpu = no_gpu:platform\n";
        let mut command = python_command(&environment, "vllm", home.path(), plugin, nixl);
        // Without these it reports its use, and finds its own address by a route to the internet.
        command.env("VLLM_NO_USAGE_STATS", "1");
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

impl Drop for Vllm {
    fn drop(&mut self) {
        self.process.kill_with_descendants();
    }
}
