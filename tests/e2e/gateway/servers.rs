//! What real servers and their clients do, beyond the usual.

use std::collections::BTreeSet;

use futures::future::join_all;
use http::Method;
use serde_json::{Value, json};
use usher_harness::{Gateway, MockPod, chat, client, get, mock::LINES, until, usher};

use crate::{prose, tally};

fn last_body(pod: &MockPod) -> Value {
    serde_json::from_slice(pod.state().requests.last().unwrap().body()).unwrap()
}

fn ollama(model: &str) -> MockPod {
    let pod = MockPod::serving(model);
    let mut state = pod.state();
    (state.owner, state.metrics) = (Some("library"), None);
    state.pages.insert("/api/tags", json!({"models": [{"name": model, "digest": "7f"}]}).to_string());
    drop(state);
    pod
}

#[tokio::test]
async fn sglangs_ranks_on_other_nodes_get_work_and_its_own_route_has_the_rank_in_its_body() {
    let pods = [MockPod::sglang(&json!({"attn_dp_size": 4, "nnodes": 2}), 2)];
    let loads = (0..4).map(|rank| format!("sglang_num_running_reqs{{dp_rank=\"{rank}\"}} 0\n")).collect();
    pods[0].state().pages.insert("/v1/loads", loads);
    let gateway = Gateway::over(&pods).await;
    until("all ranks to be seen", async || gateway.endpoints().await[0]["ranks"][3].is_object()).await;
    let (mut ranks, mut streams) = (BTreeSet::new(), Vec::new());
    for seed in 0..4 {
        let body = json!({"text": prose(seed, 2000), "routed_dp_rank": null});
        streams.push(client::stream(gateway.listen, "/generate", &body).await);
        ranks.insert(last_body(&pods[0])["routed_dp_rank"].as_u64().unwrap());
    }
    assert_eq!(ranks, (0..4).collect());
}

#[tokio::test]
async fn nothing_is_expected_of_a_cache_that_the_server_says_is_off() {
    let pods = [MockPod::sglang(&json!({"disable_radix_cache": true}), 1)];
    let gateway = Gateway::over(&pods).await;
    until("its settings to be read", async || gateway.endpoints().await[0]["prefix_caching"] == false).await;
    for _ in 0..2 {
        gateway.post(&chat([prose(0, 8000)])).await.pod();
        gateway.settled().await;
    }
    assert_eq!(gateway.picks().await[0]["candidates"][0]["cached_tokens"], 0);
}

#[tokio::test]
async fn a_job_or_a_file_is_found_on_its_pod_and_only_by_its_owner() {
    let pods = MockPod::pool(4);
    for pod in &pods {
        let (port, mut made) = (pod.address.port(), Vec::new());
        pod.state().responder = Some(Box::new(move |request| {
            if request.method() == Method::POST {
                made.push(format!("{port}-{}", made.len()));
                return (200, json!({"id": made.last()}).to_string());
            }
            (
                if request.uri().path().split('/').any(|part| made.iter().any(|id| id == part)) { 200 } else { 404 },
                "{}".into(),
            )
        }));
    }
    let gateway = Gateway::builder().pods(&pods).init(["--access-log"]).serve(["--trust-headers=tenant"]).start().await;
    let fetch = async |path: &str, tenant| {
        let headers = [("x-usher-tenant", tenant), ("x-request-id", "fetch")];
        gateway.send(client::request(Method::GET, path, &headers, client::full(""))).await
    };
    for (route, collection) in [("/v1/videos", "videos"), ("/v1/images/generations", "images")].repeat(4) {
        let made = gateway.send(client::post_to(route, &json!({"prompt": "Tides"}), &[("x-usher-tenant", "a")])).await;
        let path = format!("/v1/{collection}/{}/content", made.json()["id"].as_str().unwrap());
        gateway.settled().await;
        assert_eq!((fetch(&path, "a").await.pod(), fetch(&path, "b").await.status), (made.pod(), 404));
    }
    assert_eq!(fetch("/v1/videos", "a").await.status, 403);
    assert!(gateway.access_log("fetch").await["path"].as_str().unwrap().ends_with("/{id}"));
}

#[tokio::test]
async fn each_listed_model_can_be_retrieved_and_an_alias_has_its_shortest_context() {
    let pods = [("small", 4096), ("small", 8192), ("org/large", 131_072)].map(|(name, length)| {
        let pod = MockPod::serving(name);
        (pod.state().context_length, pod.state().status) = (Some(length), Some(404));
        pod
    });
    let targets = json!([{"modelRewrite": "small"}, {"modelRewrite": "org/large"}]);
    let rules = json!([{"matches": [{"model": {"value": "any"}}], "targets": targets}]);
    let gateway = Gateway::builder().pods(&pods).config(json!({"modelRewrites": [{"rules": rules}]})).start().await;
    let length = async |id| get(gateway.listen, &format!("/v1/models/{id}")).await;
    let lengths = async || join_all(["small", "org/large", "org%2Flarge", "any"].map(length)).await;
    let are_right = |replies: Vec<client::Reply>| {
        let found =
            replies.iter().filter(|reply| reply.status == 200).map(|reply| reply.json()["max_model_len"].take());
        found.eq([8192, 131_072, 131_072, 8192].map(Value::from))
    };
    until("the lists to be read", async || are_right(lengths().await)).await;
    for _ in 0..10 {
        assert!(are_right(lengths().await));
    }
    assert_eq!(length("absent").await.status, 404);
}

#[tokio::test]
async fn an_endpoint_that_is_given_by_name_gets_that_name_as_its_host() {
    let (named, plain) = (MockPod::at(([127, 0, 0, 1], 0).into()), MockPod::start());
    let name = format!("localhost:{}", named.address.port());
    named.state().host = Some(name.clone());
    let gateway = Gateway::builder().serve([format!("--endpoints={name},{}", plain.address)]).start().await;
    until("its page to be read", async || gateway.endpoint(named.address).await["waiting"] == 0).await;
    until("both to serve", async || {
        gateway.send(client::post(&chat([prose(fastrand::u64(..), 200)]), &[("host", "llm.test")])).await.pod();
        named.received().min(plain.received()) > 0
    })
    .await;
    assert_eq!(plain.state().requests[0].headers()["host"], "llm.test");
}

#[tokio::test]
async fn an_offer_to_upgrade_to_tls_is_ignored() {
    let pods = [MockPod::serving("mock")];
    let gateway = Gateway::over(&pods).await;
    let offer = [("connection", "Upgrade"), ("upgrade", "TLS/1.2")];
    assert_eq!(gateway.send(client::request(Method::GET, "/v1/models", &offer, client::full(""))).await.status, 200);
}

#[tokio::test]
async fn several_ollama_servers_are_one_and_sound_without_metrics() {
    let pods = ["small:latest", "large:latest"].map(ollama);
    let gateway = Gateway::over(&pods).await.knows_models().await;
    let tags = async || get(gateway.listen, "/api/tags").await.json()["models"].take();
    let both = json!([{"name": "large:latest", "digest": "7f"}, {"name": "small:latest", "digest": "7f"}]);
    until("both lists", async || tags().await == both).await;
    let ask = async |_| gateway.send(client::post_to("/api/chat", &json!({"model": "large"}), &[])).await.pod();
    assert_eq!(tally(join_all((0..20).map(ask)).await), [(pods[1].address, 20)].into());

    let doctor =
        tokio::process::Command::from(usher()).args(["doctor", "--debug-url", &gateway.debug.to_string()]).output();
    let doctor = doctor.await.unwrap();
    assert!(doctor.status.success() && !gateway.sidecar.log().contains("WARN"), "{doctor:?}");
}

#[tokio::test]
async fn a_stream_of_lines_is_counted_and_has_the_idle_limit() {
    let pods = [ollama("mock")];
    pods[0].state().script = Some("lines");
    let open = async |gateway: &Gateway| {
        let mut stream = client::open(gateway.listen, client::post_to("/api/chat", &chat(["Hi"]), &[])).await.unwrap();
        assert_eq!(stream.chunk().await.unwrap().unwrap(), LINES[0]);
        stream
    };
    let patient = Gateway::over(&pods).await;
    let stream = open(&patient).await;
    pods[0].release();
    stream.finish().await.unwrap();
    patient.settled().await;
    let pick = patient.picks().await.swap_remove(0);
    assert_eq!([&pick["input_tokens"], &pick["output_tokens"]], [700, 12]);

    let hasty = Gateway::builder().pods(&pods).init(["--stream-idle-timeout=300ms"]).start().await;
    let _stalled = open(&hasty).await;
    until("it to be ended", async || hasty.picks().await.first().is_some_and(|pick| pick["status"] == 504)).await;
}
