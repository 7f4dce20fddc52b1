//! What the chart renders, and what it refuses.

use std::{collections::BTreeSet, process::Command};

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use usher_harness::{root, tool};

/// A values file with an image, and `values`.
pub fn values_file(mut values: Value) -> NamedTempFile {
    if values["image"].is_null() {
        values["image"] = json!({"repository": "registry.example.com/usher"});
    }
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, values.to_string()).unwrap();
    file
}

/// The standard output of a command that succeeds, or else its standard error.
pub fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

pub fn render(values: Value) -> Result<Vec<Value>, String> {
    let values = values_file(values);
    let mut helm = Command::new(tool("helm"));
    helm.env("KUBECONFIG", "/dev/null").args(["template", "usher", "--namespace=gw", "--kube-version=1.34.0"]);
    let text = output(helm.arg(root().join("deploy/chart")).arg("--values").arg(values.path()))?;
    Ok(text.split("---\n").skip(1).map(|document| serde_saphyr::from_str(document).unwrap()).collect())
}

pub fn pod_template(values: Value) -> Value {
    let objects = render(values).unwrap();
    objects.iter().find(|object| object["kind"] == "Deployment" && object["metadata"]["name"] == "usher").unwrap()["spec"]["template"].clone()
}

/// Every right, as `namespace resource verbs`.
fn rights(values: Value) -> Vec<String> {
    let words = |list: &Value| serde_json::from_value::<Vec<String>>(list.clone()).unwrap().join(",");
    let mut rights = Vec::new();
    for role in render(values).unwrap().iter().filter(|object| object["rules"].is_array()) {
        let namespace = role["metadata"]["namespace"].as_str().unwrap();
        let rules = role["rules"].as_array().unwrap().iter();
        rights.extend(rules.map(|rule| format!("{namespace} {} {}", words(&rule["resources"]), words(&rule["verbs"]))));
    }
    rights.sort();
    rights
}

#[test]
fn the_plain_manifests_are_in_step_with_the_chart() {
    let fresh = output(Command::new(root().join("deploy/manifests.sh")).env("KUBECONFIG", "/dev/null")).unwrap();
    let committed = std::fs::read_to_string(root().join("deploy/manifests.yaml")).unwrap();
    assert!(fresh == committed, "run deploy/manifests.sh > deploy/manifests.yaml");
}

#[test]
fn the_default_image_tag_is_this_version() {
    let image = &pod_template(json!({"pool": {"name": "p"}}))["spec"]["initContainers"][0]["image"];
    assert_eq!(image, concat!("registry.example.com/usher:", env!("CARGO_PKG_VERSION")));
}

#[test]
fn wrong_values_are_refused_by_name() {
    let pool = json!({"selector": "app=vllm"});
    for (values, cause) in [
        (json!({}), "exactly one of pool.selector"),
        (json!({"pool": {"selector": "app=vllm", "name": "p"}}), "exactly one of pool.selector"),
        (json!({"pool": pool, "image": {}}), "set image.repository"),
        (json!({"pool": pool, "replicaCount": 3}), "replicaCount"),
        (json!({"pool": {"selector": "app=vllm", "ports": [80000]}}), "ports"),
        (json!({"pool": pool, "paths": []}), "paths"),
        (json!({"pool": pool, "config": {"tenants": {"a": {"keys": ["sk-plain"]}}}}), "keys"),
        (json!({"pool": pool, "config": {"tenants": {"a": {"limits": {"tokensPerHour": 1}}}}}), "tokensPerHour"),
        (json!({"pool": pool, "config": {"tenants": {"a": {"objective": "b"}}}}), "b is not one of the objectives"),
        (json!({"pool": pool, "drain": {"timeoutSeconds": 3}}), "drain.graceSeconds"),
        (json!({"pool": pool, "mode": "picker", "httpFilters": [{"name": "auth"}]}), "httpFilters"),
    ] {
        let error = render(values.clone()).unwrap_err();
        assert!(error.contains(cause), "{values}: {error}");
    }
}

#[test]
fn rights_are_granted_only_where_they_are_needed() {
    assert_eq!(rights(json!({"pool": {"selector": "a=b"}})), ["gw events create", "gw pods list,watch"]);
    let sources = json!({"customUsageMetrics": [{"namespace": "gpu"}]});
    for config in [sources.clone(), json!({"metric": sources})] {
        let expected = [
            "gpu endpointslices list,watch",
            "gw events create",
            "llm inferenceobjectives,inferencemodelrewrites list,watch",
            "llm inferencepools list,watch",
            "llm pods list,watch",
        ];
        assert_eq!(rights(json!({"pool": {"name": "p", "namespace": "llm"}, "config": config})), expected);
    }
}

#[test]
fn a_change_of_settings_rolls_the_pods_and_one_of_scale_does_not() {
    let with = |name: &str, value| pod_template(json!({"pool": {"name": "p"}, name: value}));
    let plain = with("replicas", json!(2));
    assert_eq!(with("replicas", json!(null)), plain);
    assert_ne!(with("config", json!({"a": 1})), plain);
    assert_eq!(with("config", json!({"tenants": {"a": {"keys": []}}})), plain);
    assert_ne!(with("envoyClusters", json!([{"name": "a"}])), with("envoyClusters", json!([{"name": "b"}])));
    assert_ne!(with("httpFilters", json!([{"name": "a"}])), with("httpFilters", json!([{"name": "b"}])));
    assert_ne!(with("paths", json!(["/a"])), plain);
}

#[test]
fn the_chart_forwards_the_paths_that_the_gateway_does_by_default() {
    let pod = pod_template(json!({"pool": {"name": "p"}}));
    let arguments = pod["spec"]["initContainers"][0]["args"].as_array().unwrap().iter();
    let listed: BTreeSet<_> = arguments.filter_map(|argument| argument.as_str()?.strip_prefix("--path=")).collect();
    assert_eq!(listed, usher_api::default_paths().collect());
    assert!(render(json!({"pool": {"name": "p"}, "paths": ["*"]})).is_ok());
}

#[test]
fn one_value_sets_the_drain_deadline_and_the_grace_period() {
    let pod = &pod_template(json!({"pool": {"name": "p"}, "drain": {"timeoutSeconds": 3_000_000}}))["spec"];
    assert_eq!(pod["terminationGracePeriodSeconds"], 3_000_005);
    assert!(pod["containers"][0]["lifecycle"].to_string().contains("--drain-timeout=3000000s"));
}

#[test]
fn envoys_workers_follow_its_cpu_limit_or_else_its_request() {
    for (resources, source) in [(json!({}), "requests.cpu"), (json!({"limits": {"cpu": 4}}), "limits.cpu")] {
        let pod = pod_template(json!({"pool": {"name": "p"}, "envoy": {"resources": resources}}));
        assert_eq!(pod["spec"]["containers"][0]["env"][0]["valueFrom"]["resourceFieldRef"]["resource"], source);
    }
}

#[test]
fn the_rate_limit_example_adds_to_the_filters_that_authenticate() {
    let mut values = json!({"pool": {"name": "p"}});
    for name in ["jwt.yaml", "rate-limit.yaml"] {
        let text = std::fs::read_to_string(root().join("deploy/examples/auth").join(name)).unwrap();
        values.as_object_mut().unwrap().extend(serde_saphyr::from_str::<serde_json::Map<_, _>>(&text).unwrap());
    }
    let objects = render(values).unwrap();
    let filters = objects.iter().find_map(|object| object["data"]["http-filters.yaml"].as_str()).unwrap();
    assert!(filters.find("jwt_authn").unwrap() < filters.find("local_ratelimit").unwrap());
}
