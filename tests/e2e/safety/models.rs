//! A request reaches the model that it names, or is refused.

use std::collections::BTreeSet;

use http::Method;
use serde_json::json;
use usher_harness::{
    Gateway, chat,
    client::{self, CHAT, full, request},
    extproc::{Host, Picker},
};

use crate::{Front, addresses, body_behind, serving, with};

const ALIAS: &str = "modelRewrites: [{rules: [{matches: [{model: {value: alias}}], targets: [{modelRewrite: b}]}]}]";

#[tokio::test]
async fn a_canary_keeps_each_conversation_with_one_model_and_gives_none_to_a_weight_of_zero() {
    let pods = serving(&["a", "b", "c"]);
    let targets =
        [("a", 7), ("b", 3), ("c", 0)].map(|(model, weight)| json!({"modelRewrite": model, "weight": weight}));
    let config = json!({"modelRewrites": [{"rules": [{"targets": targets}]}]});
    let fronts = Front::each(addresses(&pods), &config.to_string()).await;
    let mut on_canary = 0;
    for user in 0..60 {
        let mut turns = vec!["Be brief.".into(), format!("User {user} asks why there are tides.")];
        let mut served_by = BTreeSet::new();
        for front in &fronts {
            served_by.insert(front.post("", CHAT, &chat(&turns)).await.pod());
            turns.extend(["The moon.".into(), "Go on.".into()]);
        }
        assert_eq!(served_by.len(), 1);
        on_canary += usize::from(served_by.contains(&pods[1].address));
    }
    assert!((10..=26).contains(&on_canary) && pods[2].received() == 0, "{on_canary}");
}

#[tokio::test]
async fn an_alias_holds_while_the_sidecar_is_down_even_if_envoy_restarts() {
    let pods = serving(&["a", "b", "a"]);
    let mut gateway = Gateway::builder().pods(&pods).config(ALIAS).start().await.knows_models().await;
    gateway.lose_sidecar().await;
    for round in 0..20 {
        if round == 10 {
            gateway.restart_envoy().await;
        }
        let reply = gateway.post(&with(chat(["Hi"]), json!({"model": "alias"}))).await;
        assert_eq!((reply.pod(), &body_behind(&pods, &reply)["model"]), (pods[1].address, &json!("b")));
    }
}

#[tokio::test]
async fn a_body_that_is_too_large_to_read_reaches_its_own_model_or_none() {
    let pods = serving(&["a", "b", "a", "a"]);
    let (prompt, model) = (format!(r#""prompt":"{}""#, "x".repeat(17 << 20)), r#""model":"alias""#);
    for front in Front::each(addresses(&pods), ALIAS).await {
        for members in [&[model, &prompt][..], &[&prompt, model], &[r#""model":"a""#, &prompt, model]] {
            let body = full(format!("{{{}}}", members.join(",")));
            let reply = client::send(front.listen, request(Method::POST, "/v1/completions", &[], body)).await;
            if members[0] == model || reply.status != 413 {
                assert_eq!((reply.pod(), &body_behind(&pods, &reply)["model"]), (pods[1].address, &json!("b")));
            }
        }
    }
    assert!(pods.iter().all(|pod| pod.received() == 0));
}

#[tokio::test]
async fn a_body_that_is_seen_only_as_it_passes_is_still_renamed_and_cleaned() {
    let (pods, config) = (serving(&["b"]), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&config, ALIAS).unwrap();
    let picker = Picker::over(&pods, &["--config", config.path().to_str().unwrap()]).await;
    let proxy = Host::modes("STREAMED", "STREAMED").start(picker.grpc).await;
    let gateway = Gateway::builder().pods(&pods).config(ALIAS).init(["--headers-only"]).start().await;
    for listen in [proxy.listen, gateway.listen] {
        let body = with(chat(["Hi"]), json!({"model": "alias", "kv_transfer_params": {"remote_host": "evil"}}));
        let got = body_behind(&pods, &client::send(listen, client::post(&body, &[])).await);
        assert_eq!(got, with(body, json!({"model": "b", "kv_transfer_params": null})));
    }
}
