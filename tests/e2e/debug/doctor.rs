//! `usher doctor`: each finding, provoked on a real gateway.

use usher_harness::{
    Process, SimServer, free_address, gateway::CONFIG_FILE, mock::vllm_page, process::Signal, publisher::Publisher,
    until, usher, valkey::Valkey,
};

use crate::*;

const FAST: [&str; 2] = ["--prefill-speed=20", "--decode-speed=20"];

pub async fn doctor(address: SocketAddr, flags: &[&str]) -> (i32, String) {
    let mut process =
        Process::spawn("doctor", usher().args(["doctor", "--debug-url", &address.to_string()]).args(flags));
    (process.exit().await.code().unwrap(), process.log())
}

async fn finding(gateway: &Gateway, code: &str) -> Option<Value> {
    let findings = get(gateway.debug, "/debug/endpoints").await.json()["findings"].take();
    findings.as_array().unwrap().iter().find(|finding| finding["code"] == code).cloned()
}

/// Waits for a finding that has these words, and sees that the command gives it with its fix.
pub async fn finds(gateway: &Gateway, code: &str, words: &str) -> Value {
    let has_words = |found: &Value| found.to_string().contains(words);
    let found = eventually(code, async || finding(gateway, code).await.filter(has_words)).await;
    let fix = format!("\n  Fix: {}\n", found["fix"].as_str().unwrap());
    until("the command to say so", async || {
        let (status, said) = doctor(gateway.debug, &[]).await;
        status == 3 && said.contains(words) && said.contains(&fix)
    })
    .await;
    found
}

async fn clears(gateway: &Gateway, code: &str) {
    until(&format!("{code} to clear"), async || finding(gateway, code).await.is_none()).await;
}

fn brief(topic: &str) -> Value {
    let mut body = essay(topic);
    body["max_tokens"] = 2.into();
    body
}

async fn over(servers: &[&SimServer]) -> Gateway {
    prompt_gateway().endpoints(servers.iter().map(|server| server.address)).start().await.knows_models().await
}

#[tokio::test]
async fn a_healthy_gateway_has_no_finding() {
    let servers = [SimServer::start(&FAST).await, SimServer::start(&FAST).await];
    let gateway = over(&servers.each_ref()).await;
    for turn in 0..40 {
        assert_eq!(gateway.post(&brief(&(turn % 4).to_string())).await.status, 200);
    }
    gateway.settled().await;
    let (status, said) = doctor(gateway.debug, &[]).await;
    assert!(status == 0 && said.starts_with("Nothing found. Ready pods: 2 of 2."), "{said}");
    assert_eq!(doctor(gateway.debug, &["--json"]).await, (0, "[]\n".into()));
    assert_eq!(doctor(free_address(), &[]).await.0, 1);
}

#[tokio::test]
async fn unreadable_metrics_and_models() {
    let (pod, locked) = (MockPod::start(), SimServer::start(&["--api-key=secret"]).await);
    pod.state().metrics = None;
    let gateway = prompt_gateway().endpoints([pod.address, locked.address]).start().await;
    finds(&gateway, "metrics_unreadable", &format!("The metrics of {} cannot be read", pod.address)).await;
    finds(&gateway, "models_unreadable", "401").await;
    pod.state().metrics = Some(vllm_page(0, 0, 0.0));
    clears(&gateway, "metrics_unreadable").await;
}

#[tokio::test]
async fn prefix_caching_that_is_off_by_the_engines_word() {
    let server = SimServer::start(&["--no-prefix-caching"]).await;
    finds(&over(&[&server]).await, "prefix_caching_off", "Prefix caching is off").await;
}

#[tokio::test]
async fn prefix_caching_that_is_off_by_the_responses() {
    let server = SimServer::start(&[&FAST[..], &["--no-prefix-caching", "--page=counts"]].concat()).await;
    let gateway = over(&[&server]).await;
    for _ in 0..10 {
        gateway.post(&brief("tides")).await;
        gateway.settled().await;
    }
    finds(&gateway, "prefix_caching_off", "seems to be off").await;
}

#[tokio::test]
async fn events_that_are_off_on_one_pod() {
    let (with, without) =
        (SimServer::start(&[&FAST[..], &["--kv-events"]].concat()).await, SimServer::start(&FAST).await);
    let gateway = over(&[&with, &without]).await;
    until("a cache to be known", async || {
        gateway.post(&brief(&fastrand::u64(..).to_string())).await;
        gateway.endpoint(with.address).await["cache"]["known"] == true
    })
    .await;
    finds(&gateway, "kv_events_off", &format!("KV events are off on {}", without.address)).await;
}

#[tokio::test]
async fn events_that_are_off_where_inference_is_wrong() {
    let server = SimServer::start(&FAST).await;
    let gateway = over(&[&server]).await;
    for topic in 0..8 {
        let body = brief(&topic.to_string());
        client::send(server.address, client::post(&body, &[])).await;
        gateway.post(&body).await;
    }
    finds(&gateway, "kv_events_off", "often guesses wrong").await;
}

#[tokio::test]
async fn events_that_cannot_be_read() {
    let pod = MockPod::publishing(&Publisher::bind().await);
    finds(&prompt_gateway().endpoints([pod.address]).start().await, "kv_events_unreadable", "tcp://*:PORT").await;
}

#[tokio::test]
async fn prompts_that_diverge_early() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::over(&pods).await;
    let mut turns = vec![String::new(), "Tell me of the tides. ".repeat(50)];
    for second in 0..6 {
        turns[0] = format!("The time is 12:00:0{second}.");
        gateway.post(&chat(&turns)).await;
        gateway.settled().await;
        turns.extend(["They rise.".into(), "Go on.".into()]);
    }
    finds(&gateway, "prompts_diverge", "differ in the system prompt").await;
}

#[tokio::test]
async fn replicas_that_share_nothing_unlike_those_with_a_store() {
    let (pods, mut store) = (MockPod::pool(1), Valkey::start().await);
    let sharing = || prompt_gateway().pods(&pods).serve(["--state-url", &store.url()]).start();
    let (busy, told, alone) = tokio::join!(sharing(), sharing(), prompt_gateway().pods(&pods).start());
    let _streams = futures::future::join_all(["a", "b", "c"].map(async |topic| busy.stream(&essay(topic)).await)).await;
    pods[0].state().metrics = Some(vllm_page(0, 3, 0.1));

    finds(&alone, "replicas_share_nothing", "3 requests that this gateway knows nothing of").await;
    assert_eq!(finding(&told, "replicas_share_nothing").await, None);
    store.stop();
    finds(&told, "sharing_down", "--state-url").await;
}

#[tokio::test]
async fn a_lopsided_pool() {
    let pods = MockPod::pool(3);
    pods[1].state().is_overloaded = true;
    let gateway = prompt_gateway().pods(&pods).start().await;
    finds(&gateway, "lopsided", &format!("requests on {}, against 0", pods[1].address)).await;
    let warning = gateway.endpoint(pods[1].address).await["warning"].to_string();
    assert!(warning.contains("against 0 on a usual pod"), "{warning}");
    pods[1].state().is_overloaded = false;
    clears(&gateway, "lopsided").await;
}

#[tokio::test]
async fn a_queue_that_stands() {
    let (pods, gateway) = saturated().await;
    let _waiting = (0..3).map(|serial| held(&gateway, &serial.to_string())).collect::<Vec<_>>();
    finds(&gateway, "queue_stands", "The pool is full").await;
    assert!(pods[0].received() < 3);
}

#[tokio::test]
async fn a_pool_that_is_empty_or_dead() {
    let (gateway, endpoints) = empty_gateway(prompt_gateway()).await;
    finds(&gateway, "no_ready_pod", "No pod is ready").await;
    finds(&gateway, "discovery", "The list of pods").await;
    list(&endpoints, &[free_address()]);
    finds(&gateway, "pods_failing", "refuse").await;
    clears(&gateway, "discovery").await;
    assert!(finding(&gateway, "no_ready_pod").await.is_some());
}

#[tokio::test]
async fn a_gateway_that_has_no_list_yet() {
    let nowhere = json!({"server": format!("http://{}", free_address())});
    let context = json!({"cluster": "c", "namespace": "llm"});
    let kubeconfig = json!({"current-context": "c", "contexts": [{"name": "c", "context": context}],
                            "clusters": [{"name": "c", "cluster": nowhere}]});
    let kubeconfig = file(&kubeconfig.to_string());
    let builder = Gateway::builder().env("KUBECONFIG", kubeconfig.path());
    let gateway = builder.serve(["--endpoint-selector=app=model", "--endpoint-target-ports=8000"]).launch().await;
    finds(&gateway, "not_ready", "This gateway is not ready").await;
}

#[tokio::test]
async fn a_filter_that_is_not_loaded() {
    let (pods, not_a_module) = (MockPod::pool(1), file("\0asm"));
    let gateway = Gateway::builder().pods(&pods).module(not_a_module.path().into()).launch().await;
    finds(&gateway, "filter_not_loaded", "V8").await;

    let mut gateway = Gateway::over(&pods).await;
    clears(&gateway, "filter_not_loaded").await;
    gateway.envoy.kill();
    finds(&gateway, "filter_not_loaded", "Envoy is down").await;
}

#[tokio::test]
async fn a_filter_that_cannot_be_understood() {
    let pods = MockPod::pool(1);
    let mut gateway = Gateway::over(&pods).await;
    gateway.envoy.kill();
    usher_harness::filter::Filter::connect(&gateway.socket()).await.send(vec![0xff; 16]).await;
    finds(&gateway, "filter_mismatch", "same release").await;
}

#[tokio::test]
async fn an_envoy_that_is_overloaded() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::builder().pods(&pods).init(["--envoy-memory-limit=1Mi"]).launch().await;
    finds(&gateway, "overloaded", "--envoy-memory-limit").await;
}

#[tokio::test]
async fn a_drain_of_envoy_or_of_the_sidecar() {
    let pods = MockPod::pool(1);
    for of_envoy in [true, false] {
        let gateway = Gateway::over(&pods).await;
        let _open = gateway.stream(&essay("tides")).await;
        let drain = ["drain".into(), format!("--envoy-admin={}", gateway.admin)];
        let _drain = of_envoy.then(|| Process::spawn("drain", usher().args(drain)));
        if !of_envoy {
            gateway.sidecar.signal(Signal::TERM);
        }
        finds(&gateway, "draining", "This gateway is stopping").await;
    }
}

#[tokio::test]
async fn a_mistake_in_the_config_file() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::builder().pods(&pods).config("objectives: {}").start().await;
    file("objectivs: {}").persist(gateway.dir.path().join(CONFIG_FILE)).unwrap();
    finds(&gateway, "config_mistake", "objectivs").await;
}
