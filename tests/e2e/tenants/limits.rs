//! A tenant keeps within its limits, on one gateway and on several.

use std::{cell::Cell, net::SocketAddr};

use futures::future::join_all;
use serde_json::json;
use usher_harness::{Gateway, SimServer, chat, client, get, mock::SCRIPT_HEADER, until, valkey::Valkey};

use crate::{Fronts, ask, config, counting, question, send};

/// Sends requests one after the other, and counts those that are served before the first refusal.
async fn served(listen: SocketAddr, tenant: &str) -> usize {
    let mut count = 0;
    while ask(listen, tenant).await.status == 200 {
        count += 1;
        assert!(count < 200, "there is no limit");
    }
    count
}

#[tokio::test]
async fn each_limit_ends_in_a_429_that_says_when_to_come_back() {
    let pods = [counting("mock")];
    let config = config(json!({
        "minute": {"limits": {"tokensPerMinute": 5500}},
        "cached": {"limits": {"tokensPerMinute": 5500, "cachedTokenWeight": 0}},
        "day": {"limits": {"tokensPerDay": 3500}},
        "requests": {"limits": {"requestsPerMinute": 4}},
        "one": {"limits": {"concurrent": 1}},
    }));
    let fronts = Fronts::start(&pods, &config, &[]).await;
    for (listen, debug) in fronts.each {
        for (tenant, count, unit, left) in [
            ("minute", 5, "tokens", "500"),
            ("cached", 9, "tokens", "100"),
            ("day", 3, "tokens", "500"),
            ("requests", 4, "requests", "0"),
        ] {
            assert_eq!(served(listen, tenant).await, count, "{tenant}");
            let refused = ask(listen, tenant).await;
            assert_eq!((refused.status, refused.header(&format!("x-ratelimit-remaining-{unit}"))), (429, left));
            assert!(tenant == "day" || (1..=60).contains(&refused.header("retry-after").parse().unwrap()));
            assert_eq!(send(listen, tenant, "/tokenize", &question()).await.status, 200);
        }
        let open = client::post(&question(), &[("x-api-key", "key-one"), (SCRIPT_HEADER, "stream")]);
        let open = client::open(listen, open).await.unwrap();
        assert_eq!(ask(listen, "one").await.status, 429);
        drop(open);
        until("its place to be free", async || ask(listen, "one").await.status == 200).await;

        let page = get(debug, "/debug/endpoints").await.json();
        let row = page["tenants"].as_array().unwrap().iter().find(|row| row["name"] == "day").unwrap();
        assert_eq!(row["limits"], json!({"tokensPerDay": {"used": 3000, "limit": 3500}}));
        assert_eq!(page["totals"]["errors"], 0);
    }
    assert_eq!(fronts.filter.metric_of("usher_tenant_limit_used", &["\"day\""]).await, 3000.0);
}

#[tokio::test]
async fn a_tenant_that_a_filter_names_has_its_own_limits_or_the_usual_ones() {
    let pods = [counting("mock")];
    let limit = |count| json!({"limits": {"requestsPerMinute": count}});
    let config = json!({"tenants": {"listed": limit(3)}, "tenantDefaults": limit(2)});
    let gateway = Gateway::builder().pods(&pods).config(config).serve(["--trust-headers=tenant"]).start().await;
    for (tenant, count) in [("listed", 3), ("a", 2), ("b", 2), ("", 2)] {
        let replies =
            join_all((0..5).map(|_| gateway.send(client::post(&question(), &[("x-usher-tenant", tenant)])))).await;
        assert_eq!(replies.iter().filter(|reply| reply.status == 200).count(), count, "{tenant}");
    }
}

#[tokio::test]
async fn a_spent_day_holds_for_a_body_that_is_not_read_and_outlives_the_sidecar() {
    let pods = [counting("mock")];
    let config = config(json!({"a": {"limits": {"tokensPerDay": 2000}}}));
    let mut gateway = Gateway::builder().pods(&pods).config(config).start().await;
    for _ in 0..2 {
        send(gateway.listen, "a", client::CHAT, &json!({"model": "mock", "max_tokens": 1})).await.pod();
    }
    gateway.lose_sidecar().await;
    let padded = json!({"model": "mock", "prompt": " ".repeat(17 << 20)});
    let padded = client::try_send(gateway.listen, client::post(&padded, &[("x-api-key", "key-a")])).await;
    assert!(padded.is_err() || padded.is_ok_and(|reply| reply.status == 429));
    assert_eq!(ask(gateway.listen, "a").await.status, 429);
    gateway.restart_sidecar().await;
    gateway.restart_envoy().await;
    gateway.ready().await;
    assert_eq!((ask(gateway.listen, "a").await.status, pods[0].received()), (429, 2));
}

#[tokio::test]
async fn three_replicas_with_64_streams_use_one_budget_and_no_more() {
    const BUDGET: u64 = 150_000;
    let (server, store) = tokio::join!(SimServer::start(&["--decode-speed=20", "--prefill-speed=20"]), Valkey::start());
    let config = config(json!({"a": {"limits": {"tokensPerDay": BUDGET}}}));
    let replica = Gateway::builder().endpoints([server.address]).config(config).env("USHER_STATE_URL", store.url());
    let gateways = join_all([(); 3].map(|()| replica.clone().start())).await;
    join_all(gateways.iter().map(crate::usage::is_level)).await;

    let used = Cell::new(0);
    let stream = async |client: usize| {
        let mut refusals = 0;
        while refusals < 2 {
            let mut body = chat([format!("{} {}", fastrand::u64(..), "word ".repeat(fastrand::usize(50..800)))]);
            body.as_object_mut()
                .unwrap()
                .extend([("stream".into(), true.into()), ("max_tokens".into(), fastrand::u32(20..200).into())]);
            body["stream_options"] = json!({"include_usage": true});
            let reply = send(gateways[client % 3].listen, "a", client::CHAT, &body).await;
            match reply.text().rsplit_once("\"total_tokens\":") {
                Some((_, rest)) => {
                    used.set(used.get() + rest.split([',', '}']).next().unwrap().parse::<u64>().unwrap())
                }
                None => refusals += 1,
            }
        }
    };
    join_all((0..64).map(stream)).await;
    // What the last of them had reserved is free now.
    stream(0).await;
    let share = used.get() as f64 / BUDGET as f64;
    println!("{share:.3} of the budget was used");
    assert!((0.9..=1.05).contains(&share), "{share}");
}

#[tokio::test]
async fn while_the_store_is_down_each_replica_keeps_to_its_share() {
    let (pods, mut store) = ([counting("mock")], Valkey::start().await);
    let config = config(json!({"a": {"limits": {"tokensPerDay": 20_500}}}));
    let replica = Gateway::builder().pods(&pods).config(config).env("USHER_STATE_URL", store.url());
    let gateways = join_all([(); 2].map(|()| replica.clone().start())).await;
    let knows_of = async |tokens: f64| {
        for gateway in &gateways {
            until("the sum", async || gateway.metric_of("usher_tenant_limit_used", &["\"a\""]).await == tokens).await;
        }
    };
    join_all(gateways.iter().map(|gateway| ask(gateway.listen, "a"))).await;
    knows_of(2000.0).await;
    store.stop();
    assert_eq!(join_all(gateways.iter().map(|gateway| served(gateway.listen, "a"))).await, [9, 9]);
    store.restart().await;
    knows_of(20_000.0).await;
}
