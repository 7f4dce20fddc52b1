//! `--compat-metrics`.

use usher_harness::{
    MockPod, client,
    mock::{SCRIPT_HEADER, vllm_page},
    until,
};

use crate::*;

const REWRITE: &str =
    "modelRewrites: [{rules: [{matches: [{model: {value: alias}}], targets: [{modelRewrite: mock}]}]}]";

#[tokio::test]
async fn both_sets_of_names_carry_the_go_pickers_labels() {
    let (pods, config) = (MockPod::pool(1), file(REWRITE));
    pods[0].state().metrics = Some(vllm_page(2, 1, 0.25));
    let builder = prompt_gateway().pods(&pods).serve(["--compat-metrics=both", "--config"]).serve([config.path()]);
    let gateway = builder.start().await;
    stream_through(&gateway, &pods, &for_model("alias")).await;
    until("it to be counted", async || gateway.metric("usher_requests_total").await == 1.0).await;
    gateway.send(client::post(&for_model("alias"), &[(SCRIPT_HEADER, "500")])).await;
    until("it to be counted", async || gateway.metric("usher_requests_total").await == 2.0).await;
    let _open = gateway.stream(&for_model("alias")).await;

    let page = metrics_with(&gateway, r#"inference_pool_average_queue_size{name="usher"} 2"#).await;
    let old = r#"model_name="alias",target_model_name="mock""#;
    let (new, pod) = (format!(r#"{old},priority="0",fairness_id="default-flow""#), pods[0].address);
    let lines = format!(
        r#"inference_objective_request_total{{{old},priority="0"}} 2
           inference_objective_request_error_total{{{old},error_code="ModelServerError"}} 1
           inference_objective_request_duration_seconds_count{{{old}}} 1
           inference_objective_request_sizes_count{{{old}}} 2
           inference_objective_response_sizes_count{{{old}}} 1
           inference_objective_running_requests{{model_name="alias"}} 1
           inference_pool_ready_pods{{name="usher"}} 1
           inference_pool_average_kv_cache_utilization{{name="usher"}} 0.25
           inference_pool_per_pod_queue_size{{model_server_pod="{pod}-rank-0",name="usher"}} 2
           inference_extension_flow_control_queue_size{{{new},inference_pool="usher"}} 0
           llm_d_epp_request_total{{{new}}} 2
           llm_d_epp_request_running{{{new}}} 1
           llm_d_epp_request_ttft_seconds_count{{{new},streaming="true"}} 1
           llm_d_epp_flow_control_request_queue_duration_seconds_count{{{new},inference_pool="usher",outcome="Dispatched"}} 2
           llm_d_epp_ready_endpoints{{name="usher"}} 1
           llm_d_epp_per_endpoint_queue_size{{model_server_endpoint="{pod}-rank-0",name="usher"}} 2
           llm_d_epp_scheduler_e2e_duration_seconds_count 3"#
    );
    assert_lines(&page, &lines);
    assert!(page.metric("llm_d_epp_flow_control_pool_saturation").is_some());
    // promtool takes the d of llm_d for days.
    for line in monitoring::lint(&page).await.lines() {
        assert!(line.starts_with("llm_d_epp_") && line.ends_with("abbreviated units"), "{line}");
    }
}

#[tokio::test]
async fn an_autoscaler_sees_the_queue_of_a_model_that_has_no_pod_yet() {
    let (gateway, _endpoints) = empty_gateway(prompt_gateway().serve(["--compat-metrics=new"])).await;
    let labels =
        r#"model_name="m",target_model_name="m",priority="0",fairness_id="default-flow",inference_pool="usher""#;
    let (body, line) = (for_model("m"), format!("llm_d_epp_flow_control_queue_size{{{labels}}} 1"));
    tokio::select! {
        reply = gateway.post(&body) => panic!("it did not wait: {reply:?}"),
        page = metrics_with(&gateway, &line) => assert!(!page.text().contains("inference_extension_")),
    }
}

#[tokio::test]
async fn an_empty_pool_has_the_go_pickers_outcomes() {
    for (wait, outcome) in [("0s", "RejectedNoEndpoints"), ("1s", "EvictedNoEndpoints")] {
        let endpoints = file("");
        let builder = prompt_gateway().serve(["--compat-metrics=new", "--empty-pool-wait", wait, "--endpoints-file"]);
        let gateway = builder.serve([endpoints.path()]).start().await;
        assert_eq!(gateway.post(&for_model("m")).await.status, 503);
        let labels = format!(r#"outcome="{outcome}",priority="0",inference_pool="usher""#);
        let page = metrics_with(&gateway, &format!("llm_d_epp_flow_control_requests_total{{{labels}}} 1")).await;
        assert_eq!(page.metric("llm_d_epp_request_total"), Some(0.0));
    }
}
