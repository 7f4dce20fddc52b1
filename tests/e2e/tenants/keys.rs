//! Only a tenant's key gets in, whatever has failed.

use std::{fs, net::SocketAddr};

use http::Method;
use serde_json::json;
use tempfile::NamedTempFile;
use usher_harness::{
    Gateway, MockPod, chat, client,
    filter::module_that_traps,
    get,
    mock::{LAST_CHUNK, SCRIPT_HEADER},
    until, usher,
};

use crate::{Fronts, ask, config, reconfigure, send};

async fn status(listen: SocketAddr, headers: &[(&str, &str)]) -> u16 {
    client::send(listen, client::post(&chat(["Hi"]), headers)).await.status
}

async fn only_keys_get_in(listen: SocketAddr) {
    let placeholder = ("authorization", "Bearer none");
    for good in
        [&[("authorization", "bearer key-a")][..], &[("x-api-key", "key-a")], &[placeholder, ("x-api-key", "key-a")]]
    {
        assert_eq!(status(listen, good).await, 200, "{good:?}");
    }
    let hash = config(json!({"a": {}}))["tenants"]["a"]["keys"][0].as_str().unwrap().to_owned();
    for bad in
        [placeholder, ("x-api-key", ""), ("x-api-key", &hash), ("authorization", "key-a"), ("x-usher-tenant", "a")]
    {
        assert_eq!(status(listen, &[bad]).await, 401, "{bad:?}");
    }
    assert_eq!(get(listen, "/v1/models").await.status, 401);
}

fn file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file
}

#[tokio::test]
async fn a_key_gets_in_as_its_tenant_and_the_servers_see_only_their_own() {
    let (pods, own) = ([MockPod::serving("mock")], file("theirs\n"));
    let mut config = config(json!({"a": {"objective": "batch"}, "b": {}}));
    config["objectives"] = json!({"batch": -1, "chat": 5});
    let flags = ["--trust-headers=tenant,priority", "--model-server-api-key-file", own.path().to_str().unwrap()];
    let mut fronts = Fronts::start(&pods, &config, &flags).await;
    for (listen, debug) in fronts.each {
        only_keys_get_in(listen).await;
        let claims = [("x-usher-tenant", "b"), ("x-usher-priority", "9"), ("x-llm-d-inference-objective", "chat")];
        status(listen, &[&claims[..], &[("x-api-key", "key-a")]].concat()).await;
        let pick = get(debug, "/debug/picks").await.json()["picks"][0].take();
        assert_eq!((&pick["tenant"], &pick["priority"]), (&json!("a"), &json!(-1)));
    }
    fronts.filter.lose_sidecar().await;
    only_keys_get_in(fronts.filter.listen).await;
    fronts.filter.restart_envoy().await;
    only_keys_get_in(fronts.filter.listen).await;

    assert_eq!(pods[0].received(), 14);
    for request in &pods[0].state().requests {
        assert!(request.headers()["authorization"] == "Bearer theirs" && !format!("{request:?}").contains("key-a"));
    }
    let files = fs::read_dir(&fronts.filter.dir).unwrap().filter_map(|entry| fs::read(entry.unwrap().path()).ok());
    let logs = [fronts.filter.sidecar.log(), fronts.filter.envoy.log()].map(String::into_bytes);
    assert!(files.chain(logs).all(|bytes| !String::from_utf8_lossy(&bytes).contains("key-a")));
}

#[tokio::test]
async fn each_pool_gets_its_own_key_and_one_without_gets_none() {
    let (pods, own) = (["mock", "other"].map(MockPod::serving), file("theirs"));
    let mut config = config(json!({"a": {}}));
    config["pools"] = json!([{"endpoints": [pods[1].address], "scrape": {"apiKeyFile": own.path()}}]);
    let mut gateway = Gateway::builder().pods(&pods[..1]).config(config).start().await.knows_models().await;
    for _ in ["with the sidecar", "without"] {
        for (pod, model, key) in [(&pods[0], "mock", None), (&pods[1], "other", Some("Bearer theirs"))] {
            send(gateway.listen, "a", client::CHAT, &json!({"model": model})).await.pod();
            let seen = pod.state().requests.pop().unwrap();
            assert_eq!(seen.headers().get("authorization").map(|it| it.to_str().unwrap()), key);
        }
        if gateway.sidecar.is_running() {
            gateway.lose_sidecar().await;
        }
    }
}

#[tokio::test]
async fn keys_come_and_go_without_a_cut_stream_and_the_last_one_leaves_the_door_shut() {
    let pods = MockPod::pool(1);
    let mut gateway = Gateway::builder().pods(&pods).config("{}").start().await;
    let before = gateway.stream(&chat(["open all along"])).await;
    let becomes = async |gateway: &Gateway, tenant: &str, status| {
        until(&format!("{tenant} to get {status}"), async || ask(gateway.listen, tenant).await.status == status).await;
    };

    let made = String::from_utf8(usher().args(["key", "new"]).output().unwrap().stdout).unwrap();
    let [key, line] = ["sk-", "keys:"].map(|start| made.lines().find(|line| line.starts_with(start)).unwrap());
    reconfigure(&gateway, &json!({"tenants": {"new": serde_saphyr::from_str::<serde_json::Value>(line).unwrap()}}));
    becomes(&gateway, "a", 401).await;
    let during =
        client::open(gateway.listen, client::post(&chat(["Hi"]), &[("x-api-key", key), (SCRIPT_HEADER, "stream")]));
    let during = during.await.unwrap();

    reconfigure(&gateway, &config(json!({"a": {}})));
    becomes(&gateway, "a", 200).await;
    assert_eq!(status(gateway.listen, &[("x-api-key", key)]).await, 401);
    reconfigure(&gateway, &json!({"tenants": {}}));
    becomes(&gateway, "a", 401).await;
    gateway.restart_sidecar().await;
    gateway.ready().await;
    assert_eq!(status(gateway.listen, &[]).await, 401);

    reconfigure(&gateway, &json!({}));
    becomes(&gateway, "anybody", 200).await;
    gateway.sidecar.logs("requests need no key").await;
    pods[0].release();
    for stream in [before, during] {
        assert!(stream.finish().await.unwrap().text().ends_with(LAST_CHUNK));
    }
}

#[tokio::test]
async fn nobody_gets_past_a_filter_that_has_died_or_cannot_read_its_settings() {
    let pods = MockPod::pool(1);
    let mut gateway =
        Gateway::builder().pods(&pods).config(config(json!({"a": {}}))).module(module_that_traps()).start().await;
    gateway.lose_sidecar().await;
    let _ = client::try_send(gateway.listen, client::post(&chat(["a"]), &[("x-usher-trap", "1")])).await;
    gateway.envoy.logs("unreachable").await;
    assert_eq!(status(gateway.listen, &[]).await, 503);

    // The settings are of another version, as after an upgrade.
    let path = gateway.dir.path().join("filter.yaml");
    fs::write(&path, fs::read_to_string(&path).unwrap().replace(&format!("f5{:02x}\"", usher_wire::VERSION), "f500\""))
        .unwrap();
    gateway.restart_envoy().await;
    assert_eq!([status(gateway.listen, &[]).await, ask(gateway.listen, "a").await.status], [401; 2]);
    assert_eq!(pods[0].received(), 0);

    gateway.restart_sidecar().await;
    until("a key to work", async || ask(gateway.listen, "a").await.status == 200).await;
}

#[tokio::test]
async fn a_browser_can_ask_without_a_key_and_read_a_refusal_in_its_apis_form() {
    let pods = [MockPod::serving("mock")];
    let fronts = Fronts::start(&pods, &config(json!({"a": {}})), &[]).await;
    for (listen, _) in fronts.each {
        let asks = [("origin", "https://chat.example.com"), ("access-control-request-method", "POST")];
        let preflight =
            client::send(listen, client::request(Method::OPTIONS, client::CHAT, &asks, client::full(""))).await;
        assert!(preflight.status == 204 && preflight.header("access-control-allow-headers").contains("authorization"));
        let (openai, anthropic) = (ask(listen, "b").await, send(listen, "b", "/v1/messages", &chat(["Hi"])).await);
        assert_eq!(openai.json()["error"]["code"], "invalid_api_key");
        assert_eq!([&anthropic.json()["type"], &anthropic.json()["error"]["type"]], ["error", "authentication_error"]);
        for reply in [preflight, openai, get(fronts.filter.listen, "/sleep").await] {
            assert_eq!(Vec::from_iter(reply.headers.get_all("access-control-allow-origin")), ["*"]);
        }
    }
    assert_eq!(pods[0].received(), 0);
}
