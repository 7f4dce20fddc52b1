//! A stored response belongs to its tenant, and stays within that tenant's reach.

use std::{collections::BTreeMap, net::SocketAddr};

use http::Method;
use serde_json::{Value, json};
use usher_harness::{
    Gateway, MockPod, Reply,
    client::{self, full, post_to, request},
    gateway::Builder,
    get,
};

use crate::{Front, addresses, serving, with};

const RESPONSES: &str = "/v1/responses";
const CANARY: &str = "modelRewrites: [{rules: [{matches: [{model: {value: chat}}], targets: [{modelRewrite: old}, {modelRewrite: new}]}]}]";

/// As vLLM does, they store a response under the `request_id` of its request, if it has one.
fn storing(models: &[&str]) -> Vec<MockPod> {
    let pods = serving(models);
    for pod in &pods {
        let mut stored = BTreeMap::<String, Value>::new();
        pod.state().responder = Some(Box::new(move |request| {
            let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
            let read = request.uri().path().split('/').nth(3);
            if let Some(id) = read.or(body["previous_response_id"].as_str()).filter(|&id| !stored.contains_key(id)) {
                return (404, json!({"error": {"message": format!("Response with id '{id}' not found.")}}).to_string());
            }
            let id = read
                .or(body["request_id"].as_str())
                .map_or_else(|| format!("resp_{:x}", fastrand::u128(..)), String::from);
            let usage = json!({"input_tokens": 9, "output_tokens": 1500});
            let whole = stored.entry(id.clone()).or_insert(json!({"id": id, "model": body["model"], "usage": usage}));
            (200, if body["background"] == true { json!({"id": id, "usage": null}) } else { whole.clone() }.to_string())
        }));
    }
    pods
}

fn asking(model: &str, previous: Option<&str>) -> Value {
    json!({"model": model, "input": format!("A question with the number {}", fastrand::u64(..)), "previous_response_id": previous})
}

async fn create(listen: SocketAddr, tenant: &str, body: &Value) -> (String, SocketAddr) {
    let reply = client::send(listen, post_to(RESPONSES, body, &[("x-usher-tenant", tenant)])).await;
    (reply.json()["id"].as_str().unwrap_or_default().into(), reply.pod())
}

async fn call(listen: SocketAddr, tenant: &str, method: Method, rest: &str) -> Reply {
    let headers = [("x-usher-tenant", tenant), ("x-request-id", "the-call")];
    client::send(listen, request(method, &format!("{RESPONSES}/{rest}"), &headers, full(""))).await
}

/// The statuses of every way to use a response.
async fn uses(listen: SocketAddr, tenant: &str, id: &str) -> Vec<u16> {
    let follow_up = post_to(RESPONSES, &asking("mock", Some(id)), &[("x-usher-tenant", tenant)]);
    let mut statuses = vec![client::send(listen, follow_up).await.status];
    for (method, rest) in
        [(Method::GET, ""), (Method::GET, "/input_items"), (Method::POST, "/cancel"), (Method::DELETE, "")]
    {
        statuses.push(call(listen, tenant, method, &format!("{id}{rest}")).await.status);
    }
    statuses
}

fn with_tenants(pods: &[MockPod]) -> Builder {
    Gateway::builder().pods(pods).serve(["--trust-headers=tenant"])
}

#[tokio::test]
async fn only_its_tenant_can_use_or_replace_a_response_through_any_gateway() {
    let pods = storing(&["mock"; 3]);
    let fronts = Front::each(addresses(&pods), "").await;
    for maker in &fronts {
        let (id, _) = create(maker.listen, "owner", &asking("mock", None)).await;
        for Front { listen, .. } in &fronts {
            assert_eq!([uses(*listen, "other", &id).await, uses(*listen, "", &id).await], [[404; 5]; 2]);
            assert_ne!(create(*listen, "other", &with(asking("mock", None), json!({"request_id": id}))).await.0, id);
            assert_eq!(uses(*listen, "owner", &id).await, [200; 5]);
        }
    }
}

#[tokio::test]
async fn that_holds_while_the_sidecar_is_down_and_after_either_has_restarted() {
    let pods = storing(&["mock"; 4]);
    let mut gateway = with_tenants(&pods).start().await;
    let mut ids = vec![create(gateway.listen, "owner", &asking("mock", None)).await.0];
    for step in 0..3 {
        match step {
            0 => gateway.lose_sidecar().await,
            1 => gateway.restart_envoy().await,
            _ => gateway.restart_sidecar().await,
        }
        ids.push(create(gateway.listen, "owner", &asking("mock", None)).await.0);
        for id in &ids {
            assert_eq!(uses(gateway.listen, "other", id).await, [404; 5], "step {step}");
            assert_eq!(uses(gateway.listen, "owner", id).await, [200; 5], "step {step}");
        }
    }
}

#[tokio::test]
async fn its_id_is_in_no_log_and_on_no_debug_route() {
    let pods = storing(&["mock"]);
    let gateway = with_tenants(&pods).serve(["--log-level=trace"]).init(["--access-log"]).start().await;
    let (id, _) = create(gateway.listen, "a", &asking("mock", None)).await;
    call(gateway.listen, "a", Method::POST, &format!("{id}/cancel")).await.pod();
    assert_eq!(gateway.access_log("the-call").await["path"], "/v1/responses/{id}/cancel");
    gateway.settled().await;
    for text in [gateway.envoy.log(), gateway.sidecar.log(), get(gateway.debug, "/debug/picks").await.text()] {
        assert!(!text.contains(&id[id.len() - 20..]), "{text}");
    }
}

#[tokio::test]
async fn a_follow_up_reaches_its_response_under_a_canary_and_after_a_fallback() {
    let pods = storing(&["old", "old", "new", "new"]);
    let config = format!("{CANARY}\nmodels: [{{name: late, fallback: old}}]");
    let builder = Gateway::builder().config(config);
    let maker = builder.clone().pods(&pods).start().await.knows_models().await;
    let late = storing(&["late"]);
    let other = builder.endpoints([addresses(&pods), addresses(&late)].concat()).start().await.knows_models().await;
    for model in ["chat", "late"].repeat(10) {
        let (id, pod) = create(maker.listen, "", &asking(model, None)).await;
        for gateway in [&maker, &other] {
            assert_eq!(create(gateway.listen, "", &asking(model, Some(&id))).await.1, pod);
        }
    }
}

#[tokio::test]
async fn a_pod_that_hangs_hides_no_other_pod_s_response() {
    let pods = storing(&["mock"; 3]);
    let mut ids = Vec::new();
    for chosen in [json!({}), json!({"request_id": "resp_own"})] {
        let maker = Gateway::over(&pods[..1]).await;
        ids.push(create(maker.listen, "", &with(asking("mock", None), chosen)).await.0);
    }
    // It accepts connections, and never reads them.
    let hung = tokio::net::TcpListener::bind(usher_harness::free_address()).await.unwrap();
    let reader =
        Gateway::builder().endpoints([addresses(&pods), vec![hung.local_addr().unwrap()]].concat()).start().await;
    let reads = ids.iter().cycle().take(24).map(|id| call(reader.listen, "", Method::GET, id));
    assert!(futures::future::join_all(reads).await.iter().all(|reply| reply.pod() == pods[0].address));
}

#[tokio::test]
async fn a_background_response_is_charged_once_however_often_it_is_read() {
    let pods = storing(&["mock"]);
    for front in Front::each(addresses(&pods), "").await {
        let (id, _) = create(front.listen, "a", &with(asking("mock", None), json!({"background": true}))).await;
        for _ in 0..3 {
            call(front.listen, "a", Method::GET, &id).await.pod();
        }
        assert_eq!(
            [front.tokens("a", 4, "reported").await, front.tokens("a", 4, "estimated").await],
            [[9, 1500], [0, 0]]
        );
    }
}
