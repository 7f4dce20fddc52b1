//! Responses that a server stores, and only that server has.

use std::{collections::BTreeSet, net::SocketAddr};

use http::Method;
use serde_json::{Value, json};
use usher_harness::{
    Gateway, MockPod, Reply,
    client::{full, post_to, request},
    until,
    valkey::Valkey,
};

use crate::{prose, received};

fn storing_pods() -> Vec<MockPod> {
    let pods = MockPod::pool(6);
    for pod in &pods {
        let mut stored = BTreeSet::new();
        pod.state().responder = Some(Box::new(move |request| {
            let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
            let wanted = request.uri().path().split('/').nth(3).or(body["previous_response_id"].as_str());
            if let Some(id) = wanted.filter(|&id| !stored.contains(id)) {
                return (404, json!({"error": {"message": format!("Response with id '{id}' not found.")}}).to_string());
            }
            let id = format!("resp_{:x}", fastrand::u64(..));
            stored.insert(id.clone());
            (200, json!({"id": id, "object": "response"}).to_string())
        }));
    }
    pods
}

async fn create(gateway: &Gateway, previous: Option<&str>) -> (String, SocketAddr) {
    let body = json!({"model": "mock", "input": prose(fastrand::u64(..), 4000), "previous_response_id": previous});
    let reply = gateway.send(post_to("/v1/responses", &body, &[])).await;
    (reply.json()["id"].as_str().unwrap_or_default().into(), reply.pod())
}

async fn call(gateway: &Gateway, method: Method, id: &str, rest: &str) -> Reply {
    gateway.send(request(method, &format!("/v1/responses/{id}{rest}"), &[], full(""))).await
}

#[tokio::test]
async fn every_use_of_a_response_goes_straight_to_its_pod() {
    let pods = storing_pods();
    let gateway = Gateway::over(&pods).await;
    for _ in 0..6 {
        let (id, pod) = create(&gateway, None).await;
        gateway.settled().await;
        assert_eq!(create(&gateway, Some(&id)).await.1, pod);
        assert!(gateway.picks().await[0]["predicted_cached_tokens"].as_u64() >= Some(900));
        for (method, rest) in
            [(Method::GET, ""), (Method::GET, "/input_items"), (Method::POST, "/cancel"), (Method::DELETE, "")]
        {
            assert_eq!(call(&gateway, method, &id, rest).await.pod(), pod);
        }
    }
    assert_eq!(received(&pods), 6 * 6);
}

#[tokio::test]
async fn an_unknown_response_is_found_on_any_pod_and_a_missing_one_harms_none() {
    let pods = storing_pods();
    let (maker, other) = tokio::join!(Gateway::over(&pods), Gateway::over(&pods));
    for _ in 0..12 {
        let (id, pod) = create(&maker, None).await;
        assert_eq!(create(&other, Some(&id)).await.1, pod);
        other.settled().await;
        let before = received(&pods);
        assert_eq!((call(&other, Method::GET, &id, "").await.pod(), received(&pods)), (pod, before + 1));
    }
    for _ in 0..20 {
        assert_eq!(call(&other, Method::GET, "resp_none", "").await.status, 404);
    }
    other.settled().await;
    assert!(other.endpoints().await.iter().all(|row| row["state"] == "ready"));
}

#[tokio::test]
async fn the_search_keeps_to_the_pods_of_the_request_s_model() {
    let (pods, other) = (storing_pods(), MockPod::serving("other"));
    pods.iter().for_each(|pod| pod.state().models = Some(vec!["mock".into()]));
    let addresses = pods.iter().chain([&other]).map(|pod| pod.address);
    let gateway = Gateway::builder().endpoints(addresses).start().await.knows_models().await;
    let body = json!({"model": "mock", "input": "Hi", "previous_response_id": "resp_none"});
    assert_eq!(gateway.send(post_to("/v1/responses", &body, &[])).await.status, 404);
    assert_eq!((received(&pods), other.received()), (6, 0));
}

#[tokio::test]
async fn a_store_tells_other_replicas_and_a_restarted_one() {
    let (store, pods) = (Valkey::start().await, storing_pods());
    let replica = Gateway::builder().pods(&pods).serve(["--log-level=debug"]).env("USHER_STATE_URL", store.url());
    let (mut maker, other) = tokio::join!(replica.clone().start(), replica.start());
    let mut responses = Vec::new();
    for _ in 0..12 {
        responses.push(create(&maker, None).await);
    }
    // The stream keeps its order, so a replica that counts this request has read all that came before.
    maker.settled().await;
    let _open = maker.stream(&json!({})).await;
    until("the other replica to catch up", async || other.in_flight().await == 1 && maker.in_flight().await == 1).await;
    maker.restart_sidecar().await;
    maker.sidecar.logs("caught up with the other replicas").await;
    until("the filter to come back", async || maker.in_flight().await > 0).await;

    let before = received(&pods);
    for (id, pod) in &responses {
        for gateway in [&other, &maker] {
            assert_eq!(call(gateway, Method::GET, id, "").await.pod(), *pod);
        }
    }
    assert_eq!(received(&pods) - before, 24);
}
