//! Objectives with targets, and priorities that are passed on to engines.

use serde_json::{Value, json};
use usher_harness::{Gateway, MockPod, chat, client, mock::SCRIPT_HEADER, until};

#[tokio::test]
async fn a_request_that_would_be_late_gets_429_and_each_result_is_counted() {
    let pod = MockPod::serving("mock");
    let config = "objectives: {chat: {ttft: 1s, ttftPer1k: 62ms, tpot: 1h, whenLate: refuse}}\ndefaultObjective: chat";
    let builder = Gateway::builder().endpoints([pod.address]).config(config).serve(["--trust-headers=objective"]);
    let gateway = builder.start().await.knows_models().await;
    assert_eq!(gateway.post(&chat(["Hi"])).await.status, 200);
    let mut stream = chat(["Hello"]);
    stream["stream"] = true.into();
    assert_eq!(gateway.send(client::post(&stream, &[("x-llm-d-slo-ttft-ms", "0.001")])).await.status, 200);

    let long = client::post(&chat(["x".repeat(1_200_000)]), &[(SCRIPT_HEADER, "headers")]);
    tokio::spawn(client::try_send(gateway.listen, long));
    until("the pod to be busy", async || pod.received() == 3).await;
    let reply = gateway.post(&chat(["Hi"])).await;
    assert_eq!((reply.status, reply.header("x-usher-reason")), (429, "late"));
    assert!(reply.header("retry-after").parse::<u32>().unwrap() > 10, "{reply:?}");

    for result in ["on_time", "late", "refused"] {
        let count = async || gateway.metric_of("usher_objective_requests_total", &["mock", "chat", result]).await;
        until(result, async || count().await == 1.0).await;
    }
    until("the need to show", async || gateway.metric_of("usher_model_needed_pods", &["mock"]).await > 1.0).await;
}

#[tokio::test]
async fn an_engine_is_told_the_priority_in_the_way_that_it_understands() {
    for (settings, in_body) in [
        (json!({"enable_priority_scheduling": true}), -1),
        (json!({"enable_priority_scheduling": true, "schedule_low_priority_values_first": true}), 1),
        (json!({"enable_priority_scheduling": false}), 99),
    ] {
        let pod = MockPod::serving("mock");
        pod.state().owner = Some("sglang");
        pod.state().pages.insert("/server_info", settings.to_string());
        let builder = Gateway::builder().endpoints([pod.address]).serve(["--trust-headers=priority"]);
        let gateway = builder.start().await.knows_models().await;
        let mut body = chat(["Hi"]);
        body["priority"] = 99.into();
        until("the engine's settings to be read", async || {
            gateway.send(client::post(&body, &[("x-usher-priority", "-1"), ("x-vllm-priority", "-99")])).await;
            let seen = pod.state().requests.pop().unwrap();
            assert_eq!(seen.headers()["x-vllm-priority"], "1");
            serde_json::from_slice::<Value>(seen.body()).unwrap()["priority"] == in_body
        })
        .await;
    }
}
