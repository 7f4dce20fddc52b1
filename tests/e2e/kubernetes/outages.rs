//! An API server that stalls, dies and forgets.

use std::fs;

use usher_harness::{chat, control_plane::ControlPlane, get, process::Signal, until};

use crate::{
    observed::Observed as _,
    site::{APP, Site},
};

#[tokio::test]
async fn a_mute_api_server_is_noticed_and_outlasted() {
    let plane = ControlPlane::start().await;
    let site = Site::new(&plane, "mute", 3).await;
    site.add(0).await;
    site.add(1).await;
    let running = site.selecting().start().await;
    running.routes_to(&site.addresses[..2]).await;

    plane.freeze();
    let starting = site.selecting().launch().await;
    running.reports("the API server has been silent").await;
    running.routes_to(&site.addresses[..2]).await;
    // Its first list has been on its way for all that time.
    assert_eq!(get(starting.metrics, "/readyz").await.status, 503);
    assert_eq!(get(starting.health, "/ready").await.status, 503);

    plane.thaw();
    starting.ready().await;
    assert_eq!(starting.pool().await.len(), 2);
    site.add(2).await;
    running.routes_to(&site.addresses).await;
    until("the problem to end", async || running.problem().await.is_none()).await;
    assert_eq!(running.lines("Kubernetes watch failed").len(), 1);
    assert_eq!(running.lines("Kubernetes watch recovered").len(), 1);
}

#[tokio::test]
async fn restarts_lose_neither_the_pool_nor_a_delete() {
    let mut plane = ControlPlane::start().await;
    let site = Site::new(&plane, "restarts", 3).await;
    for index in 0..3 {
        site.add(index).await;
    }
    let mut gateway = site.selecting().serve(["--log-level=trace"]).start().await;
    gateway.routes_to(&site.addresses).await;

    plane.install_pool_crd().await;
    site.namespace.create_pool("main", APP, &[site.addresses[0].port()]).await;
    let by_pool = site.gateway().serve(["--pool-name=main"]).start().await;

    // The sidecar restarts while the API server is down.
    let list = gateway.dir.path().join("endpoints.json");
    let last_list = fs::read(&list).unwrap();
    plane.stop();
    gateway.restart_sidecar().await;
    gateway.reports("cannot reach the API server").await;
    assert_eq!(get(gateway.metrics, "/readyz").await.status, 503);
    assert_eq!(get(gateway.health, "/ready").await.status, 200);
    assert!(site.addresses.contains(&gateway.post(&chat(["hello"])).await.pod()));
    assert_eq!(fs::read(&list).unwrap(), last_list);

    plane.restart().await;
    gateway.sidecar.logs("Kubernetes watch recovered").await;
    let recovery = &gateway.lines("Kubernetes watch recovered")[0];
    let (failures, seconds) =
        (recovery["failures"].as_u64().unwrap(), recovery["duration_ms"].as_u64().unwrap() / 1000);
    assert!(failures <= 8 + seconds, "the retries were not paced: {recovery}");
    assert_eq!(gateway.lines("Kubernetes watch failed").len(), 1);

    // A pod goes while the sidecar has no watch, and a second restart takes the news out of the server's memory.
    gateway.sidecar.signal(Signal::STOP);
    plane.restart().await;
    site.namespace.delete_pod("p0").await;
    plane.restart().await;
    gateway.sidecar.signal(Signal::CONT);
    until("the deleted pod to leave the pool", async || {
        gateway.post(&chat(["hello"])).await.pod();
        let size = gateway.pool().await.len();
        assert!(size >= 2, "the pool shrank to {size} during the new list");
        size == 2
    })
    .await;
    gateway.sidecar.logs("the watch has expired").await;
    gateway.routes_to(&site.addresses[1..]).await;

    // A starting API server serves its custom resources last, which must not pass for a deleted pool.
    by_pool.routes_to(&site.addresses[1..]).await;
    assert!(by_pool.lines("ready pods changed").iter().all(|line| line["to"] != 0));
    assert!(by_pool.lines("finding endpoints failed").is_empty());
}
