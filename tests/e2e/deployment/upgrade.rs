//! From the first release's chart to this one, whose two gateways share their state.

use std::net::SocketAddr;

use futures::future::join_all;
use serde_json::json;
use usher_harness::{chat, client, control_plane::ControlPlane, get, process::usher_path, until};

use crate::{
    kubelet::Pod,
    load::Load,
    release::{apply, install, install_from, restricted},
    rollout::start_server,
};

const FIRST_CHART: &str = "tests/e2e/deployment/usher-0.1.0.tgz";

/// The share of prompt tokens that the servers found cached, in conversations that take the gateways in turn.
async fn hit_ratio(gateways: &[SocketAddr], model: &str) -> f64 {
    let converse = async |user: usize| {
        let (mut turns, mut counts) = (vec![format!("{} ", fastrand::u64(..)).repeat(1000)], (0.0, 0.0));
        for turn in 0..6 {
            turns.push("Go on.".into());
            let mut body = chat(&turns);
            (body["model"], body["max_tokens"]) = (model.into(), 8.into());
            let usage =
                client::send(gateways[(user + turn) % gateways.len()], client::post(&body, &[])).await.json()["usage"]
                    .take();
            counts.0 += usage["prompt_tokens_details"]["cached_tokens"].as_f64().unwrap();
            counts.1 += usage["prompt_tokens"].as_f64().unwrap();
            turns.push("So it goes.".into());
        }
        counts.0 / counts.1
    };
    join_all((0..12).map(converse)).await.iter().sum::<f64>() / 12.0
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upgrade_loses_no_request_and_two_gateways_then_hit_as_one_does() {
    let plane = &ControlPlane::start().await;
    let namespace = &restricted(plane, "llm").await;
    apply(plane, namespace, "deploy/examples/sim-pool.yaml");
    let servers = join_all([(); 4].map(|()| start_server(plane, namespace))).await;
    let models = get(servers[0].port("http"), "/v1/models").await.json();
    let model = models["data"][0]["id"].as_str().unwrap();
    let values = json!({"pool": {"selector": "app=sim-server"}, "drain": {"graceSeconds": 1}, "config": {"objectives": {"a": 1}}});
    install_from(FIRST_CHART, &[], plane, namespace, values.clone());
    let released = std::env::var_os("USHER_RELEASED_BIN").map_or_else(usher_path, Into::into);
    let mut old = Pod::start_with(released, plane, namespace, "usher").await;
    old.ready().await;
    let on_old = Load::start(old.port("http"), model);
    on_old.turn_over().await;

    install_from("deploy/chart", &["--reuse-values"], plane, namespace, json!({}));
    install(plane, namespace, values.clone());
    let password = async || plane.get(&namespace.path("v1", "secrets/usher-valkey")).await["data"]["password"].take();
    let generated = password().await;
    install(plane, namespace, values);
    assert_eq!(password().await, generated);

    let mut valkey = Pod::start(plane, namespace, "usher-valkey").await;
    valkey.ready().await;
    namespace.run_pod(&valkey.name, valkey.ip()).await;
    let mut gateways = join_all([(); 2].map(|()| Pod::start(plane, namespace, "usher"))).await;
    for gateway in &mut gateways {
        gateway.ready().await;
        until("it to share", async || {
            get(gateway.port("metrics"), "/metrics").await.metric("usher_sharing_up") == Some(1.0)
        })
        .await;
    }
    let on_new = Load::start(gateways[0].port("http"), model);
    on_old.expect_refusals();
    let hook = old.pre_stop().await;
    until("readiness to fail", async || !old.is_ready().await).await;
    tokio::join!(on_old.finish(), old.stop(hook));
    on_new.finish().await;

    let addresses: Vec<_> = gateways.iter().map(|gateway| gateway.port("http")).collect();
    let (one, two) = (hit_ratio(&addresses[..1], model).await, hit_ratio(&addresses, model).await);
    println!("hit ratio: {one:.3} through one gateway, {two:.3} through two");
    assert!(one > 0.7 && two >= 0.95 * one, "{one} and {two}");
}
