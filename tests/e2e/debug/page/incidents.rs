//! What the page says when clients suffer.

use super::*;

#[tokio::test]
#[ignore = "needs Chromium"]
async fn it_leads_with_what_each_model_and_tenant_gets() {
    let Scene { mut browser, gateway, pods, _plane } =
        Scene::with(prompt_gateway().serve(["--trust-headers=tenant"]), 1).await;
    gateway.post(&essay("tides")).await;
    pods[0].state().status = Some(500);
    for _ in 0..3 {
        gateway.send(client::post(&essay("winds"), &[("x-usher-tenant", "search")])).await;
    }
    browser.says(".finding.error", "Of the last 4 requests, 3 failed, which hit search.").await;
    browser.says(".cause", "status 500").await;
    assert_eq!(browser.texts(".model td").await[1..5], ["25%", "0", "0", "3"]);
    browser.says(".tenant", "search0%003").await;
    browser.says(".tenant", "(none)100%000").await;
    browser.click(".model").await;
    browser.says(".legend", "waiting in the engine").await;
    assert_eq!(browser.errors, [Value::Null; 0]);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_pod_with_most_of_the_load_is_marked() {
    let Scene { mut browser, gateway: _gateway, pods, _plane } = Scene::open(3).await;
    pods[1].state().metrics = Some(usher_harness::mock::vllm_page(0, 40, 0.2));
    browser.says(".cause", "it has 40 requests, against 0 on a usual pod").await;
    assert_eq!(browser.texts(".pod:has(.state.warn) .name > :first-child").await, ["llm/p1"]);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_prefill_pod_is_found_by_a_search_with_its_own_hits_and_its_failures() {
    let [prefiller, decoder] = [(); 2].map(|()| MockPod::serving("mock"));
    let usage = |cached| json!({"prompt_tokens": 4000, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": cached}});
    let handover = json!({"choices": [], "kv_transfer_params": {"do_remote_prefill": true}, "usage": usage(1000)});
    prefiller.state().reply = Some(handover.to_string());
    decoder.state().reply = Some(json!({"choices": [], "usage": usage(3999)}).to_string());
    let flags = [
        "--disaggregation=vllm".into(),
        "--remote-prefill=always".into(),
        format!("--prefill-endpoints={}", prefiller.address),
    ];
    let gateway = prompt_gateway().endpoints([decoder.address]).serve(flags).start().await.knows_models().await;
    gateway.post(&essay("tides")).await;

    let mut browser = Browser::open(&format!("http://{}/#pick-search={}", gateway.debug, prefiller.address)).await;
    browser.says(".tile", "engines: 25%").await;
    browser
        .says(".pick .words", &format!("{} does the prefill, with 0% of the prompt cached", prefiller.address))
        .await;
    prefiller.state().status = Some(500);
    gateway.post(&essay("winds")).await;
    browser.says(".pick .name .bad", &format!("{} (failed) → {}", prefiller.address, decoder.address)).await;
    assert_eq!(picks(&gateway, "only=failed").await.len(), 1);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_choice_among_ranks_speaks_of_ranks() {
    let Scene { mut browser, gateway, pods, _plane } = Scene::open(1).await;
    let rank =
        |rank| ["waiting", "running"].map(|it| format!("vllm:num_requests_{it}{{engine=\"{rank}\"}} 0\n")).concat();
    pods[0].state().metrics = Some(rank(0) + &rank(1));
    browser.shows(".rank", 2).await;
    gateway.post(&essay("tides")).await;
    browser.says(".pick .words", " of llm/p0, the next best").await;
    browser.says(".pick .words", "on rank ").await;
}
