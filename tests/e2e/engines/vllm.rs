//! Two official vLLM servers, whose forward pass is replaced by the plugin in `no_gpu`.

use std::{collections::BTreeSet, fs, net::SocketAddr, process::Command, time::Duration};

use futures::future::join_all;
use serde_json::{Value, json};
use tempfile::TempDir;
use usher_harness::{Gateway, Process, chat, client, free_address, get, process::Signal, until};

use crate::{MODEL, converse, healthy, here, installed};

const ADAPTERS: [&str; 2] = ["poet", "lawyer"];
const BLOCK_TOKENS: u32 = 16;

struct Vllm {
    address: SocketAddr,
    process: Process,
    _home: TempDir,
}

impl Vllm {
    /// It serves both adapters, and has a slot for one.
    async fn start() -> Self {
        let (address, home, environment) = (free_address(), TempDir::new().unwrap(), installed("vllm"));
        // vLLM finds plugins among installed packages, and this is the least that counts as one.
        let package = home.path().join("no_gpu-0.dist-info");
        fs::create_dir(&package).unwrap();
        fs::write(package.join("METADATA"), "Name: no_gpu\nVersion: 0\n").unwrap();
        fs::write(package.join("entry_points.txt"), "[vllm.platform_plugins]\nno_gpu = no_gpu:platform\n").unwrap();

        let mut command = Command::new(environment.join("bin/vllm"));
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", home.path()).env("OMP_NUM_THREADS", "1");
        command.env("PYTHONPATH", std::env::join_paths([home.path(), &here()]).unwrap());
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

        let mut server = Self { address, process: Process::spawn("vllm", &mut command), _home: home };
        healthy(&mut server.process, address).await;
        server
    }

    async fn metric(&self, name: &str) -> f64 {
        get(self.address, "/metrics").await.metric(name).unwrap()
    }

    /// Every adapter that it has run or queued: each list that there has been leaves a series behind.
    async fn adapters_seen(&self) -> BTreeSet<&'static str> {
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

fn unrelated_chat(adapter: &str, max_tokens: u32) -> Value {
    let mut body = chat([format!("Case {}.", fastrand::u64(..)), "Go on.".into()]);
    (body["model"], body["max_tokens"]) = (json!(adapter), json!(max_tokens));
    body
}

#[tokio::test]
#[ignore = "downloads vLLM, torch and a model: 3.5 GB on disk"]
async fn vllms_own_metrics_show_cache_hits_and_adapter_affinity() {
    let servers = join_all([Vllm::start(), Vllm::start()]).await;
    let gateway = Gateway::builder().endpoints(servers.iter().map(|server| server.address)).start().await;

    let turns = converse(&gateway, BLOCK_TOKENS);
    let cached: u32 = turns.iter().map(|turn| turn.cached_tokens).sum();
    let hits = async || join_all(servers.iter().map(|server| server.metric("vllm:prefix_cache_hits_total"))).await;
    until("vLLM to count the same hits", async || hits().await.iter().sum::<f64>() == f64::from(cached)).await;
    for (server, hits) in servers.iter().zip(hits().await) {
        let queries = server.metric("vllm:prefix_cache_queries_total").await;
        println!("{}: {hits} of {queries} prompt tokens were cached", server.address);
        assert!(hits > queries / 2.0);
    }

    // A long reply for each adapter keeps it in a slot.
    let mut streams = vec![];
    for adapter in ADAPTERS {
        gateway_sees_running(&gateway, streams.len()).await;
        streams.push(gateway.stream(&unrelated_chat(adapter, 8000)).await);
    }
    gateway_sees_running(&gateway, streams.len()).await;

    // These share no prefix, and three in four are for one adapter, so load alone would mix the two.
    let bodies = (0..24).map(|n| unrelated_chat(ADAPTERS[usize::from(n % 4 == 0)], 8));
    let replies = join_all(bodies.map(|body| client::send(gateway.listen, client::post(&body, &[])))).await;
    assert!(replies.iter().all(|reply| reply.status == 200), "{replies:?}");

    let seen = join_all(servers.iter().map(Vllm::adapters_seen)).await;
    println!("adapters that each server ever had: {seen:?}");
    assert_eq!(BTreeSet::from_iter(seen), ADAPTERS.map(|name| BTreeSet::from([name])).into());
    assert_eq!(gateway.failed_open().await, 0);
}

async fn gateway_sees_running(gateway: &Gateway, count: usize) {
    until("the sidecar to scrape the running requests", async || {
        let running: Option<u64> = gateway.endpoints().await.iter().map(|row| row["running"].as_u64()).sum();
        running == Some(count as u64)
    })
    .await;
}
