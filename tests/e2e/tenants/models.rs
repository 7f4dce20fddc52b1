//! A tenant sees and reaches only its own models.

use std::net::SocketAddr;

use http::Method;
use serde_json::{Value, json};
use usher_harness::{MockPod, Reply, client};

use crate::{Fronts, config, send};

async fn get(listen: SocketAddr, tenant: &str, path: &str) -> Reply {
    client::send(
        listen,
        client::request(Method::GET, path, &[("x-api-key", &format!("key-{tenant}"))], client::full("")),
    )
    .await
}

async fn listed(listen: SocketAddr, tenant: &str) -> Value {
    let list = get(listen, tenant, "/v1/models").await.json();
    let mut names: Vec<_> = list["data"].as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap()).collect();
    names.sort_unstable();
    json!(names)
}

fn alias(name: &str, targets: &[&str]) -> Value {
    let targets = Vec::from_iter(targets.iter().map(|target| json!({"modelRewrite": target})));
    json!({"matches": [{"model": {"value": name}}], "targets": targets})
}

#[tokio::test]
async fn no_alias_fallback_or_overflow_leads_to_another_model() {
    let (pods, outside) = (["mine", "theirs"].map(MockPod::serving), MockPod::start());
    let mut config = config(json!({"a": {"models": ["mine", "absent", "unserved"]}, "b": {"models": ["to-theirs"]}}));
    let aliases = [alias("to-mine", &["mine"]), alias("to-theirs", &["theirs"]), alias("either", &["theirs", "mine"])];
    config["modelRewrites"] = json!([{"rules": aliases}]);
    config["models"] = json!([{"name": "absent", "fallback": "theirs"}, {"name": "hired", "overflow": {"url": format!("http://{}", outside.address)}}]);
    let mut fronts = Fronts::start(&pods, &config, &[]).await;

    let check = async |listen| {
        for (body, status) in [
            (json!({"model": "mine"}), 200),
            (json!({"model": "to-mine"}), 200),
            (json!({"model": "theirs"}), 404),
            (json!({"model": "to-theirs"}), 404),
            (json!({"model": "hired"}), 404),
            (json!({"model": "mine", "lora_path": "theirs"}), 404),
            (json!({"model": "absent"}), 503),
            (json!({"model": "unserved"}), 503),
            (json!({"prompt": "Hi"}), 403),
        ] {
            assert_eq!(send(listen, "a", client::CHAT, &body).await.status, status, "{body}");
        }
        for turn in 0..10 {
            send(listen, "a", client::CHAT, &json!({"model": "either", "session_id": turn.to_string()})).await.pod();
        }
        assert_eq!(send(listen, "a", "/v2/models/theirs/generate", &json!({"model": "mine"})).await.status, 404);
        for (path, status) in [("/v1/models/theirs", 404), ("/v1/realtime?model=theirs", 404), ("/models", 403)] {
            assert_eq!(get(listen, "a", path).await.status, status, "{path}");
        }
        assert_eq!((pods[1].received(), outside.received()), (0, 0));
        assert_eq!(send(listen, "b", client::CHAT, &json!({"model": "to-theirs"})).await.pod(), pods[1].address);
        assert_eq!(listed(listen, "b").await, json!(["to-theirs"]));
        pods[1].state().requests.clear();
    };
    for (listen, _) in fronts.each {
        check(listen).await;
        assert_eq!(listed(listen, "a").await, json!(["absent", "either", "mine", "to-mine", "unserved"]));
        pods[1].state().requests.clear();
    }
    fronts.filter.lose_sidecar().await;
    check(fronts.filter.listen).await;
}
