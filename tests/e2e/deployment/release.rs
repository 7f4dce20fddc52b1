//! A Helm release in a real API server.

use serde_json::{Value, json};
use usher_harness::{
    control_plane::{ControlPlane, Namespace},
    root,
};

use crate::chart::{output, values_file};

/// A namespace that enforces the restricted Pod Security level, and warns of a workload that would break it.
pub async fn restricted(plane: &ControlPlane, name: &str) -> Namespace {
    let namespace = plane.namespace(name).await;
    let labels = json!({
        "pod-security.kubernetes.io/enforce": "restricted",
        "pod-security.kubernetes.io/warn": "restricted",
    });
    plane.patch(&format!("/api/v1/namespaces/{name}"), json!({"metadata": {"labels": labels}})).await;

    let lax = json!({"metadata": {"name": "lax"}, "spec": {"containers": [{"name": "a", "image": "none"}]}});
    let pods = namespace.path("v1", "pods?dryRun=All");
    let refused = async || plane.send("POST", &pods, Some(&lax)).await.unwrap().1.to_string().contains("PodSecurity");
    usher_harness::until("the level to be enforced", refused).await;
    namespace
}

/// Installs or upgrades the release `usher`.
pub fn install(plane: &ControlPlane, namespace: &Namespace, values: Value) {
    install_from("deploy/chart", &[], plane, namespace, values);
}

pub fn install_from(chart: &str, flags: &[&str], plane: &ControlPlane, namespace: &Namespace, values: Value) {
    let (values, mut helm) = (values_file(values), plane.command("helm"));
    helm.args(["upgrade", "--install", "usher", "--namespace", &namespace.name]).arg(root().join(chart)).args(flags);
    output(helm.arg("--values").arg(values.path())).unwrap();
}

/// Applies a file of the checkout, in which a field that the API server does not know is an error.
pub fn apply(plane: &ControlPlane, namespace: &Namespace, file: &str) {
    let mut kubectl = plane.command("kubectl");
    kubectl.args(["apply", "--validate=strict", "--warnings-as-errors", "--namespace", &namespace.name, "--filename"]);
    output(kubectl.arg(root().join(file))).unwrap();
}
