//! Which pods get requests.

use futures::{StreamExt as _, stream};
use serde_json::json;
use usher_harness::{chat, control_plane::ControlPlane, get, mock::LAST_CHUNK, until};

use crate::{
    observed::Observed as _,
    site::{APP, Site},
};

#[tokio::test]
async fn an_ineligible_pod_gets_no_new_requests_and_its_streams_finish() {
    let plane = &ControlPlane::start().await;
    let site = Site::new(plane, "eligibility", 2).await;
    let (pods, [old, other]) = (&site.namespace, site.addresses[..].try_into().unwrap());
    let gateway = site.selecting().start().await;
    for change in ["terminating", "unready", "without an IP", "at another IP", "unlabelled", "deleted"] {
        site.add(0).await;
        gateway.routes_to(&[old]).await;
        let stream = gateway.stream(&chat([change])).await;
        match change {
            "terminating" => pods.terminate_pod("p0").await,
            "unready" => pods.set_ready("p0", false).await,
            "without an IP" => pods.patch_status("p0", json!({"podIP": null, "podIPs": null})).await,
            "at another IP" => pods.run_pod("p0", other.ip()).await,
            "unlabelled" => pods.patch_metadata("p0", json!({"labels": null})).await,
            _ => pods.delete_pod("p0").await,
        }
        if change != "at another IP" {
            site.add(1).await;
        }
        gateway.routes_to(&[other]).await;
        site.servers[0].release();
        assert!(stream.finish().await.unwrap().text().ends_with(LAST_CHUNK), "the stream of a pod {change} was cut");
        plane.delete(&pods.path("v1", "pods?gracePeriodSeconds=0")).await;
        gateway.routes_to(&[]).await;
    }
    gateway.settled().await;
}

#[tokio::test]
async fn a_restart_in_place_forgets_the_pods_prefixes() {
    let plane = &ControlPlane::start().await;
    let site = Site::new(plane, "restart", 1).await;
    site.add(0).await;
    let gateway = site.selecting().start().await;
    let indexed = async || gateway.endpoint(site.addresses[0]).await["indexed_tokens"].as_u64();
    gateway.routes_to(&site.addresses).await;
    gateway.post(&chat(["A long system prompt. ".repeat(500)])).await.pod();
    gateway.settled().await;
    assert!(indexed().await > Some(1000));

    // The watch never sees the pod unready, as when the two updates are merged.
    let restarted = json!([{"name": "server", "image": "none", "imageID": "", "ready": true, "restartCount": 1}]);
    site.namespace.patch_status("p0", json!({"containerStatuses": restarted})).await;
    until("the prefixes to be forgotten", async || indexed().await == Some(0)).await;
    gateway.routes_to(&site.addresses).await;
}

#[tokio::test]
async fn missing_rights_are_one_message_until_they_are_granted() {
    let plane = &ControlPlane::start().await;
    let mut site = Site::new(plane, "rights", 1).await;
    site.kubeconfig = plane.kubeconfig_of("rights", "default").await;
    site.add(0).await;
    // With no namespace given, it is that of the credentials.
    let gateway = site.selecting().env("NAMESPACE", "").launch().await;
    let rule = |verb| json!([{"apiGroups": [""], "resources": ["pods"], "verbs": [verb]}]);

    gateway.reports(r#"cannot list resource "pods""#).await;
    assert_eq!(get(gateway.metrics, "/readyz").await.status, 503);
    site.namespace.grant("default", "list", rule("list")).await;
    gateway.reports(r#"cannot watch resource "pods""#).await;
    site.namespace.grant("default", "watch", rule("watch")).await;
    until("the problem to end", async || gateway.problem().await.is_none()).await;
    gateway.routes_to(&site.addresses).await;

    let [line] = &gateway.lines("Kubernetes watch failed")[..] else { panic!("not one line") };
    assert!(line["cause"].as_str().unwrap().starts_with("missing Kubernetes rights"), "{line}");
    assert_eq!(gateway.lines("Kubernetes watch recovered").len(), 1);
}

#[tokio::test]
async fn a_list_of_several_pages_is_whole() {
    let plane = &ControlPlane::start().await;
    let site = Site::new(plane, "pages", 1).await;
    let create = async |index| site.namespace.create_pod(&format!("idle-{index}"), APP).await;
    stream::iter(0..210).for_each_concurrent(4, create).await;
    site.add(0).await;
    let gateway = site.selecting().start().await;
    assert_eq!(gateway.endpoints().await.len(), 211);
    gateway.routes_to(&site.addresses).await;
}

#[tokio::test]
async fn a_pod_s_role_follows_its_label() {
    let plane = &ControlPlane::start().await;
    let site = Site::new(plane, "roles", 2).await;
    let gateway = site.selecting().serve(["--disaggregation=vllm", "--remote-prefill=always"]).start().await;
    tokio::join!(site.add(0), site.add(1));
    for (prefiller, decoder) in [(0, 1), (1, 0)] {
        for (pod, role) in [(decoder, "decode"), (prefiller, "prefill")] {
            site.namespace.patch_metadata(&format!("p{pod}"), json!({"labels": {"llm-d.ai/role": role}})).await;
        }
        until("the roles to be seen", async || gateway.endpoint(site.addresses[prefiller]).await["role"] == "prefill")
            .await;
        let before = site.servers[prefiller].received();
        assert_eq!(gateway.post(&chat(["Hello"])).await.pod(), site.addresses[decoder]);
        assert_eq!(site.servers[prefiller].received(), before + 1);
    }
}
