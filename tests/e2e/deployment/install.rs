//! From `helm install` to a served request.

use std::fs;

use http::Method;
use rustix::process::{Pid, kill_process};
use serde_json::json;
use usher::{Client, Trust};
use usher_harness::{
    MockPod, chat,
    client::{self, CHAT, full},
    control_plane::{ControlPlane, Namespace, pod_addresses},
    get,
    mock::{LAST_CHUNK, SCRIPT_HEADER},
    process::Signal,
    until,
};

use crate::{
    chart::output,
    kubelet::Pod,
    release::{apply, install, restricted},
};

/// An API server takes seconds to start, so these share one.
#[tokio::test(flavor = "multi_thread")]
async fn the_chart_installs_and_serves() {
    let plane = ControlPlane::start().await;
    for_a_selector(&plane).await;
    for_an_inference_pool_with_every_option(&plane).await;
    crate::picker::with_rewrites_and_shared_state(&plane).await;
    apply(&plane, &restricted(&plane, "usher").await, "deploy/manifests.yaml");
}

pub async fn model_server(namespace: &Namespace) -> MockPod {
    let server = MockPod::at(pod_addresses(1)[0]);
    namespace.ready_pod("vllm-0", "vllm", server.address.ip()).await;
    server
}

async fn for_a_selector(plane: &ControlPlane) {
    let namespace = restricted(plane, "selector").await;
    let server = MockPod::at(pod_addresses(1)[0]);
    let pool = json!({"selector": "app in (vllm, sglang)", "ports": [server.address.port()]});
    install(plane, &namespace, json!({"pool": pool, "drain": {"graceSeconds": 1}}));
    let mut pod = Pod::start(plane, &namespace, "usher").await;
    let gateway = pod.port("http");

    // An empty list is a list.
    pod.ready().await;
    let status = async |path| client::send(gateway, client::request(Method::POST, path, &[], full("{}"))).await.status;
    assert_eq!(status(CHAT).await, 503);
    namespace.ready_pod("vllm-0", "vllm", server.address.ip()).await;
    until("a request to be served", async || status(CHAT).await == 200).await;

    assert_eq!(get(pod.address(9091), "/debug/config").await.json()["queueMaxBytes"], 256 << 20);

    for path in ["/v1/responses/resp_1", "/v1/responses/resp_1/cancel", "/v1/realtime?model=m"] {
        assert_eq!(status(path).await, 200, "{path}");
    }
    let served = server.received();
    for path in ["/pause", "/metrics", "/v1/load_lora_adapter", "/v1/models/../load_lora_adapter"] {
        assert_eq!(status(path).await, 404, "{path}");
    }
    assert_eq!(server.received(), served);
    assert!(get(pod.port("envoy-health"), "/stats/prometheus").await.text().contains("envoy_http_downstream_rq_total"));

    let events = namespace.path("v1", &format!("events?fieldSelector=involvedObject.uid={}", pod.uid));
    until("an Event", async || plane.get(&events).await.to_string().contains("from 0 to 1; added selector/vllm-0"))
        .await;

    // The sidecar crashes. Its container does not, so the pod stays in its Service.
    let supervisor = pod.container("usher").id();
    let child = fs::read_to_string(format!("/proc/{supervisor}/task/{supervisor}/children")).unwrap();
    kill_process(Pid::from_raw(child.trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    until("the sidecar to be back", async || {
        assert!(pod.is_ready().await);
        assert_eq!(status(CHAT).await, 200);
        pod.container("usher").log().matches("ready pods changed").count() == 2
    })
    .await;

    // A stream outlasts the listeners, and holds up the end of the pod.
    let mut stream = client::open(gateway, client::post(&chat(["a"]), &[(SCRIPT_HEADER, "stream")])).await.unwrap();
    stream.chunk().await.unwrap();
    let mut hook = pod.pre_stop().await;
    until("the listener to close", async || tokio::net::TcpStream::connect(gateway).await.is_err()).await;
    assert!(hook.is_running() && !pod.is_ready().await);
    server.release();
    let (reply, ()) = tokio::join!(stream.finish(), pod.stop(hook));
    assert!(reply.unwrap().text().ends_with(LAST_CHUNK));

    output(plane.command("helm").args(["uninstall", "usher", "--namespace=selector"])).unwrap();
}

async fn for_an_inference_pool_with_every_option(plane: &ControlPlane) {
    let (namespace, models) = (restricted(plane, "gateway").await, plane.namespace("models").await);
    plane.namespace("exporters").await;
    plane.install_pool_crd().await;
    plane.install_crd("monitoring.coreos.com/v1", "ServiceMonitor").await;
    let server = model_server(&models).await;
    models.create_pool("main", "vllm", &[server.address.port()]).await;

    let identity = rcgen::generate_simple_self_signed(["usher.test".into()]).unwrap();
    let data = json!({"tls.crt": identity.cert.pem(), "tls.key": identity.signing_key.serialize_pem(), "key": "sesame", "filters": "[]"});
    plane.create(&namespace.path("v1", "secrets"), json!({"metadata": {"name": "secrets"}, "stringData": data})).await;
    let marker = json!({
        "name": "marker",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation",
            "mutations": {"request_mutations": [{"append": {"header": {"key": "x-marker", "value": "seen"}}}]},
        },
    });
    let rule =
        json!({"name": "gpu", "prometheusMetricName": "GPU", "prometheusPodNameLabel": "pod", "aggregateType": "Sum"});
    let values = json!({
        "pool": {"name": "main", "namespace": "models"},
        "config": {"customUsageMetrics": [{"namespace": "exporters", "endpointSelector": "app=dcgm", "metrics": [rule]}]},
        "tls": {"secretName": "secrets"},
        "modelServer": {"apiKeySecret": {"name": "secrets", "key": "key"}},
        "httpFilters": [marker],
        "httpFiltersSecret": {"name": "secrets", "key": "filters"},
        "envoyClusters": [{"name": "spare"}],
        "timeouts": {"request": "1h", "firstToken": "10m", "streamIdle": "10m"},
        "retryFailed": true,
        "init": {"extraArgs": ["--pick-timeout=60s"]},
        "autoscaling": {"enabled": true},
        "commonLabels": {"owner": "ml"},
        "service": {"type": "NodePort", "nodePort": 30443, "labels": {"a": "b"}, "spec": {"externalTrafficPolicy": "Local"}},
        "accessLog": true,
        "failClosed": true,
        "serviceMonitor": {"enabled": true},
        "networkPolicy": {"enabled": true, "egress": [{"ports": [{"port": 443}]}], "clients": [{"podSelector": {"matchLabels": {"role": "client"}}}]},
        "envoy": {"resources": {"limits": {"cpu": "1500m"}}},
    });
    // As an upgrade.
    install(plane, &namespace, json!({"pool": {"selector": "app=none"}}));
    install(plane, &namespace, values);
    let mut pod = Pod::start(plane, &namespace, "usher").await;
    pod.ready().await;

    let authority = tempfile::NamedTempFile::new().unwrap();
    fs::write(&authority, identity.cert.pem()).unwrap();
    let trust =
        Trust { ca_file: Some(authority.path().into()), server_name: Some("usher.test".into()), skip_verify: false };
    let (client, url) = (Client::secure(&trust).unwrap(), format!("https://{}{CHAT}", pod.port("https")));
    until("a request to be served", async || client.post(&url, chat(["a"]).to_string()).await.is_ok()).await;
    assert_eq!(server.state().requests.last().unwrap().headers()["x-marker"], "seen");
    pod.container("envoy").logs(r#""pod":"models/vllm-0""#).await;
    assert_eq!(get(pod.address(9901), "/server_info").await.json()["command_line_options"]["concurrency"], 2);

    pod.container("usher").logs("ready pods changed").await;
    assert!(!pod.container("usher").log().contains("missing Kubernetes rights"));
}
