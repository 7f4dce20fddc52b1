//! The Go endpoint picker of llm-d-router, from `$GO_PICKER_BIN`.

use std::{fs, net::SocketAddr, path::PathBuf, process::Command, time::Duration};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Process, free_address, isolation::is_isolated};

/// Those of llm-d's guide `optimized-baseline`.
const PLUGINS: [&str; 4] =
    ["approx-prefix-cache-producer", "inflight-load-producer", "prefix-cache-affinity-filter", "token-load-scorer"];

pub struct GoPicker {
    pub grpc: SocketAddr,
    pub process: Process,
    _dir: TempDir,
}

impl GoPicker {
    pub fn path() -> Option<PathBuf> {
        std::env::var_os("GO_PICKER_BIN").map(PathBuf::from)
    }

    /// An EndpointPickerConfig in `dir` with the recommended plugins, which finds these pods in a file.
    pub fn config(dir: &TempDir, pods: &[SocketAddr]) -> PathBuf {
        Self::calibrated_config(dir, pods, json!({}), None)
    }

    fn calibrated_config(
        dir: &TempDir,
        pods: &[SocketAddr],
        affinity: Value,
        flow: Option<(Value, Duration)>,
    ) -> PathBuf {
        let (list, file) = (dir.path().join("endpoints.json"), dir.path().join("config.json"));
        let entry = |(pod, number): (&SocketAddr, u32)| json!({"name": format!("pod-{number}"), "address": pod.ip(), "port": pod.port().to_string()});
        fs::write(&list, json!({"endpoints": Vec::from_iter(pods.iter().zip(0..).map(entry))}).to_string()).unwrap();
        let mut plugins = Vec::from(PLUGINS.map(|plugin| json!({"type": plugin})));
        plugins[2]["parameters"] = affinity;
        plugins.push(json!({"type": "file-discovery", "parameters": {"path": list}}));
        plugins.extend(flow.iter().map(|(detector, _)| detector.clone()));
        let mut config = json!({
            "apiVersion": "llm-d.ai/v1alpha1",
            "kind": "EndpointPickerConfig",
            "plugins": plugins,
            "schedulingProfiles": [{"name": "default", "plugins": [{"pluginRef": PLUGINS[2]}, {"pluginRef": PLUGINS[3]}]}],
            "dataLayer": {"discovery": {"pluginRef": "file-discovery"}},
        });
        if let Some((detector, ttl)) = flow {
            config["featureGates"] = json!(["flowControl"]);
            let ttl = format!("{}ms", ttl.as_millis());
            config["flowControl"] = json!({"maxRequests": pods.len(), "defaultRequestTTL": ttl, "saturationDetector": {"pluginRef": detector["type"]}});
        }
        fs::write(&file, config.to_string()).unwrap();
        file
    }

    pub async fn start(pods: &[SocketAddr]) -> Self {
        Self::calibrated(pods, json!({}), None).await
    }

    /// With these parameters for the `affinity` filter, which its guide says to set for the hardware. `flow` turns on
    /// its flow control, with a plugin that detects saturation and the longest wait. Its queue is short, since it looks
    /// for expired requests only once a second.
    pub async fn calibrated(pods: &[SocketAddr], affinity: Value, flow: Option<(Value, Duration)>) -> Self {
        assert!(is_isolated(), "the Go picker listens on every interface");
        let ([grpc, health, metrics], dir) = ([(); 3].map(|()| free_address()), TempDir::new().unwrap());
        let mut command = Command::new(Self::path().expect("set GO_PICKER_BIN to a build of llm-d-router's cmd/epp"));
        command.env_clear().arg("--config-file").arg(Self::calibrated_config(&dir, pods, affinity, flow));
        // It asks for a pool's name even when it finds its pods in a file.
        command.args(["--pool-name=epp", "--secure-serving=false", "--metrics-endpoint-auth=false", "--tracing=false"]);
        for (flag, address) in [("grpc-port", grpc), ("grpc-health-port", health), ("metrics-port", metrics)] {
            command.arg(format!("--{flag}={}", address.port()));
        }
        let mut process = Process::spawn("go-picker", &mut command);
        process.listens_on(grpc).await;
        Self { grpc, process, _dir: dir }
    }
}
