//! Changes that need no restart.

use std::{
    fs,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use usher_harness::{Gateway, MockPod, chat, client, gateway::CONFIG_FILE, get, process::Signal, until};

const IS_GOOD: &str = "usher_config_last_reload_successful";

fn edit(gateway: &Gateway, config: impl ToString) {
    fs::write(gateway.dir.path().join(CONFIG_FILE), config.to_string()).unwrap();
}

fn rewriting(target: &str) -> Value {
    json!({"modelRewrites": [{"rules": [{"targets": [{"modelRewrite": target}]}]}]})
}

#[tokio::test]
async fn an_edit_takes_effect_and_a_bad_one_keeps_the_last_good_one() {
    let pods = MockPod::pool(1);
    pods[0].state().metrics = Some("my_queue 7\n".into());
    let gateway = Gateway::builder().pods(&pods).config(rewriting("first")).serve(["--supervise"]).start().await;
    let served_as = async || served_model(&gateway, &pods[0]).await;
    let lines = |text: &str| gateway.sidecar.log().matches(text).count();
    assert_eq!(served_as().await, "first");

    edit(&gateway, "modelRewrites: [{rulez: []}]");
    gateway.sidecar.logs("rulez").await;
    assert_eq!((served_as().await, gateway.metric(IS_GOOD).await), ("first".into(), 0.0));

    let mut good = rewriting("second");
    good["modelServerMetrics"] = json!({"waiting": "my_queue"});
    edit(&gateway, good);
    until("the new metric", async || gateway.endpoint(pods[0].address).await["waiting"] == 7).await;
    assert_eq!((served_as().await, gateway.metric(IS_GOOD).await), ("second".into(), 1.0));
    assert!(get(gateway.debug, "/debug/config").await.json()["file"].to_string().contains("second"));

    gateway.sidecar.signal(Signal::HUP);
    until("the signal's reload", async || lines("config reloaded") == 2).await;
    assert_eq!((lines("config not reloaded"), lines("sidecar started")), (1, 1));
}

async fn served_model(gateway: &Gateway, pod: &MockPod) -> Value {
    gateway.post(&chat(["Hi"])).await.pod();
    serde_json::from_slice::<Value>(pod.state().requests.last().unwrap().body()).unwrap()["model"].take()
}

#[tokio::test]
async fn a_sidecar_that_restarts_beside_a_broken_or_empty_config_uses_the_last_good_one() {
    let pods = MockPod::pool(1);
    let mut gateway = Gateway::builder().pods(&pods).config(rewriting("first")).start().await;
    edit(&gateway, rewriting("second"));
    gateway.sidecar.logs("config reloaded").await;
    for (text, cause) in [("objectivs: {}", "objectivs"), ("", "is empty"), ("pools: [{selector: a=b}]", "pools[0]")] {
        edit(&gateway, text);
        gateway.restart_sidecar().await;
        gateway.sidecar.logs(cause).await;
        let explained = client::send(gateway.debug, client::post_to("/debug/explain", &chat(["Hi"]), &[])).await;
        assert_eq!((explained.json()["model"].take(), gateway.metric(IS_GOOD).await), ("second".into(), 0.0));
    }
    edit(&gateway, rewriting("third"));
    until("the mended file to be taken", async || served_model(&gateway, &pods[0]).await == "third").await;
}

#[tokio::test]
async fn files_that_are_empty_for_a_second_change_nothing() {
    let (pods, list) = (MockPod::pool(1), tempfile::NamedTempFile::new().unwrap());
    fs::write(&list, pods[0].address.to_string()).unwrap();
    let builder = Gateway::builder().serve(["--endpoints-file".as_ref(), list.path()]);
    let gateway = builder.config(rewriting("first")).start().await;
    fs::write(&list, "").unwrap();
    edit(&gateway, "");
    let emptied = Instant::now();
    while emptied.elapsed() < Duration::from_millis(1500) {
        assert_eq!(served_model(&gateway, &pods[0]).await, "first");
    }
    gateway.sidecar.logs("is empty").await;
    until("a list that stays empty to be believed", async || gateway.post(&chat(["Hi"])).await.status == 503).await;
}

#[tokio::test]
async fn a_pool_is_replaced_and_its_pod_shows_its_requests_until_they_end() {
    let pods = MockPod::pool(2);
    let pool_of = |pod: &MockPod| json!({"pools": [{"endpoints": [pod.address]}]});
    let gateway = Gateway::builder().config(pool_of(&pods[0])).start().await;
    let stream = gateway.stream(&chat(["Hi"])).await;
    edit(&gateway, pool_of(&pods[1]));
    until("the old pod to leave", async || gateway.endpoint(pods[0].address).await["state"] == "excluded").await;
    assert_eq!(gateway.endpoint(pods[0].address).await["in_flight"], 1);
    until("the new pod to serve", async || gateway.post(&chat(["Hi"])).await.pod() == pods[1].address).await;

    pods[0].release();
    stream.finish().await.unwrap().pod();
    until("its row to go", async || gateway.endpoints().await.len() == 1).await;
}

#[tokio::test]
async fn sighup_ends_nothing_without_a_config_file() {
    let pods = MockPod::pool(1);
    let mut gateway = Gateway::over(&pods).await;
    gateway.sidecar.signal(Signal::HUP);
    gateway.post(&chat(["Hi"])).await.pod();
    assert!(gateway.picks().await.len() == 1 && gateway.sidecar.is_running());
}
