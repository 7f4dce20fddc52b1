//! The chart's picker-only mode, behind an Envoy that stands for the user's gateway.

use serde_json::json;
use usher_harness::{chat, control_plane::ControlPlane, extproc::Host, until, valkey::Valkey};

use crate::{
    install::model_server,
    kubelet::Pod,
    release::{install, restricted},
};

pub async fn with_rewrites_and_shared_state(plane: &ControlPlane) {
    const API: &str = "llm-d.ai/v1alpha2";
    let namespace = restricted(plane, "picker").await;
    let server = model_server(&namespace).await;
    namespace.create_pool("main", "vllm", &[server.address.port()]).await;
    plane.install_crd(API, "InferenceModelRewrite").await;
    let spec = json!({"poolRef": {"name": "main"}, "rules": [{"targets": [{"modelRewrite": "rewritten"}]}]});
    let rewrite =
        json!({"apiVersion": API, "kind": "InferenceModelRewrite", "metadata": {"name": "all"}, "spec": spec});
    plane.create(&namespace.path(API, "inferencemodelrewrites"), rewrite).await;

    let store = Valkey::start_with_tls().await;
    let data = json!({"url": store.url(), "authority": std::fs::read_to_string(store.ca_file()).unwrap()});
    plane.create(&namespace.path("v1", "secrets"), json!({"metadata": {"name": "store"}, "stringData": data})).await;
    let values = json!({
        "mode": "picker",
        "pool": {"name": "main"},
        "state": {"urlSecret": {"name": "store"}, "caSecret": {"name": "store", "key": "authority"}},
        "usher": {"extraArgs": ["--log-level=debug"]},
    });
    install(plane, &namespace, values);
    let mut pod = Pod::start(plane, &namespace, "usher").await;
    pod.ready().await;

    // What the pool's `endpointPickerRef` names.
    let service = plane.get(&namespace.path("v1", "services/usher")).await;
    let port = &service["spec"]["ports"][0];
    assert_eq!(port["port"], 9002);
    let gateway = Host { tls: true, ..Host::default() }.start(pod.port(port["targetPort"].as_str().unwrap())).await;
    until("the rewrite to apply", async || {
        assert_eq!(gateway.post(&chat(["hello"])).await.pod(), server.address);
        String::from_utf8_lossy(server.state().requests.last().unwrap().body()).contains("rewritten")
    })
    .await;
    pod.container("usher").logs("caught up with the other replicas").await;
    assert!(!pod.container("usher").log().contains("missing Kubernetes rights"));
    pod.terminate().await;
}
