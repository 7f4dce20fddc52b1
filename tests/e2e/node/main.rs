//! The image and the chart on a real node. It needs root, so it runs only when asked:
//! `cargo test --workspace --test node -- --ignored --nocapture`
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[allow(dead_code, reason = "the deployment suite uses the rest")]
#[path = "../deployment/load.rs"]
mod load;
mod node;
#[path = "../manual/output.rs"]
mod output;
#[allow(dead_code, reason = "the manual's suite uses the rest")]
#[path = "../manual/page.rs"]
mod page;
#[path = "../manual/reader.rs"]
mod reader;
#[allow(dead_code, reason = "the manual's suite uses the rest")]
#[path = "../manual/terminal.rs"]
mod terminal;

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::future::join_all;
use http::Method;
use serde_json::{Value, json};
use usher_harness::{
    chat,
    client::{self, CHAT},
    process::Signal,
    until,
};

use self::{
    load::Load,
    node::{GATEWAYS, IMAGE, Part, run, settled, signal, try_run},
    page::Page,
    terminal::Terminal,
};

fn service() -> SocketAddr {
    format!("{}:80", run("kubectl get service usher -o jsonpath={.spec.clusterIP}")).parse().unwrap()
}

fn helm_upgrade(chart: &str, more: &str) -> String {
    format!(
        "helm upgrade --install usher {chart} --wait --set image.repository={IMAGE},pool.selector=app=sim-server{more}"
    )
}

fn restarts(pods: &str, container: &str) -> u32 {
    let path = format!("{{.items[*].status.containerStatuses[?(@.name==\"{container}\")].restartCount}}");
    run(&format!("kubectl get pods -l {pods} -o jsonpath={path}"))
        .split(' ')
        .map(|count| count.parse::<u32>().unwrap())
        .sum()
}

fn usage() -> Value {
    let report = run("kubectl exec deploy/usher -c usher -- usher usage --by model --json");
    serde_json::from_str::<Value>(&report).unwrap()["rows"].take()
}

/// Checks that no request fails from before the `trouble` until the pods have settled after it.
async fn under_load(what: &str, trouble: impl AsyncFnOnce()) {
    let (load, start) = (Load::with_kept_connections(service(), "sim"), Instant::now());
    load.turn_over().await;
    trouble().await;
    settled().await;
    load.turn_over().await;
    println!("{what}: none of {} requests failed in {:.0?}", load.finish().await, start.elapsed());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root, apt and cgroup v1, and takes up to half an hour"]
async fn the_guide_works_and_no_request_fails_through_upgrades_deletions_and_crashes() {
    let Some(released) = node::enter() else { return };
    let terminal = Terminal::at([127, 0, 0, 1].into(), Some(std::env::var("KUBECONFIG").unwrap().as_ref()));
    reader::follow(&Page::open("docs/guides/kubernetes.md"), terminal, async |command, _| command.into()).await;
    run("kubectl config set-context --current --namespace=llm");

    run("helm uninstall usher --wait");
    run(&helm_upgrade(released.join("deploy/chart").to_str().unwrap(), ",image.tag=released"));
    settled().await;
    let upgrade = |more| helm_upgrade("deploy/chart", more);
    under_load("an upgrade from the last release", async || drop(run(&upgrade("")))).await;
    under_load("a rolling restart", async || drop(run("kubectl rollout restart deploy/usher"))).await;
    under_load("a config change", async || drop(run(&upgrade(",config.objectives.chat=1")))).await;
    under_load("a broken config", async || {
        let error = try_run(&upgrade(",config.defaultObjective=absent --timeout=20s")).unwrap_err();
        assert!(run("kubectl get pods").contains("Init:"), "{error}");
        run("helm rollback usher");
    })
    .await;
    let model_pod = run("kubectl get pods -l app=sim-server -o jsonpath={.items[0].metadata.name}");
    under_load("the deletion of a model pod", async || drop(run(&format!("kubectl delete pod {model_pod}")))).await;
    under_load("the deletion of the store", async || drop(run(&format!("kubectl delete pod -l {}", node::STORE))))
        .await;
    under_load("the death of both sidecars", async || signal(Part::Sidecar, 2, Signal::KILL)).await;
    under_load("the death of one sidecar's container", async || {
        signal(Part::SidecarContainer, 1, Signal::KILL);
        until("it to be restarted", async || run("kubectl get pods").contains("1 (")).await;
    })
    .await;

    usage_survives_the_upgrade_of_every_pod().await;
    open_streams_outlive_both_sidecar_containers().await;
    a_burst_of_uploads_restarts_nothing().await;
    a_frozen_envoy_leaves_the_service_and_is_restarted().await;
}

async fn a_frozen_envoy_leaves_the_service_and_is_restarted() {
    signal(Part::Envoy, 1, Signal::STOP);
    let (address, frozen) = (service(), Instant::now());
    let is_answered = async |_| {
        let request = client::request(Method::GET, "/v1/models", &[], client::full(""));
        matches!(tokio::time::timeout(Duration::from_secs(1), client::try_send(address, request)).await, Ok(Ok(_)))
    };
    until("it to get no more requests", async || !join_all((0..30).map(is_answered)).await.contains(&false)).await;
    println!("a frozen Envoy left the Service after {:.0?}", frozen.elapsed());
    let is_restarted = async || restarts(GATEWAYS, "envoy") == 1;
    under_load("its restart", async || until("the frozen Envoy to be restarted", is_restarted).await).await;
}

async fn usage_survives_the_upgrade_of_every_pod() {
    // Each gateway tells the store what it has counted within seconds.
    let mut before = (usage(), Instant::now());
    until("the report to stand still", async || {
        before = Some(usage()).filter(|now| *now != before.0).map_or(before.clone(), |now| (now, Instant::now()));
        before.1.elapsed().as_secs() >= 10
    })
    .await;
    assert!(before.0[0]["requests"].as_u64() > Some(100), "{}", before.0);
    run("kubectl rollout restart deploy/usher deploy/usher-valkey");
    settled().await;
    until("the same report", async || usage() == before.0).await;
    println!("usage after every pod was replaced: {}", before.0);
}

/// The kubelet takes a pod out of its Service while any of its containers restarts, so new connections are refused.
async fn open_streams_outlive_both_sidecar_containers() {
    let (address, mut body) = (service(), chat(["Hello"]));
    (body["model"], body["max_tokens"], body["stream"]) = (json!("sim"), json!(3000), json!(true));
    let streams = join_all((0..8).map(|_| client::open(address, client::post(&body, &[])))).await;
    signal(Part::SidecarContainer, 2, Signal::KILL);
    let mut refusals = Vec::new();
    let replies = tokio::select! {
        replies = join_all(streams.into_iter().map(|stream| stream.unwrap().finish())) => replies,
        () = async {
            loop {
                let connection = tokio::net::TcpStream::connect(address).await;
                refusals.extend(connection.is_err().then(Instant::now));
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        } => unreachable!(),
    };
    assert!(replies.into_iter().all(|reply| reply.unwrap().text().ends_with("data: [DONE]\n\n")));
    let outage = refusals.last().zip(refusals.first()).map(|(last, first)| *last - *first);
    println!("the death of both sidecar containers: new connections were refused for {outage:.1?}");
    settled().await;
}

async fn a_burst_of_uploads_restarts_nothing() {
    let image = json!({"type": "image_url", "image_url": {"url": "QUJD".repeat(15 << 18)}});
    let body = Bytes::from(json!({"model": "sim", "messages": [{"role": "user", "content": [image]}]}).to_string());
    let address = service();
    let upload = |_| client::try_send(address, client::request(Method::POST, CHAT, &[], client::full(body.clone())));
    // The node's kernel drops packets under such a burst, and TCP would then back off for minutes.
    let replies = join_all((0..200).map(|n| tokio::time::timeout(Duration::from_secs(30), upload(n)))).await;
    let served = replies.into_iter().flatten().flatten().filter(|reply| reply.status == 200).count();
    println!("a burst of 200 uploads of 15 MiB: {served} were served within 30 s");
    settled().await;
    assert_eq!((served > 0, restarts(GATEWAYS, "envoy"), restarts("app=sim-server", "server")), (true, 0, 0));
}
