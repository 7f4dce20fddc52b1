//! The live page, in a real browser.

use usher_harness::{MockPod, mock::vllm_page, until};

use crate::{browser::Browser, *};

const MARKUP: &str = "<img src=x onerror=\"document.title='run'\"><b>bold</b>";

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_pick_opens_to_its_costs_and_names_stay_text() {
    let pods = MockPod::pool(3);
    pods.iter().for_each(|pod| pod.state().models = Some(vec![MARKUP.into(), "mock".into()]));
    let mut gateway = prompt_gateway().pods(&pods).start().await;
    let mut browser = Browser::open(&format!("http://{}/", gateway.debug)).await;
    browser.shows(".pod", 3).await;
    assert_eq!(browser.texts(".tile strong").await[0], "3/3");

    post_as(&gateway, "plain", &essay("tides")).await.pod();
    let pod = post_as(&gateway, MARKUP, &for_model(MARKUP)).await.pod();
    browser.shows(".pick .state.good", 2).await;
    browser.type_in("#pick-search", MARKUP).await;
    browser.shows(".pick", 1).await;
    browser.click(".pick").await;
    assert_eq!(browser.texts(".pick .name").await, [MARKUP, &pod.to_string()]);
    assert_eq!(browser.texts(".costs .chosen .name").await, [pod.to_string()]);
    assert_eq!((browser.texts(".costs .name").await.len(), &*browser.texts(".costs bdi").await[0]), (3, MARKUP));
    assert_eq!(browser.evaluate("document.querySelectorAll('img, b').length").await, 0);

    let mut backgrounds = Vec::new();
    for scheme in ["light", "dark"] {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        browser.call("Emulation.setEmulatedMedia", features).await;
        backgrounds.push(browser.evaluate("getComputedStyle(document.body).backgroundColor").await);
    }
    assert_ne!(backgrounds[0], backgrounds[1]);
    assert_eq!(browser.errors, [Value::Null; 0]);

    gateway.sidecar.kill();
    browser.shows("#offline", 1).await;
    gateway.restart_sidecar().await;
    browser.shows("#offline", 0).await;
    assert_eq!(browser.texts(".costs").await.len(), 1, "an open pick stays through updates");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn two_hundred_pods_can_be_sorted_and_filtered_and_trouble_comes_first() {
    let pods = MockPod::pool(200);
    pods[150].state().metrics = None;
    pods[70].state().metrics = Some(vllm_page(9, 1, 0.5));
    let gateway = prompt_gateway().pods(&pods).start().await;
    let mut browser = Browser::open(&format!("http://{}/", gateway.debug)).await;
    browser.shows(".pod", 200).await;
    let first_is = async |browser: &mut Browser, pod: &MockPod| {
        until("the pod to come first", async || browser.texts(".pod .name").await[0] == pod.address.to_string()).await;
    };
    first_is(&mut browser, &pods[150]).await;
    let fits = "document.documentElement.scrollWidth <= innerWidth && \
                document.querySelector('#picks').getBoundingClientRect().top < innerHeight";
    assert_eq!(browser.evaluate(fits).await, true, "the picks are still on the first screen");

    browser.click("#pods th:nth-child(4) button").await;
    first_is(&mut browser, &pods[70]).await;
    browser.type_in("#pod-filter", &pods[3].address.to_string()).await;
    browser.shows(".pod", 1).await;
    assert_eq!(browser.errors, [Value::Null; 0]);
}
