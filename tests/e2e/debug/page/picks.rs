//! The table of requests.

use super::*;

const MARKUP: &str = "<img src=x onerror=\"document.title='run'\"><b>bold</b>";

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_pick_opens_to_its_costs_with_their_unit_and_meaning_and_names_stay_text() {
    let Scene { mut browser, gateway, pods, _plane } = Scene::open(3).await;
    pods.iter().for_each(|pod| pod.state().models = Some(vec![MARKUP.into(), "mock".into()]));
    post_as(&gateway, "plain", &essay("tides")).await.pod();
    post_as(&gateway, MARKUP, &for_model(MARKUP)).await.pod();
    browser.shows(".pick .state.good", 2).await;
    browser.type_in("#pick-search", "<B>bold").await;
    browser.shows(".pick", 1).await;
    browser.click(".pick").await;

    let (names, candidates) = (browser.texts(".pick .name").await, browser.texts(".costs .name").await);
    assert_eq!((names, candidates.len()), (vec![MARKUP.to_owned(), candidates[0].clone()], 3));
    assert!(browser.texts(".pick .words").await[0].contains(&format!("{}, the next best", candidates[1])));
    assert!(browser.texts(".costs .chosen .number").await[1].ends_with(" ms"));
    browser.says(".costs dl", "prefillThe request's own prefill").await;
    assert_eq!(browser.texts(".costs bdi").await[0], MARKUP);
    assert_eq!(browser.evaluate("document.querySelectorAll('img, b').length").await, 0);

    let mut backgrounds = Vec::new();
    for scheme in ["light", "dark"] {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        browser.call("Emulation.setEmulatedMedia", features).await;
        backgrounds.push(browser.evaluate("getComputedStyle(document.body).backgroundColor").await);
    }
    assert_ne!(backgrounds[0], backgrounds[1]);
    assert_eq!(browser.errors, [Value::Null; 0]);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_list_that_is_held_says_so_and_its_open_row_still_ends() {
    let Scene { mut browser, gateway, pods, _plane } = Scene::open(1).await;
    let stream = gateway.stream(&essay("tides")).await;
    browser.says(".pick .state", "running").await;
    browser.click(".pick").await;
    browser.says("#pick-count", "Held while you read").await;

    gateway.post(&essay("winds")).await;
    pods[0].release();
    stream.finish().await.unwrap();
    browser.says(".pick .state", "served").await;
    assert_eq!((browser.texts(".pick").await.len(), browser.texts(".costs").await.len()), (1, 1));
    browser.click(".pick").await;
    browser.shows(".pick", 2).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_long_list_says_how_long_it_is_and_a_waiting_request_what_it_waits_for() {
    let Scene { mut browser, gateway, pods, _plane } =
        Scene::with(prompt_gateway().serve(["--queue-max-wait=1h"]), 1).await;
    pods[0].state().is_overloaded = true;
    let scrapes = pods[0].state().scrapes;
    until("the queue to be seen to last", async || pods[0].state().scrapes > scrapes + 3).await;
    let _open: Vec<_> = (0..50).map(|serial| held(&gateway, &serial.to_string())).collect();
    browser
        .evaluate(
            "only = document.getElementById('pick-only'); only.value = 'slow'; only.dispatchEvent(new Event('input'))",
        )
        .await;

    browser.says("#pick-count", "The newest 20 of").await;
    browser.says(".pick .words", "waiting for a free slot or free KV cache").await;
    browser.click("#pick-more").await;
    until("the rest", async || browser.texts(".pick").await.len() > 40).await;
}
