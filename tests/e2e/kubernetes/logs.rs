//! What is said about the pool, and what is not.

use std::time::Instant;

use serde_json::{Value, json};
use usher_harness::{
    chat,
    control_plane::{ControlPlane, pod_addresses},
    eventually, until,
};

use crate::{
    observed::Observed as _,
    site::{APP, Site},
};

const CHANGED: &str = "ready pods changed";

#[tokio::test]
async fn a_steady_pool_logs_nothing() {
    let plane = &ControlPlane::start().await;
    let site = Site::new(plane, "steady", 1).await;
    site.add(0).await;
    let gateway = site.selecting().serve(["--log-level=debug"]).start().await;
    gateway.sidecar.logs(CHANGED).await;
    gateway.routes_to(&site.addresses).await;
    let about_the_pool = || {
        let log = gateway.sidecar.log();
        log.lines().filter(|line| ["Kubernetes", "pods", "endpoints"].iter().any(|word| line.contains(word))).count()
    };
    let before = about_the_pool();

    // Forty scrapes outlast a watch, which is then renewed. Meanwhile the pod changes in ways that do not matter.
    for scrapes in (4..=40).step_by(4) {
        site.namespace.patch_metadata("p0", json!({"annotations": {"turn": scrapes.to_string()}})).await;
        gateway.post(&chat(["hello"])).await.pod();
        until("more scrapes", async || site.servers[0].state().scrapes >= scrapes).await;
    }
    assert_eq!(about_the_pool(), before);
}

#[tokio::test]
async fn no_exclusion_is_silent() {
    let plane = &ControlPlane::start().await;
    let site = Site::new(plane, "exclusion", 1).await;
    let gateway = site.selecting().start().await;
    gateway.reports("no pod in namespace exclusion matches app=model").await;
    assert_eq!(gateway.lines("finding endpoints failed").len(), 1);
    drop(gateway);

    let gateway = site.gateway().serve(["--endpoint-selector=app==(", "--endpoint-target-ports=1"]).launch().await;
    gateway.reports("unable to parse requirement").await;
    assert_eq!(gateway.lines("Kubernetes watch failed").len(), 1);
    drop(gateway);

    site.namespace.create_pod("no-ip", APP).await;
    site.add(0).await;
    site.namespace.set_ready("p0", false).await;
    let wrong_port = pod_addresses(1)[0].ip();
    site.namespace.ready_pod("wrong-port", APP, wrong_port).await;
    let gateway = site.selecting().start().await;
    let row = async |name: &str| gateway.endpoints().await.into_iter().find(|row| row["name"] == name).unwrap();
    assert_eq!(row("exclusion/no-ip").await["reason"], "the pod has no IP address");
    assert_eq!(row("exclusion/p0").await["reason"], "the pod is not ready");
    until("the wrong port to be explained", async || row("exclusion/wrong-port").await.to_string().contains("refused"))
        .await;

    gateway.sidecar.logs(CHANGED).await;
    gateway.sidecar.logs("refused").await;
    let [line] = &gateway.lines(CHANGED)[..] else { panic!("not one line") };
    assert_eq!(line["excluded"], "exclusion/no-ip (the pod has no IP address), exclusion/p0 (the pod is not ready)");
    assert_eq!(gateway.sidecar.log().lines().filter(|line| line.contains("refused")).count(), 1);
}

#[tokio::test]
async fn a_rollout_of_100_pods_takes_a_few_lines_and_events() {
    let plane = &ControlPlane::start().await;
    let mut site = Site::new(plane, "rollout", 200).await;
    site.kubeconfig = plane.kubeconfig_of("rollout", "default").await;
    let rules = json!([
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
    ]);
    site.namespace.grant("default", "usher", rules).await;
    for index in 0..100 {
        site.add(index).await;
    }
    let gateway = site.selecting().env("POD_NAME", "gateway-0").env("POD_UID", "its-uid");
    let gateway = gateway.serve(["--refresh-metrics-interval=1m"]).start().await;

    // As `kubectl describe` asks for them.
    let events =
        site.namespace.path("v1", "events?fieldSelector=involvedObject.name=gateway-0,involvedObject.uid=its-uid");
    let events = async || plane.get(&events).await["items"].as_array().unwrap().clone();
    let event: Value = eventually("an Event", async || events().await.pop()).await;
    assert!(event["message"].as_str().unwrap().starts_with("Ready pods went from 0 to 100; added rollout/p0, "));
    let first = &gateway.lines(CHANGED)[0];
    assert_eq!((&first["from"], &first["to"]), (&json!(0), &json!(100)));
    assert!(first["added"].as_str().unwrap().ends_with(" and 90 more"));

    let started = Instant::now();
    for index in 0..100 {
        site.add(100 + index).await;
        site.namespace.delete_pod(&format!("p{index}")).await;
    }
    gateway.routes_to(&site.addresses[100..]).await;
    until("the rollout to be logged", async || gateway.lines(CHANGED).len() > 1).await;
    let few = 5 + started.elapsed().as_secs() as usize / 300;
    assert!(gateway.lines(CHANGED).len() <= few && events().await.len() <= few);
}

#[tokio::test]
async fn a_role_without_the_right_to_events_is_no_fault() {
    let plane = &ControlPlane::start().await;
    let mut site = Site::new(plane, "no-events", 1).await;
    site.kubeconfig = plane.kubeconfig_of("no-events", "default").await;
    let rules = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}]);
    site.namespace.grant("default", "usher", rules).await;
    let mut gateway = site.selecting().env("POD_NAME", "gateway-0").start().await;
    site.add(0).await;
    gateway.routes_to(&site.addresses).await;

    let was_refused = async || {
        let page = plane.command("kubectl").args(["get", "--raw", "/metrics"]).output().unwrap().stdout;
        String::from_utf8(page).unwrap().contains(r#"authorization_attempts_total{result="no-opinion"}"#)
    };
    until("the Event to be refused", was_refused).await;
    gateway.post(&chat(["hello"])).await.pod();
    gateway.sidecar.kill();
    assert!(!gateway.sidecar.log().contains("Events"), "{}", gateway.sidecar.log());
}
