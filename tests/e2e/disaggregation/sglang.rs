//! Both pods get the request at once. The mocks wait for each other, as SGLang does.

use serde_json::json;
use usher_harness::{Gateway, MockPod, chat, client, until};

use crate::{Pair, apis, last, with};

/// Sends a request that neither pod answers before the other has it. Returns its room.
async fn meet(pair: &Pair, path: &str, body: &serde_json::Value) -> u64 {
    let pods = [&pair.prefiller, &pair.decoder];
    pods.iter().for_each(|pod| pod.state().script = Some("headers"));
    let reply =
        tokio::spawn(client::send(pair.gateway.listen, client::post_to(path, body, &[("authorization", "key")])));
    until("both pods to have it", async || pods.iter().all(|pod| pod.holding() == 1)).await;
    pods.iter().for_each(|pod| pod.release());
    assert_eq!(reply.await.unwrap().pod(), pair.decoder.address);

    let [(prefill, headers), (decode, _)] = pods.map(last);
    let room = decode["bootstrap_room"].as_u64().unwrap();
    let both = json!({"bootstrap_host": pair.prefiller.address.ip(), "bootstrap_port": 8998, "bootstrap_room": room});
    assert_eq!(decode, with(body.clone(), both));
    let decode = if path == "/v1/responses" { with(decode, json!({"store": false})) } else { decode };
    assert_eq!(
        (prefill, &*headers["authorization"]),
        (with(decode, json!({"stream": false, "stream_options": null, "routed_dp_rank": null})), "key")
    );
    room
}

#[tokio::test]
async fn both_pods_get_one_room_on_each_api_with_the_sidecar_and_without() {
    let (mut pair, mut rooms) = (Pair::start("sglang").await, std::collections::BTreeSet::new());
    let list = ("/generate", json!({"text": ["one", "two"], "bootstrap_host": "evil"}), json!({}));
    for is_alive in [true, false] {
        for (path, body, _) in apis().into_iter().chain([list.clone()]) {
            rooms.insert(meet(&pair, path, &with(body, json!({"stream": is_alive}))).await);
        }
        if is_alive {
            pair.gateway.settled().await;
            pair.gateway.lose_sidecar().await;
        }
    }
    assert_eq!(rooms.len(), 10);
}

#[tokio::test]
async fn a_prefiller_s_failure_ends_the_request_and_frees_the_decoder() {
    let pair = Pair::start("sglang").await;
    pair.decoder.state().script = Some("headers");
    for (status, told) in [(500, 502), (400, 400)] {
        pair.prefiller.state().responder = Some(Box::new(move |_| (status, r#"{"message":"Too long."}"#.into())));
        let reply = pair.gateway.post(&chat([status.to_string()])).await;
        assert_eq!((reply.status, reply.header("x-usher-reason")), (told, "prefill_failed"));
        assert_eq!(reply.text().contains("Too long."), status == 400);
        until("the decoder's connection to close", async || pair.decoder.holding() == 0).await;
    }
    pair.gateway.settled().await;
}

#[tokio::test]
async fn a_stream_that_has_opened_is_cut_when_its_prefiller_dies() {
    let Pair { prefiller, decoder, gateway } = Pair::start("sglang").await;
    (prefiller.state().script, decoder.state().script) = (Some("headers"), Some("opens"));
    let stream = client::open(gateway.listen, client::post(&with(chat(["Hello"]), json!({"stream": true})), &[])).await;
    until("the prefill to begin", async || prefiller.holding() == 1).await;
    drop(prefiller);
    assert!(stream.unwrap().finish().await.is_err());
    gateway.settled().await;
}

#[tokio::test]
async fn a_client_that_leaves_frees_the_decoder() {
    let pair = Pair::start("sglang").await;
    (pair.prefiller.state().script, pair.decoder.state().script) = (Some("headers"), Some("headers"));
    let client = tokio::spawn(client::send(pair.gateway.listen, client::post(&chat(["Hello"]), &[])));
    until("both to be counted", async || pair.gateway.in_flight().await == 2 && pair.decoder.holding() == 1).await;
    client.abort();
    until("the decoder's connection to close", async || pair.decoder.holding() == 0).await;
    pair.gateway.settled().await;
}

#[tokio::test]
async fn both_pods_get_the_rewritten_model_and_a_decoder_s_refusal_reaches_the_client() {
    let builder = Gateway::builder().config("modelRewrites: [{rules: [{targets: [{modelRewrite: mock}]}]}]");
    let pair = Pair::of(builder.serve(["--disaggregation=sglang"])).await;
    pair.prefiller.state().script = Some("headers");
    pair.decoder.state().status = Some(400);
    assert_eq!(pair.gateway.post(&with(chat(["Hello"]), json!({"model": "alias"}))).await.status, 400);
    until("the prefiller to have it", async || pair.prefiller.received() == 1).await;
    assert!([&pair.prefiller, &pair.decoder].into_iter().all(|pod| last(pod).0["model"] == "mock"));
    pair.gateway.settled().await;
}

#[tokio::test]
async fn the_sidecar_may_die_under_a_pair() {
    let mut pair = Pair::start("sglang").await;
    (pair.prefiller.state().script, pair.decoder.state().script) = (Some("headers"), Some("headers"));
    let reply = tokio::spawn(client::send(pair.gateway.listen, client::post(&chat(["Hello"]), &[])));
    until("both pods to have it", async || pair.prefiller.holding() + pair.decoder.holding() == 2).await;
    pair.gateway.restart_sidecar().await;
    [&pair.prefiller, &pair.decoder].into_iter().for_each(MockPod::release);
    assert_eq!(reply.await.unwrap().pod(), pair.decoder.address);
    pair.gateway.settled().await;
}

#[tokio::test]
async fn a_prefiller_that_hangs_is_bounded_by_the_first_token_timeout() {
    let pair = Pair::of(Gateway::builder().init(["--first-token-timeout=1s"]).serve(["--disaggregation=sglang"])).await;
    (pair.prefiller.state().script, pair.decoder.state().script) = (Some("headers"), Some("headers"));
    assert_eq!(pair.gateway.post(&with(chat(["Hello"]), json!({"stream": true}))).await.status, 504);
    until("the decoder's connection to close", async || pair.decoder.holding() == 0).await;
    pair.gateway.settled().await;
}

#[tokio::test]
async fn a_request_that_would_go_wrong_when_split_is_refused_with_the_sidecar_and_without() {
    let mut pair = Pair::start("sglang").await;
    for is_alive in [true, false] {
        for (path, more) in [
            (client::CHAT, json!({"n": 2})),
            ("/v1/completions", json!({"echo": true, "logprobs": 1})),
            ("/generate", json!({"sampling_params": [{"n": 1}, {"n": 3}]})),
            ("/generate", json!({"return_logprob": true, "logprob_start_len": 0})),
        ] {
            let reply = pair.gateway.send(client::post_to(path, &with(chat(["Hello"]), more), &[])).await;
            assert_eq!((reply.status, reply.header("x-usher-reason")), (400, "cannot_be_split"));
        }
        if is_alive {
            pair.gateway.lose_sidecar().await;
        }
    }
    assert_eq!(pair.prefiller.received() + pair.decoder.received(), 0);
}

#[tokio::test]
async fn a_pair_is_of_one_revision_and_names_the_prefillers_own_port_and_rank_with_the_sidecar_and_without() {
    let prefillers = [7001, 7002]
        .map(|port| MockPod::sglang(&json!({"disaggregation_bootstrap_port": port, "disable_radix_cache": false}), 2));
    let (decoders, list) = ([(); 2].map(|()| MockPod::serving("mock")), tempfile::NamedTempFile::new().unwrap());
    let lines = [("prefill", &prefillers), ("decode", &decoders)].map(|(role, pods)| {
        [0, 1].map(|at| format!("{} role={role} disaggregatedset.x-k8s.io/revision=r{at}\n", pods[at].address)).concat()
    });
    std::fs::write(&list, lines.concat()).unwrap();
    let flags = ["--disaggregation=sglang".into(), format!("--endpoints-file={}", list.path().display())];
    let mut gateway = Gateway::builder().serve(flags).start().await.knows_models().await;
    for pod in &prefillers {
        until("its settings to be read", async || gateway.endpoint(pod.address).await["prefix_caching"] == true).await;
    }
    for is_alive in [true, false] {
        let mut seen = std::collections::BTreeSet::new();
        until("each rank of each revision to serve", async || {
            let before = prefillers.each_ref().map(MockPod::received);
            let decoder = gateway.post(&chat([fastrand::u64(..).to_string()])).await.pod();
            let at = usize::from(decoder == decoders[1].address);
            until("its prefiller to have it", async || prefillers[at].received() > before[at]).await;
            let [(prefill, _), (decode, _)] = [&prefillers[at], &decoders[at]].map(last);
            assert_eq!([&prefill["bootstrap_port"], &decode["bootstrap_port"]], [7001 + at; 2]);
            let rank = prefill["routed_dp_rank"].as_u64().unwrap();
            assert_eq!([&prefill["disagg_prefill_dp_rank"], &decode["disagg_prefill_dp_rank"]], [rank; 2]);
            seen.insert((at, rank));
            seen.len() == 4
        })
        .await;
        if is_alive {
            gateway.lose_sidecar().await;
        }
    }
}
