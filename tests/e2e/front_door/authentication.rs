//! The examples in `deploy/examples/auth`, with only their addresses changed.

use std::{fs, net::SocketAddr};

use base64::{Engine as _, engine::general_purpose::URL_SAFE_NO_PAD};
use futures::future::join_all;
use ring::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING as ES256, EcdsaKeyPair, KeyPair as _},
};
use serde_json::{Value, json};
use usher_harness::{Gateway, MockPod, chat, client, root, tls::Authority, until};

use crate::refusal;

/// All the ways in which a client could pass for another.
const CLAIMS: [(&str, &str); 4] = [
    ("x-usher-tenant", "victim"),
    ("x-llm-d-inference-fairness-id", "victim"),
    ("x-gateway-inference-fairness-id", "victim"),
    ("x-usher-priority", "99"),
];

fn example(name: &str) -> Value {
    serde_saphyr::from_str(&fs::read_to_string(root().join("deploy/examples/auth").join(name)).unwrap()).unwrap()
}

fn point_at(values: &mut Value, server: SocketAddr) {
    let endpoint = &mut values["envoyClusters"][0]["load_assignment"]["endpoints"][0]["lb_endpoints"][0]["endpoint"];
    endpoint["address"]["socket_address"] = json!({"address": server.ip(), "port_value": server.port()});
}

/// Gives `usher` the values as the chart would.
async fn gateway(pod: &MockPod, values: &Value) -> Gateway {
    let secret = values["httpFiltersSecret"]["key"]
        .as_str()
        .map(|key| example("api-keys-secret.yaml")["stringData"][key].clone());
    let list = |name: &str| values.get(name).map(Value::to_string);
    let files = [
        ("http-filters", secret.map(|text| text.as_str().unwrap().to_owned())),
        ("http-filters", list("httpFilters")),
        ("envoy-clusters", list("envoyClusters")),
    ];
    let (dir, mut builder) = (tempfile::tempdir().unwrap(), Gateway::builder().endpoints([pod.address]));
    for (number, (flag, text)) in files.into_iter().filter_map(|(flag, text)| Some((flag, text?))).enumerate() {
        let path = dir.path().join(number.to_string());
        fs::write(&path, text).unwrap();
        builder = builder.init([format!("--{flag}={}", path.display())]);
    }
    builder
        .serve(values["usher"]["extraArgs"].as_array().unwrap().iter().map(|flag| flag.as_str().unwrap()))
        .start()
        .await
}

async fn status(gateway: &Gateway, credential: (&str, &str)) -> u16 {
    gateway.send(client::post(&chat(["Hello"]), &[&CLAIMS[..], &[credential]].concat())).await.status
}

/// The tenant and the priority of each request that reached the picker, oldest first. Each tenant has been billed.
async fn callers(gateway: &Gateway) -> Value {
    gateway.settled().await;
    let picks = gateway.picks().await;
    for tenant in picks.iter().filter_map(|pick| pick["tenant"].as_str()) {
        assert!(gateway.metric_of("usher_tenant_tokens_total", &[&format!("tenant=\"{tenant}\"")]).await > 0.0);
    }
    picks.iter().rev().map(|pick| json!([pick["tenant"], pick["priority"]])).collect()
}

fn signing_key() -> EcdsaKeyPair {
    let random = SystemRandom::new();
    EcdsaKeyPair::from_pkcs8(&ES256, EcdsaKeyPair::generate_pkcs8(&ES256, &random).unwrap().as_ref(), &random).unwrap()
}

fn bearer(key: &EcdsaKeyPair, own_claims: Value) -> String {
    let mut claims = json!({"iss": "https://login.example.com", "aud": "llm", "exp": u32::MAX});
    claims.as_object_mut().unwrap().extend(own_claims.as_object().unwrap().clone());
    let signed = [json!({"alg": "ES256"}), claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("Bearer {signed}.{}", URL_SAFE_NO_PAD.encode(key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap()))
}

#[tokio::test]
async fn a_jwt_is_checked_with_remote_keys_and_its_claims_set_tenant_and_priority() {
    let (pod, provider, key, authority) =
        (MockPod::start(), MockPod::start(), signing_key(), Authority::named("login"));
    let [x, y] = [1..33, 33..65].map(|part| URL_SAFE_NO_PAD.encode(&key.public_key().as_ref()[part]));
    provider.state().reply =
        Some(json!({"keys": [{"kty": "EC", "crv": "P-256", "alg": "ES256", "x": x, "y": y}]}).to_string());
    let (login, _server) = authority.issue("login.example.com").in_front_of(provider.address).await;
    let mut values = example("jwt.yaml");
    point_at(&mut values, login);
    let context = &mut values["envoyClusters"][0]["transport_socket"]["typed_config"]["common_tls_context"];
    context["validation_context"]["trusted_ca"]["filename"] = json!(authority.file.path());
    let gateway = gateway(&pod, &values).await;
    until("the keys to be fetched", async || gateway.envoy_stat("http.usher.jwt_authn.jwks_fetch_success").await > 0)
        .await;

    for (token, expected) in [
        (bearer(&key, json!({"team": "search", "priority": 5})), 200),
        (bearer(&key, json!({})), 200),
        (bearer(&signing_key(), json!({"team": "search"})), 401),
        (bearer(&key, json!({"team": "search", "exp": 1})), 401),
        (bearer(&key, json!({"team": "search", "aud": "mail"})), 403),
        ("Bearer none".into(), 401),
    ] {
        assert_eq!(status(&gateway, ("authorization", &token)).await, expected);
    }
    assert_eq!((callers(&gateway).await, pod.received()), (json!([["search", 5], [null, 0]]), 2));
}

#[tokio::test]
async fn an_api_key_names_its_team_and_is_replaced_by_that_of_the_servers() {
    let pod = MockPod::start();
    let gateway = gateway(&pod, &example("api-keys.yaml")).await;
    assert_eq!(status(&gateway, ("authorization", "Bearer SEARCH-KEY")).await, 200);
    assert_eq!(status(&gateway, ("x-api-key", "SUPPORT-KEY")).await, 200);
    for bad in [("authorization", "Bearer SERVER-KEY"), ("x-api-key", "guess"), ("x-nothing", "")] {
        assert_eq!(status(&gateway, bad).await, 401);
    }
    assert_eq!(callers(&gateway).await, json!([["search", 0], ["support", 0]]));
    let preflight = client::request(http::Method::OPTIONS, client::CHAT, &[], client::full(""));
    assert_eq!(gateway.send(preflight).await.status, 200);
    assert_eq!(gateway.post(&chat(["Hi"])).await.header("access-control-allow-origin"), "*");
    for request in &pod.state().requests {
        assert!(
            request.headers()["authorization"] == "Bearer SERVER-KEY" && !request.headers().contains_key("x-api-key")
        );
    }
}

#[tokio::test]
async fn an_external_service_decides_and_nobody_passes_while_it_is_down() {
    use warp::{Filter as _, http::Response};
    let decide = warp::header::<String>("authorization").map(|key: String| match key.as_str() {
        "Bearer good" => Response::builder().header("x-usher-tenant", "search").header("x-usher-priority", 2).body(""),
        "Bearer guest" => Response::builder().body(""),
        _ => Response::builder().status(403).body(""),
    });
    let (pod, address, mut values) = (MockPod::start(), usher_harness::free_address(), example("external.yaml"));
    let (listener, (stop, stopped)) =
        (tokio::net::TcpListener::bind(address).await.unwrap(), tokio::sync::oneshot::channel::<()>());
    let service = tokio::spawn(warp::serve(decide).incoming(listener).graceful(async { drop(stopped.await) }).run());
    point_at(&mut values, address);
    // A busy machine must not make the service seem down.
    values["httpFilters"][1]["typed_config"]["http_service"]["server_uri"]["timeout"] = "60s".into();
    let gateway = gateway(&pod, &values).await;
    for (key, expected) in [("Bearer good", 200), ("Bearer guest", 200), ("Bearer bad", 403)] {
        assert_eq!(status(&gateway, ("authorization", key)).await, expected);
    }
    drop(stop);
    service.await.unwrap();
    assert_eq!(status(&gateway, ("authorization", "Bearer good")).await, 503);
    assert_eq!(callers(&gateway).await, json!([["search", 2], [null, 0]]));
}

#[tokio::test]
async fn one_team_reaches_its_rate_limit_and_another_does_not() {
    let (pod, mut values) = (MockPod::start(), example("api-keys.yaml"));
    values["httpFilters"] = example("rate-limit.yaml")["rateLimitFilters"].take();
    let gateway = gateway(&pod, &values).await;
    let burst = async |key| join_all((0..40).map(|_| status(&gateway, ("x-api-key", key)))).await;
    until("the limit", async || burst("SEARCH-KEY").await.contains(&429)).await;
    assert_eq!(burst("SUPPORT-KEY").await, [200; 40]);
    assert_eq!(status(&gateway, ("x-api-key", "guess")).await, 401);
    assert_eq!(callers(&gateway).await.as_array().unwrap().last().unwrap()[0], "support");
}

#[test]
fn filters_that_could_let_everybody_pass_are_refused() {
    let grpc = "[{name: limit, typed_config: {rate_limit_service: {grpc_service: {envoy_grpc: {cluster_name: rls}}}}}]";
    for (content, cause) in [
        ("", "is empty"),
        ("# nothing\n", "is empty"),
        (grpc, "the filter limit calls the cluster rls, which does not exist"),
        (&example("jwt.yaml")["httpFilters"].to_string(), "the cluster login"),
    ] {
        assert!(refusal(&["--http-filters=FILE"], content).contains(cause), "{content}");
    }
    assert!(refusal(&["--envoy-clusters=FILE"], "[{name: usher_pool}]").contains("usher's own"));
}
