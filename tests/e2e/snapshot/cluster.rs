//! The Kubernetes components, on a real control plane.

use std::{net::SocketAddr, process::Command};

use serde_json::json;
use usher_harness::{
    control_plane::{ControlPlane, Namespace},
    free_address,
    pages::{Pages, certify},
    tool, until,
};

use crate::{Snapshot, assert_failed, keys};

#[tokio::test]
async fn the_control_plane_is_taken_with_the_users_kubeconfig() {
    let plane = ControlPlane::start().await;
    components_are_taken_directly_and_one_may_be_down(&plane).await;
    what_cannot_be_found_or_proxied_says_what_to_do(&plane).await;
    missing_rights_are_named(&plane).await;
}

async fn components_are_taken_directly_and_one_may_be_down(plane: &ControlPlane) {
    let ((mut scheduler, scheduler_at), (_manager, manager_at)) =
        tokio::join!(plane.scheduler(), plane.controller_manager("namespace"));
    let flags =
        format!("--kubernetes --scheduler-url https://{scheduler_at} --controller-manager-url https://{manager_at}");
    let kubeconfig = plane.kubeconfig();

    let snapshot = Snapshot::take_with(&kubeconfig, &flags).await;
    let components = &snapshot.whole()["components"];
    assert_eq!(keys(components), ["kube-apiserver", "kube-controller-manager", "kube-scheduler"]);
    for (name, metric) in [
        ("kube-apiserver", "apiserver_request_duration_seconds_bucket"),
        ("kube-controller-manager", "go_goroutines"),
        ("kube-scheduler", "scheduler_pending_pods"),
    ] {
        assert_eq!(components[name]["metrics"][metric][0]["metric"]["__name__"], metric);
    }
    assert!(!snapshot.stdout.contains(plane.token()));

    scheduler.kill();
    let flags = format!("{flags} --format metrics-for-e2e --keep go_gc_duration_seconds");
    let snapshot = Snapshot::take_with(&kubeconfig, &flags).await;
    assert!(!snapshot.succeeded && snapshot.stderr.contains("kube-scheduler"));
    let file = snapshot.json();
    for key in ["APIServerMetrics", "ControllerManagerMetrics"] {
        assert_eq!(
            keys(&file[key]),
            ["go_gc_duration_seconds", "go_gc_duration_seconds_count", "go_gc_duration_seconds_sum"]
        );
    }
    assert!(file["SchedulerMetrics"].is_null());
    assert_eq!(file["Errors"], json!({"kube-scheduler": "connection refused"}));
}

async fn what_cannot_be_found_or_proxied_says_what_to_do(plane: &ControlPlane) {
    // The API server will not proxy to a loopback address.
    let address = free_address();
    system(plane).await.ready_pod("kube-scheduler-node-0", "scheduler", address.ip()).await;
    create_node(plane, "node-0", address).await;
    let snapshot = Snapshot::take_with(&plane.kubeconfig(), "--kubernetes scheduler,controller-manager,kubelets").await;
    let components = &snapshot.json()["components"];
    assert_failed(
        &components["kube-scheduler/node-0"],
        "address not allowed; forward its port, and give --scheduler-url",
    );
    assert_failed(&components["kube-controller-manager"], "--controller-manager-url");
    assert_failed(&components["kubelet/node-0"], "address not allowed");
}

async fn missing_rights_are_named(plane: &ControlPlane) {
    plane.namespace("guests").await;
    let kubeconfig = plane.kubeconfig_of("guests", "default").await;
    let components = &Snapshot::take_with(&kubeconfig, "--kubernetes api-server,kubelets").await.json()["components"];
    assert_failed(&components["kube-apiserver"], "cannot get path \"/metrics\"");
    assert_failed(&components["kubelet"], "cannot list resource \"nodes\"");
}

#[tokio::test]
async fn without_a_kubeconfig_the_targets_are_still_kept() {
    let pages = Pages::serving("up 1").await;
    let snapshot =
        Snapshot::take(&format!("--kubernetes api-server --target app=http://{}/metrics", pages.address)).await;
    let components = &snapshot.json()["components"];
    assert_failed(&components["kube-apiserver"], "KUBECONFIG");
    assert_eq!(keys(&components["app"]["metrics"]), ["up"]);
}

/// A kubelet needs a container engine, so a page stands in for it, behind the real proxy.
#[tokio::test]
#[ignore = "needs unshare, ip and the right to make a network namespace"]
async fn pods_and_kubelets_are_taken_through_the_proxy() {
    if std::env::var_os("USHER_IN_NAMESPACE").is_none() {
        return run_in_own_network("cluster::pods_and_kubelets_are_taken_through_the_proxy");
    }
    let page =
        "kubelet_pod_start_duration_seconds_bucket{le=\"+Inf\"} 2\nkubelet_pod_start_duration_seconds_sum 3\nother 1";
    let serve = async |address: &str| Pages::at(address.parse().unwrap(), Some(certify("node").1), page).await;
    let (kubelet, scheduler) = (serve("10.244.0.1:10250").await, serve("10.244.0.1:10259").await);
    let plane = ControlPlane::start().await;
    system(&plane).await.ready_pod("kube-scheduler-up", "scheduler", scheduler.address.ip()).await;
    create_node(&plane, "up", kubelet.address).await;
    create_node(&plane, "down", "10.244.0.2:10250".parse().unwrap()).await;

    let flags = "--kubernetes scheduler,kubelets --format metrics-for-e2e";
    let file = Snapshot::take_with(&plane.kubeconfig(), flags).await.json();
    let histogram = ["kubelet_pod_start_duration_seconds_bucket", "kubelet_pod_start_duration_seconds_sum"];
    assert_eq!(keys(&file["KubeletMetrics"]["up"]), histogram);
    assert_eq!(keys(&file["KubeletMetrics"]), ["down", "up"]);
    assert_eq!(keys(&file["Errors"]), ["kubelet/down"]);
    assert_eq!(file["UnmatchedPatterns"].as_array().unwrap().len(), 8);
    assert_eq!(file["SchedulerMetrics"]["other"][0]["value"], json!([0, "1"]));
    assert_eq!(
        scheduler.seen("/metrics").authorization,
        None,
        "the manual says that the proxy passes on no credentials"
    );
}

fn run_in_own_network(test: &str) {
    // Nothing can be downloaded in there.
    for name in ["etcd", "kube-apiserver"] {
        tool(name);
    }
    let script = r#"ip link set lo up && ip address add 10.244.0.1/24 dev lo && exec "$0" --ignored --exact "$1""#;
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "sh", "-c", script]).arg(std::env::current_exe().unwrap()).arg(test);
    let output = command.env("USHER_IN_NAMESPACE", "1").output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}{stderr}");
}

/// `kube-system`, able to take pods.
async fn system(plane: &ControlPlane) -> Namespace {
    let system = Namespace { api: (**plane).clone(), name: "kube-system".into() };
    let (path, account) = (system.path("v1", "serviceaccounts"), json!({"metadata": {"name": "default"}}));
    until("kube-system to exist", async || plane.send("POST", &path, Some(&account)).await.unwrap().0 == 201).await;
    system
}

async fn create_node(plane: &ControlPlane, name: &str, kubelet: SocketAddr) {
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": kubelet.ip()}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.port()}},
    });
    plane.create("/api/v1/nodes", json!({"metadata": {"name": name}, "status": status})).await;
}
