//! The chart in front of the example pool, while everything around it is replaced.

use std::net::SocketAddr;

use serde_json::{Value, json};
use usher_harness::{
    control_plane::{ControlPlane, Namespace},
    get, until,
};

use crate::{
    kubelet::Pod,
    load::Load,
    release::{apply, install, restricted},
};

pub async fn start_server(plane: &ControlPlane, namespace: &Namespace) -> Pod {
    let mut server = Pod::start(plane, namespace, "sim-server").await;
    server.ready().await;
    namespace.run_pod(&server.name, server.ip()).await;
    server
}

async fn state(debug: SocketAddr, server: &Pod) -> Value {
    let rows = get(debug, "/debug/endpoints").await.json()["endpoints"].as_array().unwrap().clone();
    let row = rows.into_iter().find(|row| row["address"] == server.port("http").to_string());
    row.unwrap_or_default()["state"].clone()
}

#[tokio::test(flavor = "multi_thread")]
async fn no_accepted_request_is_lost_to_a_rollout_an_api_restart_or_a_stop() {
    let mut plane = ControlPlane::start().await;
    let namespace = restricted(&plane, "llm").await;
    apply(&plane, &namespace, "deploy/examples/sim-pool.yaml");
    install(&plane, &namespace, json!({"pool": {"selector": "app=sim-server"}}));
    let mut old_servers = Vec::new();
    for _ in 0..3 {
        old_servers.push(start_server(&plane, &namespace).await);
    }
    let mut gateway = Pod::start(&plane, &namespace, "usher").await;
    gateway.ready().await;
    let debug = gateway.address(9091);
    let models = get(old_servers[0].port("http"), "/v1/models").await.json();
    let load = Load::start(gateway.port("http"), models["data"][0]["id"].as_str().unwrap());
    load.turn_over().await;

    let mut servers = Vec::new();
    for old in old_servers {
        if servers.len() == 2 {
            plane.restart().await;
            load.turn_over().await;
        }
        let new = start_server(&plane, &namespace).await;
        until("the new pod to be picked", async || state(debug, &new).await == "ready").await;
        servers.push(new);
        namespace.terminate_pod(&old.name).await;
        until("the old pod to be left alone", async || state(debug, &old).await == "excluded").await;
        // The pod's grace period, after which its server is killed.
        load.turn_over().await;
        namespace.delete_pod(&old.name).await;
    }
    load.turn_over().await;

    // Requests keep coming until the pod is unready, as they would through a Service.
    load.expect_refusals();
    let hook = gateway.pre_stop().await;
    until("readiness to fail", async || !gateway.is_ready().await).await;
    tokio::join!(load.finish(), gateway.stop(hook));
}
