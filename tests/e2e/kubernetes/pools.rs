//! InferencePools.

use serde_json::json;
use usher_harness::{MockPod, control_plane::ControlPlane, free_address, until};

use crate::{
    observed::Observed as _,
    site::{APP, Site},
};

#[tokio::test]
async fn a_pool_is_followed_from_before_its_crd_to_its_deletion() {
    let plane = &ControlPlane::start().await;
    let site = Site::new(plane, "pools", 2).await;
    let (pods, [first, canary]) = (&site.namespace, site.addresses[..].try_into().unwrap());
    let second_port = MockPod::at((first.ip(), free_address().port()).into());
    let second = second_port.address;
    site.add(0).await;
    pods.ready_pod("canary", "canary", canary.ip()).await;

    let gateway = site.gateway().serve(["--pool-name=main"]).start().await;
    gateway.reports("install its CustomResourceDefinition").await;
    plane.install_pool_crd().await;
    pods.create_pool("other", "canary", &[canary.port()]).await;
    gateway.reports("InferencePool pools/main does not exist").await;
    gateway.routes_to(&[]).await;
    assert_eq!(gateway.lines("Kubernetes watch failed").len(), 1);
    assert_eq!(gateway.lines("finding endpoints failed").len(), 1);

    let pool = pods.create_pool("main", APP, &[first.port()]).await;
    let status = plane.get(&pool).await["status"].clone();
    gateway.routes_to(&[first]).await;
    assert_eq!(gateway.problem().await, None);

    let ports = json!([{"number": first.port()}, {"number": second.port()}]);
    plane.patch(&pool, json!({"spec": {"targetPorts": ports}})).await;
    gateway.routes_to(&[first, second]).await;
    for (annotation, active) in [("inference.networking.k8s.io/active-ports", second), ("llm-d.ai/active-ports", first)]
    {
        pods.patch_metadata("p0", json!({"annotations": {annotation: active.port().to_string()}})).await;
        gateway.routes_to(&[active]).await;
    }
    assert!(gateway.endpoint(second).await["reason"].as_str().unwrap().contains("active-ports"));

    let spec = json!({"selector": {"matchLabels": {"app": "canary"}}, "targetPorts": [{"number": canary.port()}]});
    plane.patch(&pool, json!({"spec": spec})).await;
    until("the new selector to apply", async || {
        let pool = gateway.pool().await;
        assert!(!pool.is_empty(), "the pool was empty between two selectors");
        pool.contains(&canary)
    })
    .await;
    gateway.routes_to(&[canary]).await;

    assert_eq!(plane.get(&pool).await["status"], status);
    plane.delete(&pool).await;
    gateway.reports("does not exist").await;
    gateway.routes_to(&[]).await;
    assert_eq!(gateway.lines("finding endpoints failed").len(), 2);
}

#[tokio::test]
async fn the_experimental_group_is_followed_too() {
    let plane = &ControlPlane::start().await;
    const API: &str = "inference.networking.x-k8s.io/v1alpha2";
    let site = Site::new(plane, "old-pools", 1).await;
    site.add(0).await;
    plane.install_crd(API, "InferencePool").await;
    let spec = json!({"selector": {"app": APP}, "targetPortNumber": site.addresses[0].port()});
    let pool = json!({"apiVersion": API, "kind": "InferencePool", "metadata": {"name": "main"}, "spec": spec});
    plane.create(&site.namespace.path(API, "inferencepools"), pool).await;
    let flags = ["--pool-name=main", "--pool-group=inference.networking.x-k8s.io"];
    site.gateway().serve(flags).start().await.routes_to(&site.addresses).await;
}
