//! How soon a large pool is known, what it costs, and how soon a pod that turns unready gets no more requests.
//!
//! `cargo bench --bench discovery`, with a real kube-apiserver and Envoy, and mock model servers.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use futures::{StreamExt as _, stream};
use serde_json::json;
use usher_harness::{
    Gateway, MockPod, chat,
    control_plane::{ControlPlane, Namespace, pod_addresses},
    get,
    process::raise_file_limit,
    until,
};

const PODS: usize = 1000;
/// Brings a pod's object up to the size of a real model server's.
const PADDING: usize = 8 << 10;
const STARTS: usize = 5;
const CHANGES: usize = 30;

#[tokio::main]
async fn main() -> ExitCode {
    // Each mock has a listener and a connection.
    raise_file_limit();

    let plane = ControlPlane::start().await;
    let namespace = plane.namespace("llm").await;
    let servers: Vec<_> = pod_addresses(PODS).into_iter().map(MockPod::at).collect();
    let create = async |server: &MockPod| {
        let name = pod_name(server);
        namespace.ready_pod(&name, "model", server.address.ip()).await;
        namespace.patch_metadata(&name, json!({"annotations": {"padding": "x".repeat(PADDING)}})).await;
    };
    stream::iter(&servers).for_each_concurrent(8, create).await;

    let ports = format!("--endpoint-target-ports={}", servers[0].address.port());
    let flags = ["--pool-namespace=llm", "--endpoint-selector=app=model", &ports];
    let mut gateway = Gateway::builder().env("KUBECONFIG", plane.kubeconfig()).serve(flags).start().await;

    let (mut starts, mut megabytes) = (Vec::new(), Vec::new());
    for _ in 0..STARTS {
        starts.push(restart(&mut gateway).await.as_secs_f64());
        let scrapes: Vec<_> = servers.iter().map(|server| server.state().scrapes).collect();
        let scraped =
            async || servers.iter().zip(&scrapes).all(|(server, before)| server.state().scrapes >= before + 5);
        until("every pod to be scraped a few times", scraped).await;
        megabytes.push(peak_megabytes(gateway.sidecar.id()));
    }
    let mut lags = Vec::new();
    for round in 0..CHANGES {
        lags.push(lag(&gateway, &namespace, &servers, round).await.as_secs_f64() * 1000.0);
    }

    println!(
        "{PODS} pods, load average {}",
        std::fs::read_to_string("/proc/loadavg").unwrap().split(' ').next().unwrap()
    );
    let met = [
        report("start to ready (s)", starts, 5.0),
        report("peak memory before traffic (MB)", megabytes, 150.0),
        report("unready to no more picks (ms)", lags, 250.0),
    ];
    if met.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

fn pod_name(server: &MockPod) -> String {
    format!("model-{}", server.address.ip()).replace('.', "-")
}

/// The time from a new sidecar's start, with no list to inherit, until it is ready with the whole pool.
async fn restart(gateway: &mut Gateway) -> Duration {
    gateway.sidecar.kill();
    std::fs::remove_file(gateway.dir.path().join("endpoints.json")).unwrap();
    let started = Instant::now();
    gateway.restart_sidecar().await;
    until("the sidecar to be ready", async || get(gateway.metrics, "/readyz").await.status == 200).await;
    let elapsed = started.elapsed();
    assert_eq!(gateway.endpoints().await.len(), PODS);
    elapsed
}

/// A conversation keeps to its pod for as long as it may. This is the time from sending the API server that pod's new
/// status until another pod has answered, which is later than the last pick of this one.
async fn lag(gateway: &Gateway, namespace: &Namespace, servers: &[MockPod], round: usize) -> Duration {
    let conversation = chat([format!("Conversation {round}. ").repeat(1000)]);
    let ask = async || gateway.post(&conversation).await.pod();
    ask().await;
    let home = ask().await;
    assert_eq!(ask().await, home, "the conversation does not keep to one pod");
    let name = pod_name(servers.iter().find(|server| server.address == home).unwrap());

    let started = Instant::now();
    let moved = async {
        while ask().await == home {}
        started.elapsed()
    };
    let ((), lag) = tokio::join!(namespace.set_ready(&name, false), moved);
    assert_eq!(gateway.endpoint(home).await["state"], "excluded");
    lag
}

fn peak_megabytes(process: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0 / 1e6
}

/// Prints a row, and says whether the worst sample meets the target.
fn report(what: &str, mut samples: Vec<f64>, target: f64) -> bool {
    samples.sort_by(f64::total_cmp);
    let (median, worst) = (samples[samples.len() / 2], samples[samples.len() - 1]);
    let verdict = if worst <= target { "met" } else { "MISSED" };
    println!(
        "{what:<32} median {median:>7.2}  worst of {:>2} {worst:>7.2}  target {target:>3}  {verdict}",
        samples.len()
    );
    worst <= target
}
