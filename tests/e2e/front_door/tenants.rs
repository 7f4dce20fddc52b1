//! Usage by team, in metrics and in the access log.

use serde_json::json;
use usher_harness::{Gateway, MockPod, SimServer, chat, client, until};

#[tokio::test]
async fn a_tenant_is_charged_what_the_engine_says() {
    let server = SimServer::start(&["--decode-speed=20"]).await;
    let builder = Gateway::builder().endpoints([server.address]).serve(["--trust-headers=tenant,priority"]);
    let mut gateway = builder.init(["--access-log"]).start().await;
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let send = async |gateway: &Gateway, tenant: &str, id: &str, streamed: bool| {
        let mut body = chat(["Tell me of tides. ".repeat(100)]);
        (body["stream"], body["max_tokens"]) = (streamed.into(), 50.into());
        let headers =
            [("x-usher-tenant", tenant), ("x-usher-priority", "3"), ("x-request-id", id), ("traceparent", trace)];
        gateway.send(client::post(&body, &headers)).await
    };
    let first = send(&gateway, "a \"b\"", "1", false).await.json()["usage"].take();
    let second = send(&gateway, "a \"b\"", "2", false).await.json()["usage"].take();
    send(&gateway, "streamer", "3", true).await;
    until("all to be counted", async || gateway.metric("usher_tenant_requests_total").await == 3.0).await;

    let tokens = async |tenant: &str, source: &str, kind: &str| {
        gateway.metric_of("usher_tenant_tokens_total", &["model=\"mock\"", tenant, source, kind]).await
    };
    let (input, cached) = (first["prompt_tokens"].as_f64().unwrap(), &second["prompt_tokens_details"]["cached_tokens"]);
    for (kind, expected) in [("input", 2.0 * input), ("cached", cached.as_f64().unwrap()), ("output", 100.0)] {
        assert_eq!(tokens(r#"tenant="a \"b\"""#, "reported", kind).await, expected, "{kind}");
        assert_eq!(tokens("tenant=\"a", "estimated", kind).await + tokens("streamer", "estimated", kind).await, 0.0);
    }
    assert_eq!(
        [tokens("streamer", "reported", "input").await, tokens("streamer", "reported", "output").await],
        [input, 50.0]
    );

    let line = gateway.access_log("2").await;
    let fields = ["tenant", "model", "priority", "cached_tokens", "output_tokens", "estimated_tokens", "trace_id"];
    let expected = json!(["a \"b\"", "mock", "3", cached.to_string(), "50", null, trace[3..35]]);
    assert_eq!(json!(fields.map(|field| &line[field])), expected);
    assert!(line["client_address"].as_str().unwrap().starts_with("127."));
    assert_eq!(gateway.access_log("3").await["output_tokens"], "50");

    gateway.sidecar.kill();
    send(&gateway, "unseen", "4", false).await;
    assert_eq!(gateway.access_log("4").await["tenant"], "unseen");
}

#[tokio::test]
async fn a_request_whose_prompt_is_not_read_is_charged_too() {
    let pod = MockPod::serving("mock");
    pod.state().reply = Some(r#"{"usage":{"prompt_tokens":70}}"#.into());
    let gateway = Gateway::builder().endpoints([pod.address]).serve(["--trust-headers=tenant"]).start().await;
    let (padded, rerank) = (chat([" ".repeat(17 << 20)]), json!({"model": "mock", "query": "Hi"}));
    for (tenant, path, body) in [("pads", client::CHAT, padded), ("ranks", "/v1/rerank", rerank)] {
        gateway.send(client::post_to(path, &body, &[("x-usher-tenant", tenant)])).await.pod();
        let charged = async || gateway.metric_of("usher_tenant_tokens_total", &[tenant, "reported", "input"]).await;
        until(tenant, async || charged().await == 70.0).await;
    }
}
