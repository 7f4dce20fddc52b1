//! The table of pods, and those of models and tenants.

use usher_harness::mock::vllm_page;

use super::*;

/// Whether every cause and reason lies whole within the window.
const NOTHING_IS_CUT: &str = "document.documentElement.scrollWidth <= innerWidth && \
    [...document.querySelectorAll('.finding, .cause div, .pick .words')].every((node) => \
        node.scrollWidth <= node.clientWidth && node.getBoundingClientRect().right <= innerWidth)";

async fn first_is(browser: &mut Browser, name: &str) {
    until("the pod to come first", async || browser.texts(".pod .name > :first-child").await[0] == name).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_selected_name_neither_stops_the_table_nor_is_lost() {
    let Scene { mut browser, gateway: _gateway, mut pods, _plane } = Scene::open(3).await;
    browser
        .evaluate("getSelection().selectAllChildren(document.querySelectorAll('.pod .name > :first-child')[2])")
        .await;
    pods.pop();
    browser.says(".pod .state.bad", "ejected").await;
    first_is(&mut browser, "llm/p2").await;
    assert_eq!(browser.evaluate("getSelection().toString()").await, "llm/p2");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_cause_is_whole_at_any_width() {
    let Scene { mut browser, gateway, pods, _plane } = Scene::open(2).await;
    pods[1].state().metrics = None;
    gateway.post(&essay("tides")).await;
    browser.says(".cause", "turn the server's metrics on, or check --model-server-metrics-path").await;
    browser.shows(".pick", 1).await;
    browser.click(".pick").await;
    for width in [1400, 1100, 800, 600, 360] {
        browser.resize(width).await;
        assert_eq!(browser.evaluate(NOTHING_IS_CUT).await, true, "at {width}");
    }
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn among_a_thousand_pods_the_one_in_trouble_comes_first_and_a_search_and_a_sort_outlive_a_reload() {
    let Scene { mut browser, gateway, pods, _plane } = Scene::open(1000).await;
    pods[181].state().metrics = Some(vllm_page(80, 1, 1.0));
    pods[17].state().metrics = Some(vllm_page(0, 4, 0.5));
    browser.says(".cause", "80 requests wait in its engine; its KV cache is full").await;
    first_is(&mut browser, "llm/p181").await;
    assert_eq!(browser.evaluate("document.querySelector('.pod .state').className").await, "state warn");

    // The last pod is out of sight while its figures change.
    pods[999].state().metrics = Some(vllm_page(0, 2, 0.37));
    until("its scrape", async || gateway.endpoints().await.iter().any(|pod| pod["kv_usage"] == 0.37)).await;
    browser.evaluate("document.querySelector('#pods tbody:last-of-type').scrollIntoView()").await;
    browser.says("#pods tbody:last-of-type:not(.unseen)", "37%").await;

    browser.click("#pods th:nth-child(5) button").await;
    browser.type_in("#pod-filter", "llm/p1").await;
    browser.evaluate("document.body.className = 'before'").await;
    browser.call("Page.reload", json!({})).await;
    browser.shows("body:not(.before) .pod", 111).await;
    first_is(&mut browser, "llm/p17").await;
    assert_eq!(browser.errors, [Value::Null; 0]);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn ranks_and_tenants_show_only_in_a_pool_that_has_them() {
    let Scene { mut browser, gateway, pods, _plane } =
        Scene::with(prompt_gateway().serve(["--trust-headers=tenant"]), 2).await;
    assert_eq!(browser.texts("#tenants, .rank").await, [""; 0]);
    assert!(!browser.texts("#pods th").await.iter().any(|title| title == "Model" || title == "Role"));

    let rank =
        |rank| ["waiting", "running"].map(|it| format!("vllm:num_requests_{it}{{engine=\"{rank}\"}} 0\n")).concat();
    pods[0].state().metrics = Some(rank(0) + &rank(1));
    for (pod, model) in pods.iter().zip(["mock", "other"]) {
        pod.state().models = Some(vec![model.into()]);
    }
    let headers = [("x-gateway-inference-fairness-id", "search"), (SCRIPT_HEADER, "stream")];
    let _open = client::open(gateway.listen, client::post(&essay("tides"), &headers)).await.unwrap();
    browser.shows("#models tbody", 2).await;
    browser.shows(".rank", 2).await;
    browser.says("#tenants tbody", "search–00010").await;
    browser.says(".pod", "other").await;
    assert_eq!(browser.errors, [Value::Null; 0]);
}
