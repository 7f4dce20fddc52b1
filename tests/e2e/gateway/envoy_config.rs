//! What `usher init` writes, and the snippets for an Envoy of the user's own.

use std::{fs, path::Path, process::Command};

use http::Method;
use usher_harness::{
    Gateway, MockPod, Process, chat,
    client::{self, full, request},
    free_address, gateway, get, root, tool, until, usher,
};

use crate::was_picked;

fn init(dir: &Path, flags: &[String]) {
    let output = usher().arg("init").arg("--dir").arg(dir).args(flags).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn validate(config: &Path) {
    let output = Command::new(tool("envoy")).args(["--mode", "validate", "-c"]).arg(config).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_configuration_is_valid_in_a_folder_of_any_name() {
    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path().join("a \"b\": {c} #é'");
    init(&dir, &["--listen=[::]:8080".into(), "--access-log".into(), "--fail-closed".into()]);
    validate(&dir.join("envoy.yaml"));
}

#[tokio::test]
async fn a_bad_filter_configuration_fails_at_load_and_names_the_field() {
    let dir = tempfile::tempdir().unwrap();
    init(dir.path(), &["--listen", "--envoy-admin"].map(|flag| format!("{flag}={}", free_address())));
    let filter = dir.path().join("filter.yaml");
    fs::write(&filter, fs::read_to_string(&filter).unwrap().replace(": 1000,", r#": "soon","#)).unwrap();
    let envoy = gateway::envoy(&dir.path().join("envoy.yaml"), 1);
    envoy.logs("usher: bad filter configuration: timeout_ms").await;
}

#[tokio::test]
async fn only_the_listed_paths_are_forwarded() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::builder().pods(&pods).init(["--path=/v1/completions,/v1/files/*"]).start().await;
    let status = async |path| gateway.send(request(Method::POST, path, &[], full("{}"))).await.status;
    for path in ["/v1/completions", "/v1/completions?a=b", "/v1/files/org%2Fx.1?a=.."] {
        assert_eq!(status(path).await, 200, "{path}");
    }
    for path in [
        "/pause",
        "/v1/completionsx",
        "/v1/completions/x",
        "/v1/files/../../pause",
        "/v1/files/%2e%2e/%2E%2E/pause",
        "/v1/files/..%2f..%2fpause",
        "/v1/files/%2e.%5Cpause",
        "/v1/files/..;/pause",
    ] {
        assert_eq!(status(path).await, 404, "{path}");
    }
    assert_eq!(pods[0].received(), 3);
    assert_eq!(get(gateway.listen, "/pause").await.json()["error"]["code"], "path_not_allowed");
}

#[tokio::test]
async fn the_snippets_make_a_working_gateway_of_another_configuration() {
    let (dir, pod) = (tempfile::tempdir().unwrap(), MockPod::start());
    let (listen, metrics) = (free_address(), free_address());
    init(dir.path(), &["--pick-timeout=60s".into(), format!("--envoy-admin={}", free_address())]);
    let snippet = |name: &str| -> serde_json::Value {
        let text = fs::read_to_string(root().join("envoy/snippets").join(name)).unwrap();
        serde_saphyr::from_str(&text.replace("/run/usher", dir.path().to_str().unwrap())).unwrap()
    };
    let mut manager = snippet("connection-manager.yaml");
    manager["@type"] =
        "type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager".into();
    manager["stat_prefix"] = "mine".into();
    manager["route_config"] =
        serde_json::json!({"virtual_hosts": [{"name": "mine", "domains": ["*"], "routes": snippet("routes.yaml")}]});
    let config = serde_json::json!({
        "node": {"id": "mine", "cluster": "mine"},
        "static_resources": {
            "listeners": [{
                "address": {"socket_address": {"address": listen.ip(), "port_value": listen.port()}},
                "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
            }],
            "clusters": snippet("clusters.yaml"),
        },
    });
    let path = dir.path().join("mine.json");
    fs::write(&path, config.to_string()).unwrap();
    validate(&path);

    let flags = [("endpoints", pod.address), ("metrics-listen", metrics), ("debug-listen", free_address())];
    let flags = flags.map(|(flag, address)| format!("--{flag}={address}"));
    let mut sidecar = Process::spawn("sidecar", usher().arg("serve").arg("--dir").arg(dir.path()).args(flags));
    sidecar.listens_on(metrics).await;
    until("readiness", async || get(metrics, "/readyz").await.status == 200).await;
    let mut envoy = gateway::envoy(&path, 1);
    envoy.listens_on(listen).await;
    client::send(listen, client::post(&chat(["a"]), &[])).await.pod();
    assert!(pod.state().requests.iter().all(was_picked));
}
