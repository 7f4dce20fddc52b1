//! What the reader has chosen outlives a reload and Back, and can be chosen by keyboard.

use super::*;

async fn reload(browser: &mut Browser) {
    browser.evaluate("document.body.className = 'before'").await;
    browser.call("Page.reload", json!({})).await;
    browser.shows("body:not(.before) .pod", 2).await;
}

async fn press(browser: &mut Browser, key: &str, code: u32) {
    let text = if key == "Enter" { "\r" } else { "" };
    for kind in ["keyDown", "keyUp"] {
        let event = json!({"type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text});
        browser.call("Input.dispatchKeyEvent", event).await;
    }
}

/// Tabs to the first control that matches, and presses Enter.
async fn operate(browser: &mut Browser, selector: &str) {
    let is_there = format!("document.activeElement.matches({})", json!(selector));
    until(selector, async || {
        press(browser, "Tab", 9).await;
        browser.evaluate(&is_there).await == true
    })
    .await;
    press(browser, "Enter", 13).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_paused_page_is_searched_as_it_was_and_outlives_a_reload_and_back() {
    let Scene { mut browser, gateway, pods: _pods, _plane } = Scene::open(2).await;
    for serial in 0..30 {
        post_as(&gateway, &format!("early-{serial}"), &essay("tides")).await;
    }
    browser.says("#pick-count", "The newest 20 of 30").await;
    browser.click("#pause").await;
    browser.finds("sessionStorage.length > 0").await;
    let banner = browser.texts("#offline").await;
    for _ in 0..600 {
        post_as(&gateway, "early-but-later", &for_model("mock")).await;
    }

    browser.type_in("#pick-search", "EARLY-1").await;
    browser.shows(".pick", 11).await;
    browser.click(".pick").await;
    browser.click(".model").await;
    let is_as_it_was = async |browser: &mut Browser| {
        browser.says(".costs bdi", "early-19").await;
        browser.says("#models .details", "The slowest tenth took").await;
        assert_eq!((browser.texts(".pick").await.len(), &browser.texts("#offline").await), (11, &banner));
    };
    is_as_it_was(&mut browser).await;
    reload(&mut browser).await;
    is_as_it_was(&mut browser).await;
    browser.click("nav a").await;
    browser.finds("location.pathname === '/debug/endpoints'").await;
    browser.evaluate("history.back()").await;
    is_as_it_was(&mut browser).await;

    browser.click("#pause").await;
    browser.shows("#offline", 0).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn links_work_by_keyboard_and_back_undoes_them_and_an_unknown_setting_is_dropped() {
    let Scene { mut browser, gateway, pods, _plane } = Scene::open(2).await;
    post_as(&gateway, "first", &essay("tides")).await;
    pods[1].state().metrics = None;
    browser.shows(".finding a", 1).await;
    operate(&mut browser, ".finding a").await;
    browser.shows(".pod", 1).await;
    browser.evaluate("history.back()").await;
    browser.shows(".pod", 2).await;

    operate(&mut browser, ".pick button").await;
    browser.says(".costs bdi", "first").await;
    for _ in 0..30 {
        gateway.post(&essay("winds")).await;
    }
    reload(&mut browser).await;
    browser.says(".costs bdi", "first").await;

    browser.evaluate("location.hash = 'pick-only=errors&sort=none&open-pick=x&pick-limit=-4'").await;
    browser.shows(".costs", 0).await;
    reload(&mut browser).await;
    browser.shows(".pick", 20).await;
    assert_eq!(browser.errors, [Value::Null; 0]);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn in_a_narrow_window_the_costs_stay_a_table_and_the_outcomes_are_in_view() {
    let Scene { mut browser, gateway, pods: _pods, _plane } = Scene::open(2).await;
    gateway.post(&essay("tides")).await;
    browser.resize(400).await;
    browser.shows(".pick", 1).await;
    browser.click(".pick").await;
    browser.shows(".costs table tr", 3).await;
    let edges = "[...document.querySelectorAll('.costs table tr')].map((row) => \
                 [...row.cells].map((cell) => cell.getBoundingClientRect().right).join())";
    assert_eq!(browser.evaluate(&format!("new Set({edges}).size")).await, 1);
    let excess = "[document.documentElement, document.querySelector('#models .scroll'), \
                document.querySelector('#picks').parentNode].map((node) => node.scrollWidth - node.clientWidth)";
    assert_eq!(browser.evaluate(excess).await, json!([0, 0, 0]));
}
