//! A tenant's tokens are those that the engine counts.

use serde_json::{Value, json};
use usher_harness::{
    Gateway, MockPod, SimServer, chat,
    client::{self, CHAT},
    mock::SCRIPT_HEADER,
    until,
};

use crate::{Front, addresses, serving, tokens, with};

#[tokio::test]
async fn a_stream_is_counted_whatever_its_client_asks_for_and_gets_only_that() {
    let server = SimServer::start(&["--decode-speed=100"]).await;
    let events = |text: String| {
        let data = text.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
        Vec::from_iter(data.map(|event| (event["choices"].clone(), event["usage"]["completion_tokens"].as_u64())))
    };
    for front in Front::each([server.address], "").await {
        let running = json!({"include_usage": true, "continuous_usage_stats": true});
        for (tenant, options) in [("none", Value::Null), ("total", json!({"include_usage": true})), ("all", running)] {
            let body = with(
                chat(["Tell me of tides."]),
                json!({"stream": true, "max_tokens": 150, "stream_options": options}),
            );
            let direct = client::send(server.address, client::post(&body, &[])).await;
            assert_eq!(events(front.post(tenant, CHAT, &body).await.text()), events(direct.text()), "{tenant}");
            assert_eq!(front.tokens(tenant, 1, "reported").await, [12, 150], "{tenant}");
        }
    }
}

#[tokio::test]
async fn a_client_that_leaves_is_charged_for_what_it_was_sent() {
    let server = SimServer::start(&[]).await;
    let body = with(chat(["Tell me of tides."]), json!({"stream": true, "max_tokens": 100_000}));
    for front in Front::each([server.address], "").await {
        let mut stream = client::open(front.listen, client::post(&body, &[("x-usher-tenant", "a")])).await.unwrap();
        let mut seen = 0;
        while seen < 30 {
            seen += str::from_utf8(&stream.chunk().await.unwrap().unwrap()).unwrap().matches("\n\n").count() as u32;
        }
        drop(stream);
        let [input, output] = front.tokens("a", 1, "reported").await;
        assert!(input == 12 && output >= seen, "{input} and {output}");
    }
}

#[tokio::test]
async fn one_that_leaves_before_any_token_is_charged_an_estimate_of_its_prompt() {
    let pods = serving(&["mock"]);
    for (front, before) in Front::each(addresses(&pods), "").await.iter().zip(0..) {
        let request =
            client::post(&chat(["word".repeat(1000)]), &[("x-usher-tenant", "a"), (SCRIPT_HEADER, "headers")]);
        tokio::select! {
            reply = client::send(front.listen, request) => panic!("{reply:?}"),
            () = until("it to reach its pod", async || pods[0].received() > before) => {}
        }
        assert!(matches!(front.tokens("a", 1, "estimated").await, [950..1050, 0]));
    }
}

#[tokio::test]
async fn a_whole_response_is_counted_wherever_its_counts_stand_and_is_never_compressed() {
    let pods = serving(&["mock"]);
    let early = format!(
        r#"{{"usage":{{"prompt_tokens":9,"completion_tokens":20}},"prompt_token_ids":[{}7]}}"#,
        "7,".repeat(60_000)
    );
    for front in Front::each(addresses(&pods), "").await {
        for (tenant, path, reply, expected) in
            [("early", CHAT, &*early, [9, 20]), ("ranks", "/v1/rerank", r#"{"usage":{"total_tokens":900}}"#, [900, 0])]
        {
            pods[0].state().reply = Some(reply.into());
            let headers = [("x-usher-tenant", tenant), ("accept-encoding", "gzip")];
            client::send(front.listen, client::post_to(path, &chat(["Hi"]), &headers)).await.pod();
            assert_eq!(front.tokens(tenant, 1, "reported").await, expected);
            assert!(!pods[0].state().requests.pop().unwrap().headers().contains_key("accept-encoding"));
        }
    }
}

#[tokio::test]
async fn requests_that_end_while_the_sidecar_is_down_are_counted_once_it_is_back() {
    let pods = MockPod::pool(1);
    pods[0].state().reply = Some(r#"{"usage":{"prompt_tokens":9,"completion_tokens":20}}"#.into());
    let mut gateway = Gateway::builder().pods(&pods).serve(["--trust-headers=tenant"]).start().await;
    let request = |script| client::post(&chat(["Hi"]), &[("x-usher-tenant", "a"), (SCRIPT_HEADER, script)]);
    let picked = tokio::spawn(client::send(gateway.listen, request("headers")));
    until("it to reach its pod", async || pods[0].received() == 1).await;
    gateway.lose_sidecar().await;
    pods[0].release();
    picked.await.unwrap().pod();
    for _ in 0..9 {
        gateway.send(request("")).await.pod();
    }
    gateway.restart_sidecar().await;
    assert_eq!(tokens(gateway.metrics, "a", 10, "reported").await, [90, 200]);
}
