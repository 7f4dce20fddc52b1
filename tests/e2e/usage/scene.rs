//! A pool of two pods, `a` on `node-a` and `b` on `node-b`, and a namespace for their nodes' exporters.

use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use usher_harness::{
    Gateway, MockPod,
    control_plane::{ControlPlane, Namespace, pod_addresses},
    pages::Pages,
    until,
};

use crate::UTIL;

const DISCOVERY: &str = "discovery.k8s.io/v1";

pub struct Scene {
    pub pool: Namespace,
    pub pods: Vec<MockPod>,
    exporters: Namespace,
    /// With no more rights than the manual asks for.
    kubeconfig: PathBuf,
}

/// A line as dcgm-exporter writes it. `pod` is `namespace/name`.
pub fn sample(metric: &str, pod: &str, labels: &str, value: &str) -> String {
    let (namespace, pod) = pod.split_once('/').unwrap();
    format!(
        "{metric}{{{labels},modelName=\"NVIDIA H100 80GB HBM3\",namespace=\"{namespace}\",pod=\"{pod}\"}} {value}\n"
    )
}

impl Scene {
    pub async fn new(plane: &ControlPlane, name: &str) -> Self {
        let (pool, exporters) = (plane.namespace(name).await, plane.namespace(&format!("{name}-gpu")).await);
        let pods: Vec<_> = pod_addresses(2).into_iter().map(MockPod::at).collect();
        for (name, pod) in ["a", "b"].into_iter().zip(&pods) {
            pool.create_pod_on(name, "server", &format!("node-{name}")).await;
            pool.run_pod(name, pod.address.ip()).await;
        }
        let reading = |group, kind| json!([{"apiGroups": [group], "resources": [kind], "verbs": ["list", "watch"]}]);
        pool.grant("default", "pods", reading("", "pods")).await;
        exporters.grant("default", "slices", reading("discovery.k8s.io", "endpointslices")).await;
        let subjects = json!({"subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": name}]});
        plane.patch(&exporters.path("rbac.authorization.k8s.io/v1", "rolebindings/slices"), subjects).await;
        Self { pool, pods, exporters, kubeconfig: plane.kubeconfig_of(name, "default").await }
    }

    pub fn page(&self, pod: &str, value: &str) -> String {
        sample(UTIL, &format!("{}/{pod}", self.pool.name), r#"gpu="0""#, value)
    }

    /// A ready exporter on the node of `pod`, which gives it this value.
    pub async fn exporter(&self, pod: &str, value: &str) -> Pages {
        let exporter = Pages::serving(self.page(pod, value)).await;
        self.expose(pod, &exporter, &format!("node-{pod}")).await;
        exporter
    }

    /// A slice refuses a loopback IP, but takes the same text for a host name.
    pub async fn expose(&self, slice: &str, exporter: &Pages, node: &str) {
        let slice = json!({
            "metadata": {"name": slice, "labels": {"kubernetes.io/service-name": "dcgm"}},
            "addressType": "FQDN",
            "ports": [{"name": "metrics", "port": exporter.address.port()}],
            "endpoints": [{"addresses": [exporter.address.ip()], "nodeName": node}],
        });
        self.exporters.api.create(&self.exporters.path(DISCOVERY, "endpointslices"), slice).await;
    }

    pub async fn set_exporter_ready(&self, pod: &str, ready: bool) {
        let path = self.exporters.path(DISCOVERY, &format!("endpointslices/{pod}"));
        let mut endpoints = self.exporters.api.get(&path).await["endpoints"].take();
        endpoints[0]["conditions"] = json!({"ready": ready});
        self.exporters.api.patch(&path, json!({"endpoints": endpoints})).await;
    }

    pub async fn gateway(&self, rule: &str) -> Gateway {
        let source = "endpointSelector: kubernetes.io/service-name=dcgm, interval: 20ms";
        let namespace = &self.exporters.name;
        self.gateway_with(&format!("customUsageMetrics: [{{namespace: {namespace}, {source}, metrics: [{rule}]}}]"))
            .await
    }

    pub async fn gateway_with(&self, config: &str) -> Gateway {
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, config).unwrap();
        let flags = [
            "--endpoint-selector=app=server".into(),
            format!("--endpoint-target-ports={}", self.pods[0].address.port()),
            format!("--pool-namespace={}", self.pool.name),
            format!("--config={}", file.path().display()),
        ];
        Gateway::builder().env("KUBECONFIG", &self.kubeconfig).serve(flags).start().await
    }

    /// Waits until these are the values of `a` and `b`.
    pub async fn shows(&self, gateway: &Gateway, expected: [Value; 2]) {
        let custom = async |pod: usize| gateway.endpoint(self.pods[pod].address).await["custom"].take();
        until(&format!("the values {expected:?}"), async || [custom(0).await, custom(1).await] == expected).await;
    }
}
