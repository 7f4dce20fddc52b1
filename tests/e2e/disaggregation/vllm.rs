//! The filter calls the prefiller, and then lets the request go to the decoder.

use serde_json::{Value, json};
use usher_harness::{Gateway, MockPod, SimServer, chat, client, until};

use crate::{PARAMETERS, Pair, apis, last, with};

fn parameters() -> Value {
    serde_json::from_str(PARAMETERS).unwrap()
}

#[tokio::test]
async fn a_thinking_budget_and_the_token_apis_limits_give_way_to_one_token() {
    let pair = Pair::start("vllm").await;
    let messages =
        |thinking| json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4096, "thinking": thinking});
    let tokens = json!({"token_ids": [1, 2, 3], "sampling_params": {"max_tokens": 2000, "seed": 7}});
    for (path, body, member, for_prefill) in [
        ("/v1/messages", messages(json!({"type": "enabled", "budget_tokens": 2048})), "thinking", json!(null)),
        ("/v1/messages", messages(json!({"type": "disabled"})), "thinking", json!({"type": "disabled"})),
        ("/inference/v1/generate", tokens, "sampling_params", json!({"max_tokens": 1})),
    ] {
        pair.gateway.send(client::post_to(path, &body, &[])).await.pod();
        let [(prefill, _), (decode, _)] = [&pair.prefiller, &pair.decoder].map(last);
        assert_eq!([&prefill[member], &decode[member]], [&for_prefill, &body[member]]);
        assert!(decode["kv_transfer_params"].is_object());
    }
}

#[tokio::test]
async fn each_api_is_prefilled_for_one_token_and_decoded_with_the_prefiller_s_parameters() {
    let builder = Gateway::builder().config("modelRewrites: [{rules: [{targets: [{modelRewrite: mock}]}]}]");
    let pair =
        Pair::of(builder.init(["--access-log"]).serve(["--disaggregation=vllm", "--remote-prefill=always"])).await;
    for ((path, body, one_token), stream) in apis().into_iter().flat_map(|api| [(api.clone(), false), (api, true)]) {
        let body = with(body, json!({"model": "alias", "stream": stream}));
        let headers =
            [("authorization", "Bearer key"), ("x-api-key", "key"), ("x-request-id", "r1"), ("traceparent", "t")];
        assert_eq!(pair.gateway.send(client::post_to(path, &body, &headers)).await.pod(), pair.decoder.address);

        let (prefill, seen) = last(&pair.prefiller);
        assert!(headers.iter().all(|&(name, value)| seen[name] == value), "{seen:?}");
        assert_eq!(with(prefill.clone(), with(one_token, json!({"model": "mock", "stream": false}))), prefill);
        assert_eq!(prefill["kv_transfer_params"]["do_remote_decode"], true);
        assert_eq!(pair.prefiller.state().requests.last().unwrap().uri(), path);
        assert_eq!(last(&pair.decoder).0, with(body, json!({"model": "mock", "kv_transfer_params": parameters()})));
    }
    let (pick, name) = (pair.last_pick().await, pair.prefiller.address.to_string());
    assert_eq!((&pick["prefill"]["pod"]["name"], &pick["prefill"]["state"]), (&json!(name), &json!("served")));
    assert_eq!(pair.gateway.access_log("r1").await["prefill_pod"], name);
    assert_eq!(pair.gateway.metric_of("usher_remote_prefills_total", &["served"]).await, 8.0);
}

#[tokio::test]
async fn the_decoder_does_the_work_after_a_prefill_that_fails_or_gives_no_parameters() {
    let (pair, mut state) = (Pair::start("vllm").await, Vec::new());
    for (status, reply) in [(200, "{}"), (200, "no JSON"), (400, "{}"), (500, "{}")] {
        pair.prefiller.state().responder = Some(Box::new(move |_| (status, reply.into())));
        let body = chat([format!("{status} {reply}")]);
        assert_eq!(pair.gateway.post(&body).await.status, 200);
        assert_eq!(last(&pair.decoder).0, body);
        state.push(pair.last_pick().await["prefill"]["state"].clone());
    }
    assert_eq!(state, ["served", "served", "failed", "failed"]);
}

#[tokio::test]
async fn a_prefiller_that_dies_under_a_request_costs_none() {
    let Pair { prefiller, decoder, gateway } = Pair::start("vllm").await;
    prefiller.state().script = Some("headers");
    let held = tokio::spawn(client::send(gateway.listen, client::post(&chat(["first"]), &[])));
    until("the prefill to begin", async || prefiller.received() == 1).await;
    assert_eq!(decoder.received(), 0);
    drop(prefiller);
    assert_eq!(held.await.unwrap().pod(), decoder.address);
    assert_eq!(gateway.post(&chat(["second"])).await.status, 200);
    gateway.settled().await;
}

#[tokio::test]
async fn a_prefiller_that_hangs_is_given_up() {
    let pair = Pair::start("vllm").await;
    pair.prefiller.state().script = Some("headers");
    assert_eq!(pair.gateway.post(&chat(["Hello"])).await.pod(), pair.decoder.address);
    assert_eq!(
        (last(&pair.decoder).0, &pair.last_pick().await["prefill"]["state"]),
        (chat(["Hello"]), &json!("failed"))
    );
    until("its connection to close", async || pair.prefiller.holding() == 0).await;
}

#[tokio::test]
async fn the_prefiller_and_then_the_decoder_each_get_the_first_token_timeout() {
    let builder = Gateway::builder().init(["--first-token-timeout=3s"]);
    let pair = Pair::of(builder.serve(["--disaggregation=vllm", "--remote-prefill=always"])).await;
    pair.prefiller.state().script = Some("headers");
    let streamed = with(chat(["Hello"]), json!({"stream": true}));
    assert_eq!(pair.gateway.post(&streamed).await.pod(), pair.decoder.address);
    assert_eq!(pair.last_pick().await["prefill"]["state"], "failed");
}

#[tokio::test]
async fn with_shared_storage_the_decoder_only_comes_second() {
    let flags = ["--disaggregation=vllm", "--remote-prefill=always", "--kv-connector=shared-storage"];
    let pair = Pair::of(Gateway::builder().serve(flags)).await;
    pair.prefiller.state().reply = None;
    pair.prefiller.state().script = Some("headers");
    for (served, (path, body, one_token)) in apis().into_iter().enumerate() {
        let reply = tokio::spawn(client::send(pair.gateway.listen, client::post_to(path, &body, &[])));
        until("the prefill to begin", async || pair.prefiller.holding() == 1).await;
        assert_eq!(pair.decoder.received(), served);
        pair.prefiller.release();
        assert_eq!((reply.await.unwrap().pod(), last(&pair.decoder).0), (pair.decoder.address, body));
        assert_eq!(with(last(&pair.prefiller).0, one_token), last(&pair.prefiller).0);
    }
    pair.gateway.settled().await;
}

#[tokio::test]
async fn a_decoder_s_refusal_reaches_the_client() {
    let pair = Pair::start("vllm").await;
    pair.decoder.state().status = Some(400);
    assert_eq!(pair.gateway.post(&chat(["Hello"])).await.status, 400);
    assert_eq!(pair.last_pick().await["state"], "rejected");
}

#[tokio::test]
async fn a_client_may_leave_in_either_phase() {
    let pair = Pair::start("vllm").await;
    for pod in [&pair.prefiller, &pair.decoder] {
        pod.state().script = Some("headers");
        let client = tokio::spawn(client::send(pair.gateway.listen, client::post(&chat(["Hello"]), &[])));
        until("the pod to hold the request", async || pod.holding() == 1).await;
        client.abort();
        assert_eq!(pair.last_pick().await["state"], "abandoned");
        pod.state().script = None;
        pod.release();
    }
    assert_eq!(pair.gateway.post(&chat(["Hello"])).await.status, 200);
    assert_eq!((pair.prefiller.received(), pair.decoder.received()), (3, 2));
}

#[tokio::test]
async fn the_sidecar_may_die_in_either_phase() {
    let mut pair = Pair::start("vllm").await;
    let stream = pair.gateway.stream(&chat(["decoding"])).await;
    pair.prefiller.state().script = Some("headers");
    let held = tokio::spawn(client::send(pair.gateway.listen, client::post(&chat(["prefilling"]), &[])));
    until("the second prefill to begin", async || pair.prefiller.received() == 2).await;
    pair.gateway.lose_sidecar().await;

    pair.prefiller.release();
    assert_eq!(held.await.unwrap().status, 200);
    assert_eq!(last(&pair.decoder).0["kv_transfer_params"], parameters());
    for _ in 0..10 {
        assert_eq!(pair.gateway.post(&chat(["alone"])).await.pod(), pair.decoder.address);
    }
    pair.gateway.restart_sidecar().await;
    until("the stream to be counted again", async || pair.gateway.in_flight().await == 1).await;
    pair.decoder.release();
    assert!(stream.finish().await.unwrap().text().ends_with("[DONE]\n\n"));
    pair.gateway.settled().await;
    assert_eq!(pair.prefiller.received(), 2);
}

#[tokio::test]
async fn what_would_be_decoded_from_a_wrong_cache_stays_on_the_decoder() {
    let pair = Pair::start("vllm").await;
    for (path, body) in [
        ("/v1/completions", json!({"prompt": ["one", "two"]})),
        ("/v1/completions", json!({"prompt": [[1, 2], [3, 4]]})),
        ("/v1/completions", json!({"prompt": "one", "prompt_logprobs": 1})),
        ("/v1/chat/completions", with(chat(["Hello"]), json!({"n": 2}))),
        ("/v1/responses", json!({"input": "Hello", "previous_response_id": "resp_1"})),
        ("/v1/responses", json!({"input": "Hello", "background": true})),
        ("/v1/embeddings", json!({"input": "Hello"})),
        ("/tokenize", json!({"prompt": "Hello"})),
    ] {
        assert_eq!(pair.gateway.send(client::post_to(path, &body, &[])).await.status, 200);
        assert_eq!((pair.prefiller.received(), last(&pair.decoder).0), (0, body));
    }
    pair.gateway.settled().await;
}

#[tokio::test]
async fn with_mooncake_both_pods_get_one_transfer_id_and_the_decoder_the_prefiller_s_engine() {
    let bootstrap = MockPod::start();
    bootstrap.state().reply = Some("not yet".into());
    let flags = ["--disaggregation=vllm", "--remote-prefill=always", "--kv-connector=mooncake"];
    let pair =
        Pair::of(Gateway::builder().serve(flags).serve([format!("--bootstrap-port={}", bootstrap.address.port())]))
            .await;
    assert_eq!((pair.gateway.post(&chat(["early"])).await.status, pair.prefiller.received()), (200, 0));

    bootstrap.state().pages.insert("/query", r#"{"0":{"engine_id":"e7","worker_addr":{}}}"#.into());
    until("the engine to be known", async || {
        pair.gateway.post(&chat(["Hello"])).await;
        pair.prefiller.received() > 0
    })
    .await;
    let source = json!({"remote_engine_id": "e7", "remote_bootstrap_addr": format!("http://{}", bootstrap.address)});
    for (path, body, _) in apis() {
        pair.gateway.send(client::post_to(path, &body, &[])).await.pod();
        let id = last(&pair.prefiller).0["kv_transfer_params"]["transfer_id"].take();
        let own = json!({"do_remote_prefill": true, "do_remote_decode": false, "transfer_id": id});
        assert_eq!(last(&pair.decoder).0, with(body, json!({"kv_transfer_params": with(source.clone(), own)})));
    }
    pair.gateway.settled().await;
}

#[tokio::test]
async fn by_default_only_a_long_prompt_beside_streams_gets_a_prefiller() {
    let (prefiller, decoder) = tokio::join!(SimServer::start(&[]), SimServer::start(&[]));
    let flags = ["--disaggregation=vllm".into(), format!("--prefill-endpoints={}", prefiller.address)];
    let gateway = Gateway::builder().endpoints([decoder.address]).serve(flags).start().await;
    let mut streams = Vec::new();
    for number in 0..6 {
        let body = with(chat([format!("Count from {number}")]), json!({"stream": true, "max_tokens": 50_000}));
        streams.push(client::open(gateway.listen, client::post(&body, &[])).await.unwrap());
        streams[number].chunk().await.unwrap();
    }
    let long = gateway.post(&with(chat(["word ".repeat(20_000)]), json!({"max_tokens": 2}))).await;
    assert_eq!(long.json()["usage"]["completion_tokens"], 2);
    drop(streams);
    gateway.settled().await;
    let picks = gateway.picks().await;
    assert_eq!([&picks[0]["prefill"]["state"], &picks[6]["prefill"]], [&json!("served"), &Value::Null]);
}

#[tokio::test]
async fn the_cached_tokens_are_those_that_the_prefiller_found() {
    let pair = Pair::start("vllm").await;
    let usage = |cached| json!({"prompt_tokens": 50_000, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": cached}});
    pair.prefiller.state().reply = Some(json!({"kv_transfer_params": parameters(), "usage": usage(64)}).to_string());
    pair.decoder.state().reply = Some(json!({"usage": usage(49_990)}).to_string());
    pair.gateway.post(&chat(["Hello"])).await.pod();
    assert_eq!(pair.last_pick().await["cached_tokens"], 64);
    assert_eq!(pair.gateway.metric_of("usher_tenant_tokens_total", &["cached"]).await, 64.0);
}

#[tokio::test]
async fn a_transfer_reaches_one_decoder_even_if_that_fails() {
    let builder = Gateway::builder().serve(["--disaggregation=vllm", "--remote-prefill=always"]);
    let pair = Pair::of(builder.init(["--retry-failed"])).await;
    pair.decoder.state().status = Some(500);
    assert_eq!((pair.gateway.post(&chat(["Hello"])).await.status, pair.decoder.received()), (500, 1));
}

#[tokio::test]
async fn a_request_for_the_logprobs_of_its_prompt_is_served_whole() {
    let pair = Pair::start("vllm").await;
    for more in [json!({"prompt_logprobs": 0}), json!({"echo": true, "logprobs": 1})] {
        pair.gateway.post(&with(chat(["Hello"]), more)).await.pod();
    }
    assert_eq!(pair.prefiller.received(), 0);
}
