//! Pages that are read.

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use usher_harness::{MockPod, chat, mock::vllm_page, pages::Pages, until};

use crate::{gateway, row, waiting};

fn load(row: &Value) -> Value {
    json!([row["waiting"], row["running"], row["kv_usage"]])
}

#[tokio::test]
async fn one_pool_may_mix_engines_versions_and_configured_names() {
    let pages = [
        "vllm:num_requests_waiting 3\nvllm:num_requests_running 4\nvllm:gpu_cache_usage_perc 0.5",
        r#"vllm:num_requests_waiting{engine="0"} 1
           vllm:num_requests_waiting{engine="1"} 2
           vllm:num_requests_waiting_by_reason{engine="1"} 2
           vllm:num_requests_running{engine="0"} 4
           vllm:kv_cache_usage_perc{engine="0"} 0.25
           vllm:kv_cache_usage_perc{engine="1"} 0.75
           vllm:gpu_cache_usage_perc{engine="1"} 0.75"#,
        r#"sglang_num_queue_reqs{priority=""} 3
           sglang_num_queue_reqs{priority="1"} 3
           sglang_num_running_reqs{tp_rank="0"} 4
           sglang_num_running_reqs{tp_rank="1"} 4
           sglang_token_usage 0.5"#,
        "mine{state=\"queued\"} 3\nmine{state=\"active\"} 4\nmine_cache 0.5",
    ];
    let servers = futures::future::join_all(pages.map(Pages::serving)).await;
    let config = NamedTempFile::new().unwrap();
    let names = "waiting: mine{state=queued}\n  running: mine{state=\"active\"}\n  kvUsage: mine_cache";
    std::fs::write(&config, format!("modelServerMetrics:\n  {names}")).unwrap();
    let flags = format!("--config {}", config.path().display());
    let gateway = gateway(servers.iter().map(|server| server.address), &flags).await;
    for server in &servers {
        let row = row(&gateway, server.address, "a first scrape", |row| !row["waiting"].is_null()).await;
        assert_eq!(load(&row), json!([3, 4, 0.5]));
    }
}

#[tokio::test]
async fn an_odd_value_or_a_junk_line_costs_no_other() {
    let server = Pages::serving(vllm_page(1, 2, 0.5)).await;
    let gateway = gateway([server.address], "").await;
    assert_eq!(load(&waiting(&gateway, server.address, 1).await), json!([1, 2, 0.5]));
    server.set("/metrics", format!("Traceback {{\"\n{}\nvllm:num_requests_running{{cut=\"", vllm_page(3, 4, f64::NAN)));
    let row = waiting(&gateway, server.address, 3).await;
    assert_eq!((load(&row), &row["metrics_error"]), (json!([3, 4, null]), &Value::Null));
}

#[tokio::test]
async fn healthy_scrapes_share_a_connection_and_log_nothing() {
    let server = Pages::serving(vllm_page(1, 0, 0.0)).await;
    let gateway = gateway([server.address], "--refresh-metrics-interval=5ms --log-level=debug").await;
    waiting(&gateway, server.address, 1).await;
    server.asked("/metrics", 200).await;
    // A request for the models that meets a scrape opens a connection of its own, and a busy machine a few more.
    assert!(server.connections() <= 20 + server.seen("/v1/models").requests, "{}", server.connections());
    let log = gateway.sidecar.log();
    assert!(!log.contains("scrape") && !log.contains("models"), "{log}");
}

#[tokio::test]
async fn the_first_scrape_does_not_wait_for_the_period_and_may_use_another_port_and_path() {
    let (serving, metrics) = (Pages::serving(vllm_page(9, 0, 0.0)).await, Pages::serving("").await);
    metrics.set("/prometheus/metrics", "trtllm_num_requests_waiting 3");
    let port = format!("--model-server-metrics-port={}", metrics.address.port());
    let flags = format!("{port} --model-server-metrics-path=/prometheus/metrics --refresh-metrics-interval=1h");
    let gateway = gateway([serving.address], &flags).await;
    waiting(&gateway, serving.address, 3).await;
    assert_eq!((serving.seen("/metrics").requests, metrics.seen("/v1/models").requests), (0, 0));
}

#[tokio::test]
async fn an_idle_server_is_read_a_third_as_often_until_it_is_picked() {
    let [idle, busy] = [(); 2].map(|()| MockPod::start());
    busy.state().metrics = Some(vllm_page(0, 1, 0.0));
    let gateway = gateway([idle.address, busy.address], "--refresh-metrics-interval=40ms").await;
    let share = async || {
        let scrapes = || [&idle, &busy].map(|pod| pod.state().scrapes as f64);
        let before = scrapes();
        until("more scrapes", async || scrapes()[1] >= before[1] + 40.0).await;
        (scrapes()[0] - before[0]) / (scrapes()[1] - before[1])
    };
    assert!(share().await < 0.7);
    let mut streams = Vec::new();
    while idle.received() == 0 {
        streams.push(gateway.stream(&chat([streams.len().to_string()])).await);
    }
    assert!(share().await > 0.7);
}
