//! The usage report counts each request once, whatever is lost.

use std::{cell::Cell, fs};

use futures::future::join_all;
use serde_json::{Value, json};
use usher_harness::{Gateway, client, get, process::Signal, until, usher, valkey::Valkey};

use crate::{ask, config, counting, question};

async fn report(gateway: &Gateway) -> Value {
    get(gateway.debug, "/debug/usage?by=tenant").await.json()
}

async fn counts(gateway: &Gateway, requests: u64) {
    let sum = async || {
        report(gateway).await["rows"].as_array().unwrap().iter().map(|it| it["requests"].as_u64().unwrap()).sum::<u64>()
    };
    until(&format!("{requests} requests in the report"), async || sum().await == requests).await;
}

pub async fn is_level(gateway: &Gateway) {
    until("the store to be read", async || report(gateway).await["warnings"] == json!([])).await;
}

fn command(gateway: &Gateway, flags: &[&str]) -> String {
    let output = usher().args(["usage", "--debug-url", &gateway.debug.to_string()]).args(flags).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[tokio::test]
async fn the_command_prints_a_table_csv_or_json_and_a_stopped_sidecar_has_saved_everything() {
    let pods = [counting("mock")];
    let mut gateway = Gateway::builder().pods(&pods).serve(["--trust-headers=tenant"]).start().await;
    for tenant in ["a", "a", "=1,\"2\""] {
        gateway.send(client::post(&question(), &[("x-usher-tenant", tenant)])).await.pod();
    }
    counts(&gateway, 3).await;
    gateway.sidecar.signal(Signal::INT);
    gateway.sidecar.exit().await;
    gateway.restart_sidecar().await;

    let csv = "tenant,service,requests,input_tokens,cached_tokens,output_tokens\n\"'=1,\"\"2\"\"\",pool,1,900,400,100\na,pool,2,1800,800,200\n";
    assert_eq!(command(&gateway, &["--by=tenant,service", "--csv"]), csv);
    assert!(command(&gateway, &[]).ends_with("\na       mock   2         1800          800            200\n"));
    let json: Value = serde_json::from_str(&command(&gateway, &["--since=2d", "--by=model", "--json"])).unwrap();
    assert_eq!(
        json["rows"],
        json!([{"model": "mock", "requests": 3, "input_tokens": 2700, "cached_tokens": 1200, "output_tokens": 300}])
    );
    assert_eq!(command(&gateway, &["--until=2d", "--csv"]).lines().count(), 1);
    assert!(command(&gateway, &["--by=week"]).contains("possible values"));
}

#[tokio::test]
async fn a_sidecar_that_is_killed_under_load_loses_two_seconds_at_most_and_counts_nothing_twice() {
    let pods = [counting("mock")];
    let mut gateway = Gateway::builder().pods(&pods).config(config(json!({"a": {}, "last": {}}))).start().await;
    let (listen, served, is_over) = (gateway.listen, Cell::new(0), Cell::new(false));
    let client = async |_| {
        while !is_over.get() {
            ask(listen, "a").await.pod();
            served.set(served.get() + 1);
        }
    };
    let mut at_risk = 0;
    let trouble = async {
        for _ in 0..3 {
            gateway.hear_heartbeats(2).await;
            let before = served.get();
            gateway.hear_heartbeats(3).await;
            gateway.restart_sidecar().await;
            at_risk += served.get() - before;
        }
        is_over.set(true);
    };
    tokio::join!(join_all((0..2).map(client)), trouble);
    // A worker's reports come in order.
    ask(listen, "last").await;
    until("the last request", async || report(&gateway).await["rows"][1]["requests"] == 1).await;
    let counted = report(&gateway).await["rows"][0]["requests"].as_u64().unwrap();
    println!("{counted} of {} were counted", served.get());
    assert!(
        (served.get() - at_risk..=served.get()).contains(&counted),
        "{counted} of {}, {at_risk} at risk",
        served.get()
    );
}

#[tokio::test]
async fn replicas_refill_a_lost_store_and_new_ones_have_all_that_the_old_ones_counted() {
    let (pods, mut store) = ([counting("mock")], Valkey::start().await);
    let config = config(json!({"a": {"limits": {"tokensPerDay": 99_000}}}));
    let replica = Gateway::builder().pods(&pods).config(config).env("USHER_STATE_URL", store.url());
    let mut old = join_all([(); 2].map(|()| replica.clone().start())).await;
    join_all(old.iter().map(|gateway| ask(gateway.listen, "a"))).await;
    counts(&old[0], 2).await;

    store.stop();
    join_all(old.iter().map(|gateway| ask(gateway.listen, "a"))).await;
    until("the warning", async || command(&old[0], &[]).contains("other replicas' usage may be missing")).await;
    store.restart().await;
    for gateway in &mut old {
        gateway.sidecar.signal(Signal::TERM);
        gateway.sidecar.exit().await;
    }

    let new = replica.start().await;
    counts(&new, 4).await;
    until("the day's budget", async || new.metric_of("usher_tenant_limit_used", &["\"a\""]).await == 4000.0).await;
}

#[tokio::test]
async fn a_disk_that_takes_nothing_stops_no_request_is_said_once_and_loses_nothing() {
    let (pods, dir) = ([counting("mock")], tempfile::tempdir().unwrap());
    let folder = dir.path().join("usage");
    fs::write(&folder, "in the way").unwrap();
    let builder = Gateway::builder().pods(&pods).config(config(json!({"a": {}})));
    let mut gateway = builder.env("USHER_USAGE_FILE", folder.join("usage.db")).start().await;
    for requests in 1..=3 {
        ask(gateway.listen, "a").await.pod();
        gateway.sidecar.logs("saving usage failed").await;
        gateway.hear_heartbeats(1).await;
        counts(&gateway, requests).await;
    }
    fs::remove_file(&folder).unwrap();
    gateway.sidecar.logs("saving usage recovered").await;
    assert_eq!(gateway.sidecar.log().matches("saving usage").count(), 2);
    gateway.sidecar.signal(Signal::INT);
    gateway.sidecar.exit().await;
    gateway.restart_sidecar().await;
    counts(&gateway, 3).await;
}
