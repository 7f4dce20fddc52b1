//! The chart's Valkey, and the values that most charts have.

use serde_json::{Value, json};
use usher_harness::root;

use crate::chart::{pod_template, render};

fn with_pool(mut values: Value) -> Value {
    values["pool"] = json!({"selector": "app=vllm"});
    values
}

/// Each object as `Kind/name`.
fn names(values: Value) -> Vec<String> {
    let name = |object: &Value| {
        format!("{}/{}", object["kind"].as_str().unwrap(), object["metadata"]["name"].as_str().unwrap())
    };
    render(with_pool(values)).unwrap().iter().map(name).collect()
}

#[test]
fn a_valkey_runs_if_there_may_be_several_replicas_and_no_other_store_is_named() {
    for (values, expected) in [
        (json!({}), 3),
        (json!({"replicas": null, "networkPolicy": {"enabled": true}}), 4),
        (json!({"replicas": 1, "autoscaling": {"enabled": true}}), 3),
        (json!({"state": {"valkey": {"passwordSecret": {"name": "mine"}}}}), 2),
        (json!({"replicas": 1}), 0),
        (json!({"replicas": 1, "config": {"tenants": {}}, "state": {"valkey": {"persistence": {"enabled": true}}}}), 4),
        (json!({"state": {"valkey": {"enabled": false}}}), 0),
        (json!({"state": {"urlSecret": {"name": "mine"}}}), 0),
        (json!({"usher": {"extraArgs": ["--state-url=redis://mine"]}}), 0),
    ] {
        assert_eq!(names(values.clone()).iter().filter(|name| name.ends_with("-valkey")).count(), expected, "{values}");
    }
}

#[test]
fn images_take_a_registry_and_a_digest_and_every_object_the_common_labels() {
    let digest = format!("sha256:{}", "a".repeat(64));
    let values = with_pool(json!({
        "global": {"imageRegistry": "mirror.test:5000"},
        "image": {"repository": "team/usher", "digest": digest},
        "commonLabels": {"owner": "ml"},
        "autoscaling": {"enabled": true},
        "networkPolicy": {"enabled": true},
    }));
    let objects = render(values).unwrap();
    assert!(objects.iter().all(|object| object["metadata"]["labels"]["owner"] == "ml"));
    let text = json!(objects).to_string();
    for image in [&format!("team/usher@{digest}"), "envoyproxy/envoy:", "valkey/valkey:"] {
        assert!(text.contains(&format!("\"mirror.test:5000/{image}")), "{image}");
    }
}

#[test]
fn an_account_and_its_rights_may_exist_already() {
    let values = json!({"serviceAccount": {"create": false, "name": "mine"}, "rbac": {"create": false}});
    assert!(!names(values.clone()).iter().any(|name| name.starts_with("Role") || name.starts_with("ServiceAccount")));
    assert_eq!(pod_template(with_pool(values))["spec"]["serviceAccountName"], "mine");
}

#[test]
fn the_authentication_examples_render_and_put_no_key_in_the_open() {
    for name in ["jwt", "api-keys", "external", "rate-limit"] {
        let text = std::fs::read_to_string(root().join(format!("deploy/examples/auth/{name}.yaml"))).unwrap();
        let rendered = json!(render(with_pool(serde_saphyr::from_str(&text).unwrap())).unwrap()).to_string();
        assert!(rendered.contains("--http-filters=") && !rendered.contains("-KEY"), "{name}");
    }
}

#[test]
fn disaggregation_and_its_selectors_become_flags() {
    let values = with_pool(json!({"disaggregation": {"protocol": "vllm", "prefillSelector": "tier in (a, b)"}}));
    let text = json!(render(values).unwrap()).to_string();
    for flag in ["--disaggregation=vllm", "--remote-prefill=auto", "--prefill-selector=tier in (a, b)"] {
        assert!(text.contains(&json!(flag).to_string()), "{flag}");
    }
    assert!(!text.contains("--decode-selector"));
}
