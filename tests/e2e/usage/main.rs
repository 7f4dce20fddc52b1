//! Custom usage metrics, from real EndpointSlices on a real API server to where a request goes.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod scene;

use scene::{Scene, sample};
use serde_json::json;
use usher_harness::{
    chat,
    control_plane::ControlPlane,
    get,
    pages::{Pages, Reply},
    until,
};

const UTIL: &str = "DCGM_FI_DEV_GPU_UTIL";
const GPU: &str = "{name: gpu, prometheusMetricName: DCGM_FI_DEV_GPU_UTIL, aggregateType: Sum}";

#[tokio::test]
async fn usage_is_read_from_the_exporters_of_a_cluster() {
    let plane = ControlPlane::start().await;
    dcgms_samples_become_values_of_the_right_pods(&plane).await;
    only_ready_exporters_on_the_pools_nodes_are_scraped(&plane).await;
    a_failing_exporter_makes_only_its_own_values_unknown(&plane).await;
    a_ceiling_moves_requests(&plane).await;
    a_source_that_gives_nothing_says_why(&plane).await;
}

async fn dcgms_samples_become_values_of_the_right_pods(plane: &ControlPlane) {
    let scene = Scene::new(plane, "llm").await;
    let mig =
        |id, value| sample("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "llm/b", &format!(r#"gpu="0",GPU_I_ID="{id}""#), value);
    let two_gpus = [
        sample(UTIL, "llm/a", r#"gpu="0""#, "17"),
        sample(UTIL, "llm/a", r#"gpu="1""#, "40"),
        sample(UTIL, "staging/a", r#"gpu="2""#, "99"),
        sample(UTIL, "/", r#"gpu="3""#, "99"),
        sample("DCGM_FI_DEV_MEMORY_TEMP", "llm/a", r#"gpu="0""#, "9223372036854775794"),
        sample("DCGM_FI_DEV_MEMORY_TEMP", "llm/a", r#"gpu="1""#, "61"),
    ];
    let split = [
        mig(1, "0.250000"),
        mig(2, "0.750000"),
        sample("DCGM_FI_DEV_MEMORY_TEMP", "llm/b", r#"gpu="0""#, "2147483634"),
    ];
    let (a, b) = (Pages::serving(two_gpus.concat()).await, Pages::serving(split.concat()).await);
    scene.expose("a", &a, "node-a").await;
    scene.expose("a-again", &a, "node-a").await;
    scene.expose("b", &b, "node-b").await;

    let armada = "
        metric:
          exposeQueueUsageMetrics: true
          customUsageMetrics:
            - namespace: llm-gpu
              endpointSelectorLabelName: kubernetes.io/service-name
              endpointSelectorLabelValue: dcgm
              metrics:
                - name: gpu
                  prometheusMetricName: DCGM_FI_DEV_GPU_UTIL
                  prometheusPodNameLabel: pod
                  aggregateType: Sum
                  multiplier: 0.01
                - {name: gpu, prometheusMetricName: DCGM_FI_PROF_GR_ENGINE_ACTIVE, aggregateType: Mean}
                - {name: memory-celsius, prometheusMetricName: DCGM_FI_DEV_MEMORY_TEMP, aggregateType: Max}";
    let gateway = scene.gateway_with(armada).await;
    let expected = [json!({"gpu": 0.57, "memory-celsius": 61.0}), json!({"gpu": 0.5, "memory-celsius": null})];
    scene.shows(&gateway, expected).await;
    until("a gauge for each known value, and no other", async || {
        let page = get(gateway.metrics, "/metrics").await.body;
        let gauges = usher_promtext::samples_named(&page, |name| name == b"usher_endpoint_custom_usage");
        gauges.map(|gauge| gauge.value).eq([0.57, 61.0, 0.5])
    })
    .await;
}

async fn only_ready_exporters_on_the_pools_nodes_are_scraped(plane: &ControlPlane) {
    let scene = Scene::new(plane, "nodes").await;
    let (a, b, c) = (scene.exporter("a", "1").await, scene.exporter("b", "2").await, scene.exporter("c", "3").await);
    scene.set_exporter_ready("b", false).await;
    let gateway = scene.gateway(GPU).await;
    scene.shows(&gateway, [json!({"gpu": 1.0}), json!({"gpu": null})]).await;
    a.asked("/metrics", 3).await;
    assert_eq!((b.connections(), c.connections()), (0, 0));

    scene.set_exporter_ready("a", false).await;
    scene.set_exporter_ready("b", true).await;
    scene.shows(&gateway, [json!({"gpu": null}), json!({"gpu": 2.0})]).await;
    scene.pool.create_pod_on("c", "server", "node-c").await;
    c.asked("/metrics", 1).await;
}

async fn a_failing_exporter_makes_only_its_own_values_unknown(plane: &ControlPlane) {
    let scene = Scene::new(plane, "outage").await;
    let (a, b) = (scene.exporter("a", "1").await, scene.exporter("b", "2").await);
    let gateway = scene.gateway(GPU).await;
    scene.shows(&gateway, [json!({"gpu": 1.0}), json!({"gpu": 2.0})]).await;

    a.set("/metrics", Reply::Status(500));
    a.asked("/metrics", 10).await;
    scene.shows(&gateway, [json!({"gpu": null}), json!({"gpu": 2.0})]).await;
    a.set("/metrics", Reply::Hang);
    a.asked("/metrics", 1).await;
    b.set("/metrics", scene.page("b", "3"));
    scene.shows(&gateway, [json!({"gpu": null}), json!({"gpu": 3.0})]).await;

    let address = a.address;
    a.stop().await;
    let _a = Pages::at(address, None, scene.page("a", "4")).await;
    scene.shows(&gateway, [json!({"gpu": 4.0}), json!({"gpu": 3.0})]).await;
    let log = gateway.sidecar.log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("usage")).collect();
    assert!(matches!(lines[..], [failed, recovered] if failed.contains("node-a") && recovered.contains("recovered")));
}

async fn a_ceiling_moves_requests(plane: &ControlPlane) {
    let scene = Scene::new(plane, "ceiling").await;
    let exporters = [scene.exporter("a", "90").await, scene.exporter("b", "90").await];
    let gateway = scene.gateway(&GPU.replace('}', ", ceiling: 90}")).await;
    scene.shows(&gateway, [json!({"gpu": 90.0}), json!({"gpu": 90.0})]).await;

    // Its cached prefix would keep this conversation on one pod.
    let conversation = chat(["a long system prompt ".repeat(2000)]);
    let served = async || gateway.post(&conversation).await.pod();
    let home = served().await;
    let (hot, cool) = if home == scene.pods[0].address { (0, 1) } else { (1, 0) };
    let report = |pod: usize, value| exporters[pod].set("/metrics", scene.page(["a", "b"][pod], value));
    report(hot, "91");
    until("the value to rise", async || gateway.endpoint(home).await["custom"]["gpu"] == 91.0).await;
    until("the conversation to move", async || served().await == scene.pods[cool].address).await;
    for n in 0..20 {
        assert_eq!(gateway.post(&chat([format!("{n}")])).await.pod(), scene.pods[cool].address);
    }

    report(cool, "91");
    scene.shows(&gateway, [json!({"gpu": 91.0}), json!({"gpu": 91.0})]).await;
    assert_eq!(gateway.post(&conversation).await.status, 200, "with every pod over, none is avoided");
    exporters[hot].set("/metrics", Reply::Status(500));
    until("unknown to count as under the ceiling", async || served().await == home).await;
}

async fn a_source_that_gives_nothing_says_why(plane: &ControlPlane) {
    let scene = Scene::new(plane, "barren").await;
    let gateway = scene.gateway(GPU).await;
    gateway.sidecar.logs("no ready exporter is on a node of the pool").await;
    let _a = scene.exporter("a", "1").await;
    gateway.sidecar.logs("finding usage metrics recovered").await;

    let gateway = scene.gateway(&GPU.replace('}', ", prometheusPodNameLabel: exported_pod}")).await;
    gateway.sidecar.logs("no sample names a pod of the pool").await;

    let source = format!("customUsageMetrics: [{{namespace: default, endpointSelector: app, metrics: [{GPU}]}}]");
    let gateway = scene.gateway_with(&source).await;
    gateway.sidecar.logs("missing Kubernetes rights").await;
    scene.shows(&gateway, [json!({"gpu": null}), json!({"gpu": null})]).await;
    assert_eq!(gateway.post(&chat(["hello"])).await.status, 200);
}
