//! `usher init`, `usher serve` and a real Envoy, as the separate processes that they are in a pod.

use std::{
    ffi::OsString,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
};

use http::{Method, Request};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    MockPod, Process,
    client::{self, Body, Reply, Stream, full, get},
    free_address,
    process::usher_at,
    tool, until, usher_path,
};

/// In [`Gateway::dir`].
pub const CONFIG_FILE: &str = "config.yaml";

#[derive(Clone, Default)]
pub struct Builder {
    init: Vec<OsString>,
    serve: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    config: Option<String>,
    binary: Option<PathBuf>,
    module: Option<PathBuf>,
    workers: Option<u32>,
    real_timeout: bool,
}

impl Builder {
    pub fn init(mut self, flags: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.init.extend(flags.into_iter().map(Into::into));
        self
    }

    pub fn serve(mut self, flags: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.serve.extend(flags.into_iter().map(Into::into));
        self
    }

    /// A variable for the sidecar, such as `KUBECONFIG`.
    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    pub fn endpoints(self, addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        let list: Vec<_> = addresses.into_iter().map(|address| address.to_string()).collect();
        self.serve(["--endpoints".into(), list.join(",")])
    }

    pub fn pods(self, pods: &[MockPod]) -> Self {
        self.endpoints(pods.iter().map(|pod| pod.address))
    }

    /// The text of the config file.
    pub fn config(self, yaml: impl ToString) -> Self {
        Self { config: Some(yaml.to_string()), ..self }
    }

    /// Another build of `usher` than the one under test.
    pub fn binary(self, path: PathBuf) -> Self {
        Self { binary: Some(path), ..self }
    }

    pub fn module(self, path: PathBuf) -> Self {
        Self { module: Some(path), ..self }
    }

    /// Envoy's workers; one by default.
    pub fn workers(self, count: u32) -> Self {
        Self { workers: Some(count), ..self }
    }

    /// Keeps the shipped `--pick-timeout`. Otherwise it is long, so that a busy machine causes no fail-open.
    pub fn real_timeout(self) -> Self {
        Self { real_timeout: true, ..self }
    }

    /// Starts everything, and waits until the sidecar is ready and the filter has reached it.
    pub async fn start(self) -> Gateway {
        let gateway = self.launch().await;
        gateway.ready().await;
        gateway
    }

    /// Starts everything, and waits only for the ports to open.
    pub async fn launch(self) -> Gateway {
        let dir = TempDir::with_prefix("usher-").unwrap();
        let [listen, admin, health, metrics, debug] = [(); 5].map(|()| free_address());
        let binary = self.binary.unwrap_or_else(usher_path);
        let mut init = usher_at(&binary);
        init.env("ENVOY_BIN", tool("envoy")).arg("init").arg("--dir").arg(dir.path()).args(&self.init);
        init.args([
            format!("--listen={listen}"),
            format!("--envoy-admin={admin}"),
            format!("--health-listen={health}"),
        ]);
        init.args((!self.real_timeout).then_some("--pick-timeout=60s"));
        let output = init.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        if let Some(module) = &self.module {
            std::fs::copy(module, dir.path().join("usher.wasm")).unwrap();
        }

        let mut serve = usher_at(&binary);
        serve.arg("serve").arg("--dir").arg(dir.path()).args(&self.serve).envs(self.env);
        if let Some(yaml) = self.config {
            std::fs::write(dir.path().join(CONFIG_FILE), yaml).unwrap();
            serve.arg("--config").arg(dir.path().join(CONFIG_FILE));
        }
        serve.args([format!("--metrics-listen={metrics}"), format!("--debug-listen={debug}")]);
        let mut sidecar = Process::spawn("sidecar", &mut serve);
        let mut envoy = envoy(&dir.path().join("envoy.yaml"), self.workers.unwrap_or(1));
        sidecar.listens_on(debug).await;
        envoy.listens_on(listen).await;
        until("Envoy to be live", async || get(admin, "/ready").await.status == 200).await;
        Gateway { listen, admin, health, metrics, debug, sidecar, envoy, serve, dir }
    }
}

/// Starts Envoy on a configuration whose listeners are all on loopback.
pub fn envoy(config: &Path, workers: u32) -> Process {
    let mut envoy = Command::new(tool("envoy"));
    envoy.arg("-c").arg(config).args(["--concurrency", &workers.to_string(), "--disable-hot-restart"]);
    envoy.args(["--log-level", "warn", "--component-log-level", "wasm:info", "--file-flush-interval-msec", "50"]);
    envoy.args(["--drain-time-s", "1", "--drain-strategy", "immediate"]).current_dir("/");
    Process::spawn("envoy", &mut envoy)
}

pub struct Gateway {
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub health: SocketAddr,
    pub metrics: SocketAddr,
    pub debug: SocketAddr,
    pub sidecar: Process,
    pub envoy: Process,
    serve: Command,
    pub dir: TempDir,
}

impl Gateway {
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub async fn over(pods: &[MockPod]) -> Self {
        Self::builder().pods(pods).start().await
    }

    /// Waits until the sidecar is ready, Envoy has its list, and a call of the filter's has been answered.
    pub async fn ready(&self) {
        let answered = async || self.envoy_stat("cluster.usher_sidecar.upstream_cx_rx_bytes_total").await;
        until("the sidecar to be ready", async || get(self.metrics, "/readyz").await.status == 200).await;
        until("Envoy to be ready", async || get(self.health, "/ready").await.status == 200).await;
        until("the filter to reach the sidecar", async || answered().await > 0).await;
    }

    /// Starts a new sidecar, after killing any that runs, and waits for its ports.
    pub async fn restart_sidecar(&mut self) {
        self.sidecar.kill();
        self.sidecar = Process::spawn("sidecar", &mut self.serve);
        self.sidecar.listens_on(self.debug).await;
    }

    /// Waits until the sidecar has answered so many more of the filter's heartbeats, which come once a second.
    pub async fn hear_heartbeats(&self, count: u64) {
        let heartbeats = async || self.envoy_stat("cluster.usher_sidecar.upstream_rq_200").await;
        let before = heartbeats().await;
        until("more heartbeats", async || heartbeats().await >= before + count).await;
    }

    /// Kills the sidecar, once the filter has heard all that it must know.
    pub async fn lose_sidecar(&mut self) {
        self.hear_heartbeats(3).await;
        self.sidecar.kill();
    }

    pub async fn restart_envoy(&mut self) {
        self.envoy.kill();
        self.envoy = envoy(&self.dir.path().join("envoy.yaml"), 1);
        self.envoy.listens_on(self.listen).await;
        until("Envoy to be live", async || get(self.admin, "/ready").await.status == 200).await;
    }

    /// Where the sidecar takes the filter's calls.
    pub fn socket(&self) -> PathBuf {
        self.dir.path().join("usher.sock")
    }

    pub async fn send(&self, request: Request<Body>) -> Reply {
        client::send(self.listen, request).await
    }

    pub async fn post(&self, body: &Value) -> Reply {
        self.send(client::post(body, &[])).await
    }

    pub async fn stream(&self, body: &Value) -> Stream {
        client::stream(self.listen, client::CHAT, body).await
    }

    pub async fn endpoints(&self) -> Vec<Value> {
        get(self.debug, "/debug/endpoints").await.json()["endpoints"].as_array().unwrap().clone()
    }

    /// Its row of `/debug/endpoints`, or null.
    pub async fn endpoint(&self, address: SocketAddr) -> Value {
        self.endpoints().await.into_iter().find(|row| row["address"] == address.to_string()).unwrap_or_default()
    }

    /// Waits until every endpoint has said which models it serves.
    pub async fn knows_models(self) -> Self {
        until("the lists to be read", async || self.endpoints().await.iter().all(|row| row["models"].is_array())).await;
        self
    }

    /// The access log's line for a request, once it is written.
    pub async fn access_log(&self, request_id: &str) -> Value {
        let line = |line: &str| serde_json::from_str(line).ok().filter(|line: &Value| line["request_id"] == request_id);
        crate::eventually("its line in the access log", async || self.envoy.log().lines().find_map(line)).await
    }

    /// Its requests, newest first.
    pub async fn picks(&self) -> Vec<Value> {
        get(self.debug, "/debug/picks?limit=1000").await.json()["picks"].as_array().unwrap().clone()
    }

    /// The sum of a metric's series that have these labels, such as `model="big"`.
    pub async fn metric_of(&self, name: &str, labels: &[&str]) -> f64 {
        get(self.metrics, "/metrics").await.metric_of(name, labels)
    }

    /// Requests that are in flight on an endpoint.
    pub async fn in_flight(&self) -> u64 {
        self.endpoints().await.iter().filter_map(|row| row["in_flight"].as_u64()).sum()
    }

    pub async fn queued(&self) -> u64 {
        get(self.debug, "/debug/endpoints").await.json()["queue"]["requests"].as_u64().unwrap()
    }

    /// Waits until nothing is in flight or queued.
    pub async fn settled(&self) {
        until("every count to be zero", async || self.in_flight().await + self.queued().await == 0).await;
    }

    /// The sum of one of the sidecar's metrics, or 0.
    pub async fn metric(&self, name: &str) -> f64 {
        get(self.metrics, "/metrics").await.metric(name).unwrap_or(0.0)
    }

    /// One of Envoy's counters or gauges, or 0.
    pub async fn envoy_stat(&self, name: &str) -> u64 {
        let page = get(self.admin, &format!("/stats?filter={name}")).await.text();
        page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")?.parse().ok()).unwrap_or(0)
    }

    pub async fn failed_open(&self) -> u64 {
        self.envoy_stat("wasmcustom.usher_fail_open_total").await
    }

    pub async fn set_log_level(&self, level: &str) -> Reply {
        client::send(self.debug, client::request(Method::PUT, "/debug/log-level", &[], full(level.to_owned()))).await
    }
}
