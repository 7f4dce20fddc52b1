//! Nothing that is dead, old or held looks live.

use usher_harness::process::Signal;

use super::*;

const TITLE_IS_OLD: &str = "document.title.includes('no news') && document.querySelector('main.stale') != null";

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_last_pod_is_not_green_once_it_has_stopped() {
    let Scene { mut browser, gateway: _gateway, pods, _plane } = Scene::open(1).await;
    assert_eq!(browser.texts(".finding").await, [""; 0]);
    drop(pods);
    browser.says(".pod .state.bad", "ejected").await;
    browser.says(".finding.error", "No pod is ready").await;
    assert_eq!(browser.texts(".tile strong.bad").await, ["0/1"]);
    assert_eq!(browser.evaluate("document.title").await, "⚠ pods failing · 0/1 ready · usher");
    assert_eq!(browser.errors, [Value::Null; 0]);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_gateway_that_drains_says_so() {
    let Scene { mut browser, gateway, pods: _pods, _plane } = Scene::open(1).await;
    let _open = gateway.stream(&essay("tides")).await;
    gateway.sidecar.signal(Signal::TERM);
    browser.says(".finding.error", "This gateway is stopping").await;
    browser.finds("document.title.startsWith('⚠ draining')").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_sidecar_that_is_frozen_or_gone_leaves_old_figures_marked_and_a_gap_in_the_charts() {
    let Scene { mut browser, mut gateway, pods: _pods, _plane } = Scene::open(1).await;
    gateway.sidecar.signal(Signal::STOP);
    browser.says("#offline", "What is shown is from").await;
    browser.finds(TITLE_IS_OLD).await;
    gateway.sidecar.signal(Signal::CONT);
    browser.finds("document.title.includes('1/1 ready') && !document.querySelector('main.stale')").await;
    browser.finds("document.querySelector('.tile + .tile .line').getAttribute('d').split('M').length > 2").await;

    gateway.sidecar.kill();
    browser.finds(TITLE_IS_OLD).await;
    gateway.restart_sidecar().await;
    browser.shows("#offline", 0).await;

    browser.click("#pause").await;
    browser.says("#offline", "Paused").await;
    assert_eq!(browser.evaluate("document.title").await, "paused · usher");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_figure_says_what_period_it_covers_and_where_it_comes_from() {
    let Scene { mut browser, gateway, pods, _plane } = Scene::open(1).await;
    let usage = json!({"prompt_tokens": 2000, "prompt_tokens_details": {"cached_tokens": 1500}});
    pods[0].state().reply = Some(json!({"choices": [], "usage": usage}).to_string());
    for _ in 0..6 {
        gateway.post(&essay("tides")).await;
        gateway.settled().await;
    }
    let seconds = async || get(gateway.debug, "/debug/endpoints").await.json()["recent"]["seconds"].as_f64().unwrap();
    let sent = seconds().await;
    until("a quiet spell", async || seconds().await >= (sent + 7.0).min(60.0)).await;
    browser.says(".tile", "engines: 75%predicted, last ").await;
    let (tile, cells) = (browser.texts(".tile strong").await, browser.texts(".pod td").await);
    let column =
        browser.texts("#pods th").await.iter().position(|it| it == "Cache hitspredicted, last prompts").unwrap();
    let share = |text: &str| text.trim_end_matches('%').parse::<u32>().unwrap();
    assert!(share(&tile[4]) > 50 && share(&tile[4]).abs_diff(share(&cells[column])) <= 10, "{tile:?} {cells:?}");
}
