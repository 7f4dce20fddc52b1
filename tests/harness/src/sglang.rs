//! An official SGLang server, whose forward pass is replaced by the plugin in `no_gpu`.
//!
//! It opens some ports on every interface, whatever `--host` says, so it runs only in a network namespace of its own.

use std::net::SocketAddr;

use tempfile::TempDir;

use crate::{
    Process,
    engines::{MODEL, healthy, installed, python_command},
    free_address, get,
    isolation::is_isolated,
};

/// With one small layer of random weights, the scheduler still keeps all its books.
const FLAGS: [&str; 12] = [
    "--device=cpu",
    "--attention-backend=torch_native",
    "--load-format=dummy",
    r#"--json-model-override-args={"num_hidden_layers":1}"#,
    "--max-total-tokens=65536",
    "--max-running-requests=64",
    "--disable-overlap-schedule",
    "--sleep-on-idle",
    "--disaggregation-decode-retraction-backup=cpu_tensor",
    "--enable-metrics",
    "--enable-cache-report",
    "--log-level-http=warning",
];

pub struct Sglang {
    pub address: SocketAddr,
    pub process: Process,
    _home: TempDir,
}

impl Sglang {
    pub async fn start(flags: &[&str], variables: &[(&str, &str)]) -> Self {
        assert!(is_isolated());
        let (address, home) = (free_address(), TempDir::new().unwrap());
        let plugin = "[sglang.srt.plugins]\nno_gpu = no_gpu.sglang_hooks:install\n";
        let mut command = python_command(&installed("sglang"), "python", home.path(), plugin, None);
        // It would otherwise find its own address by a route to the internet, and compile its helpers at their first call.
        command.env("SGLANG_HOST_IP", address.ip().to_string());
        command.envs([("GLOO_SOCKET_IFNAME", "lo"), ("TORCHDYNAMO_DISABLE", "1")]);
        // A request's first token then goes over SGLang's own socket, and not through Mooncake.
        command.env("SGLANG_MOONCAKE_SEND_AUX_TCP", "1");
        command
            .args(["-m", "sglang.launch_server", "--served-model-name", MODEL, "--model-path"])
            .arg(installed("model"));
        command.args([format!("--host={}", address.ip()), format!("--port={}", address.port())]);
        command.args(FLAGS).args(flags).envs(variables.iter().copied());
        // The library reads this when it is imported, which the plugin brings about before SGLang has set it.
        command.env("PROMETHEUS_MULTIPROC_DIR", home.path());
        let mut server = Self { address, process: Process::spawn("sglang", &mut command), _home: home };
        healthy(&mut server.process, address).await;
        server
    }

    /// The sum of its series that have these labels.
    pub async fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        get(self.address, "/metrics").await.metric_of(name, labels)
    }
}

impl Drop for Sglang {
    fn drop(&mut self) {
        self.process.kill_with_descendants();
    }
}
