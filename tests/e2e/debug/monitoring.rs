//! The dashboard and the alert rules, against Prometheus's own tool and the pages that a gateway serves.

use std::{collections::BTreeSet, ffi::OsStr, fs, process::Stdio};

use tokio::process::Command;
use usher::{Pool, Scheduler, Telemetry, TelemetryArgs};
use usher_harness::{MockPod, root, tool};

use crate::*;

/// promtool's exit status for input that is valid but unconventional.
const LINT: i32 = 3;

fn shipped(name: &str) -> String {
    fs::read_to_string(root().join("deploy/monitoring").join(name)).unwrap()
}

/// What it printed, after it succeeded or found only lint.
async fn promtool(arguments: &[&OsStr], input: Stdio) -> String {
    let program = tokio::task::spawn_blocking(|| tool("promtool")).await.unwrap();
    let output = Command::new(program).args(arguments).stdin(input).output().await.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(matches!(output.status.code(), Some(0 | LINT)), "{text}");
    text
}

pub async fn lint(page: &Reply) -> String {
    promtool(&["check", "metrics"].map(OsStr::new), file(&page.text()).reopen().unwrap().into()).await
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("usher_")).collect()
}

/// The page for a pod with two ports and a usage metric, which in a gateway would take a cluster.
fn page_with_custom_usage() -> String {
    let endpoint = |port: u16| {
        let (address, custom) = (format!("10.0.0.7:{port}"), json!({"gpu": 0.87, "unknown": null}));
        let cache = json!({"known": true, "prediction_error": 0.01});
        json!({"name": "llm/a", "address": address, "state": "ready", "custom": custom, "cache": cache})
    };
    let endpoints = serde_json::from_value(json!([endpoint(8000), endpoint(8001)])).unwrap();
    let telemetry = Telemetry::new(&TelemetryArgs::default(), None);
    telemetry.refresh(Pool { ready: Some(2), total: Some(2), endpoints, ..Pool::default() });
    telemetry.metrics(&Scheduler::new(Default::default(), false, Vec::new()).unwrap()).text()
}

#[test]
fn a_pod_with_two_ports_is_one_pod_with_one_usage() {
    let page = page_with_custom_usage();
    let usage: Vec<_> = page.lines().filter(|line| line.starts_with("usher_endpoint_custom_usage")).collect();
    assert_eq!(usage, [r#"usher_endpoint_custom_usage{endpoint="llm/a",name="gpu"} 0.87"#]);
    assert!(page.contains("\nusher_pool_ready_pods 1\n") && page.contains("usher_pool_endpoints{state=\"ready\"} 2\n"));
}

#[tokio::test]
async fn promtool_accepts_the_metrics_and_all_that_are_used_exist_and_are_documented() {
    let (pods, store) = ([MockPod::serving("mock")], usher_harness::valkey::Valkey::start().await);
    let outside = MockPod::start();
    let config = json!({
        "tenantDefaults": {"limits": {"concurrent": 9}},
        "objectives": {"chat": 1},
        "defaultObjective": "chat",
        "models": [{"name": "far", "overflow": {"url": format!("http://{}", outside.address)}}],
    });
    let gateway = prompt_gateway().config(config).pods(&pods).env("USHER_STATE_URL", store.url()).start().await;
    let gateway = gateway.knows_models().await;
    assert_eq!(gateway.post(&for_model("far")).await.header("x-usher-overflow"), "true");
    gateway.post(&for_model("a \"quoted\" \\ name")).await.pod();
    stream_through(&gateway, &pods, &essay("tides")).await;
    let own = eventually("every gauge", async || {
        let page = get(gateway.metrics, "/metrics").await;
        let late = [
            "usher_endpoint_cache_hit_ratio",
            "usher_endpoint_kv_usage_ratio",
            "usher_model_saturation_ratio",
            "usher_finding",
        ];
        late.iter().all(|name| page.metric(name).is_some()).then_some(page)
    })
    .await;
    assert_eq!(lint(&own).await, "");
    assert!(!own.text().contains("llm_d_epp") && !own.text().contains("inference_"));

    let pages =
        [own.text(), page_with_custom_usage(), get(gateway.health, "/stats/prometheus").await.text()].join("\n");
    let exported: BTreeSet<_> = usher_promtext::samples(pages.as_bytes()).map(|sample| sample.name).collect();
    let manual = fs::read_to_string(root().join("docs/reference/metrics.md")).unwrap();
    let used = shipped("dashboard.json") + &shipped("alerts.yaml");
    assert!(metric_names(&used).contains("usher_fail_open_total"));
    assert_eq!(&metric_names(&used) - &exported, BTreeSet::new());

    let families = usher_promtext::types(pages.as_bytes()).map(|(name, _)| name);
    assert_eq!(families.filter(|name| name.starts_with("usher_")).collect::<BTreeSet<_>>(), metric_names(&manual));
}

#[tokio::test]
async fn the_alerts_fire_when_they_should() {
    let (rules, cases) = (root().join("deploy/monitoring/alerts.yaml"), root().join("tests/e2e/debug/alerts.yaml"));
    promtool(&["check".as_ref(), "rules".as_ref(), rules.as_ref()], Stdio::null()).await;
    promtool(&["test".as_ref(), "rules".as_ref(), cases.as_ref()], Stdio::null()).await;
}

#[tokio::test]
async fn every_query_of_the_dashboard_is_promql() {
    let dashboard: Value = serde_json::from_str(&shipped("dashboard.json").replace("$__rate_interval", "1m")).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array());
    let rule = |(n, target): (usize, &Value)| json!({"record": format!("panel:{n}"), "expr": target["expr"]});
    let rules: Vec<_> = targets.flatten().enumerate().map(rule).collect();
    let group = file(&json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string());
    let said = promtool(&["check".as_ref(), "rules".as_ref(), group.path().as_ref()], Stdio::null()).await;
    assert!(rules.len() > 20 && said.contains(&format!("{} rules found", rules.len())), "{said}");
}
