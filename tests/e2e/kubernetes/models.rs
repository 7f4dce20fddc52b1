//! Two models in two namespaces behind one gateway, each scaled by itself.

use futures::future::join_all;
use serde_json::json;
use usher_harness::{client, control_plane::ControlPlane, gateway::CONFIG_FILE, mock::SCRIPT_HEADER, until};

use crate::{
    observed::Observed as _,
    site::{APP, Site},
};

#[tokio::test]
async fn one_model_scales_to_zero_and_back_while_the_other_is_saturated() {
    let plane = &ControlPlane::start().await;
    let (big, small) = (Site::new(plane, "big", 1).await, Site::new(plane, "small", 2).await);
    for site in [&big, &small] {
        site.servers.iter().for_each(|server| server.state().models = Some(vec![site.namespace.name.clone()]));
        site.add(0).await;
    }
    plane.install_pool_crd().await;
    small.namespace.create_pool("main", APP, &[small.addresses[0].port()]).await;
    let busy = &big.servers[0];
    busy.state().is_overloaded = true;
    let pools = json!({"pools": [
        {"selector": format!("app={APP}"), "ports": [busy.address.port()]},
        {"name": "main", "namespace": "small"},
    ]});
    let flags =
        ["--empty-pool-wait=10m", "--metrics-staleness-threshold=1h", "--refresh-prometheus-metrics-interval=50ms"];
    let gateway = big.gateway().config(pools).serve(flags).start().await.knows_models().await;
    until("the queue to be seen to last", async || busy.state().scrapes > 3).await;

    let send = |model: &str, script: &str| {
        let request = client::post(&json!({"model": model, "prompt": "Hi"}), &[(SCRIPT_HEADER, script)]);
        tokio::spawn(client::send(gateway.listen, request))
    };
    let shows = async |model: &str, expected: [f64; 3]| {
        let label = format!("model=\"{model}\"");
        let names = ["ready_pods", "in_flight_requests", "queue_requests"].map(|name| format!("usher_model_{name}"));
        let gauges = async || join_all(names.iter().map(async |name| gateway.metric_of(name, &[&label]).await)).await;
        until(&format!("{model} to show {expected:?}"), async || gauges().await == expected).await;
    };
    let saturation = async |model| gateway.metric_of("usher_model_saturation_ratio", &[model]).await;

    let held: Vec<_> = (0..10).map(|_| send("big", "headers")).collect();
    shows("big", [1.0, 1.0, 9.0]).await;
    assert_eq!(send("small", "").await.unwrap().pod(), small.addresses[0]);
    until("each its own saturation", async || saturation("big").await >= 1.0 && saturation("small").await < 0.1).await;

    small.namespace.delete_pod("p0").await;
    shows("small", [0.0, 0.0, 0.0]).await;
    let waiting: Vec<_> = (0..5).map(|_| send("small", "")).collect();
    shows("small", [0.0, 0.0, 5.0]).await;
    small.add(1).await;
    for reply in join_all(waiting).await {
        assert_eq!(reply.unwrap().pod(), small.addresses[1]);
    }
    shows("small", [1.0, 0.0, 0.0]).await;
    shows("big", [1.0, 1.0, 9.0]).await;

    busy.state().is_overloaded = false;
    until("the rest to be sent", async || busy.received() == 10).await;
    busy.release();
    assert!(join_all(held).await.into_iter().all(|reply| reply.unwrap().pod() == busy.address));
    assert_eq!(gateway.failed_open().await, 0);
}

#[tokio::test]
async fn a_new_pool_that_cannot_be_listed_does_not_freeze_the_old_one() {
    let plane = &ControlPlane::start().await;
    let mut site = Site::new(plane, "allowed", 2).await;
    site.kubeconfig = plane.kubeconfig_of("allowed", "default").await;
    let rules = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}]);
    site.namespace.grant("default", "usher", rules).await;
    site.add(0).await;
    let pool = |namespace| json!({"selector": format!("app={APP}"), "ports": [site.addresses[0].port()], "namespace": namespace});
    let gateway = site.gateway().config(json!({"pools": [pool("allowed")]})).start().await;

    let edited = json!({"pools": [pool("allowed"), pool("forbidden")]});
    std::fs::write(gateway.dir.path().join(CONFIG_FILE), edited.to_string()).unwrap();
    gateway.sidecar.logs("config reloaded").await;
    site.add(1).await;
    site.namespace.delete_pod("p0").await;
    gateway.routes_to(&site.addresses[1..]).await;
}
