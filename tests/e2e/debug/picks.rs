//! `/debug/picks` and `/debug/explain`.

use usher_harness::{Gateway, MockPod, client, mock::SCRIPT_HEADER};

use crate::*;

async fn explain(gateway: &Gateway, query: &str, headers: &[(&str, &str)], body: &Value) -> Value {
    debug(gateway, Method::POST, &format!("/debug/explain{query}"), headers, &body.to_string()).await.json()
}

#[tokio::test]
async fn a_request_is_found_by_its_id_with_its_costs_and_its_reason() {
    let pods = MockPod::pool(3);
    let gateway = Gateway::over(&pods).await;
    let pod = post_as(&gateway, "first", &essay("tides")).await.pod().to_string();
    pick(&gateway, "first", "served").await;
    post_as(&gateway, "a b&c", &essay("tides")).await.pod();

    let again = pick(&gateway, "a%20b%26c", "served").await;
    assert_eq!([&again["pod"], &again["endpoint"], &again["candidates"][0]["name"]], [&json!(pod); 3]);
    assert_eq!(
        [&again["model"], &again["path"], &again["status"]],
        [&json!("mock"), &json!(client::CHAT), &json!(200)]
    );
    assert_eq!(again["why"], "100% of the prompt is cached there");
    humantime::parse_rfc3339(again["time"].as_str().unwrap()).unwrap();
    let candidates = again["candidates"].as_array().unwrap();
    assert_eq!(candidates.len(), 3);
    for candidate in candidates {
        let terms: f64 = candidate["terms"].as_object().unwrap().values().map(|term| term.as_f64().unwrap()).sum();
        assert!((terms - candidate["cost"].as_f64().unwrap()).abs() < 0.01, "{candidate}");
    }
    assert_eq!(picks(&gateway, "limit=1").await[0]["request_id"], "a b&c");
    assert!(picks(&gateway, "request_id=nobody").await.is_empty());

    let by_id = format!("ids=1-1,{}", again["id"].as_str().unwrap());
    for (query, matches) in [("search=IRS", 1), ("search=mock&limit=1", 2), ("request_id=irs", 0), (&by_id, 1)] {
        let found = get(gateway.debug, &format!("/debug/picks?{query}")).await.json();
        assert_eq!((&found["matches"], &found["cost_unit"]), (&json!(matches), &json!("ms")), "{query}");
    }
    assert_eq!(get(gateway.debug, "/debug/picks?ids=first").await.status, 400);
}

#[tokio::test]
async fn open_and_failed_requests_can_be_asked_for() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::over(&pods).await;
    post_as(&gateway, "fine", &essay("tides")).await.pod();
    gateway.send(client::post(&essay("winds"), &[("x-request-id", "broken"), (SCRIPT_HEADER, "500")])).await;
    let request = client::post(&essay("rain"), &[("x-request-id", "long"), (SCRIPT_HEADER, "stream")]);
    let stream = client::open(gateway.listen, request).await.unwrap();
    for (request_id, state) in [("fine", "served"), ("broken", "failed"), ("long", "running")] {
        pick(&gateway, request_id, state).await;
    }
    for (only, expected) in [("open", "long"), ("failed", "broken")] {
        let found = picks(&gateway, &format!("only={only}")).await;
        assert_eq!(found.iter().map(|pick| &pick["request_id"]).collect::<Vec<_>>(), [expected]);
    }
    drop(stream);
    pick(&gateway, "long", "abandoned").await;
    assert_eq!(picks(&gateway, "").await.len(), 3);
}

#[tokio::test]
async fn explain_says_where_a_request_would_go_and_changes_nothing() {
    let (pods, config) = (MockPod::pool(3), file("objectives: {urgent: 10}"));
    let gateway = Gateway::builder()
        .pods(&pods)
        .serve(["--trust-headers=objective", "--config"])
        .serve([config.path()])
        .start()
        .await;
    let pod = post_as(&gateway, "first", &essay("tides")).await.pod();
    pick(&gateway, "first", "served").await;

    let known = explain(&gateway, "", &[], &essay("tides")).await;
    assert_eq!([&known["verdict"], &known["endpoint"], &known["note"]], [&json!("route"), &json!(pod), &json!(null)]);
    assert_eq!(known["why"], "100% of the prompt is cached there");
    for _ in 0..2 {
        let new = explain(&gateway, "", &[("x-gateway-inference-objective", "urgent")], &essay("winds")).await;
        assert_eq!(new["priority"], 10);
        assert!(new["candidates"].as_array().unwrap().iter().all(|candidate| candidate["cached_tokens"] == 0));
    }
    let no_prompt = explain(&gateway, "?path=/tokenize", &[], &essay("tides")).await;
    assert!(no_prompt["note"].as_str().unwrap().contains("load alone"), "{no_prompt}");

    assert_eq!((gateway.in_flight().await, picks(&gateway, "").await.len()), (0, 1));
    assert_eq!(gateway.metric("usher_pick_duration_seconds_count").await, 1.0);
    assert_eq!(pods.iter().map(MockPod::received).sum::<usize>(), 1);
}
