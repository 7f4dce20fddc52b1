//! Gateways that share their picks through a real Valkey.

use std::net::SocketAddr;

use futures::future::join_all;
use redis::{FromRedisValue, cmd, streams::StreamRangeReply};
use usher_harness::{
    Gateway, MockPod, chat,
    gateway::Builder,
    get, until,
    valkey::{PASSWORD, Valkey},
};

const CAUGHT_UP: &str = "caught up with the other replicas";
const FAILED: &str = "sharing state failed\"";
const RECOVERED: &str = "sharing state recovered";
const KEY: &str = "--state-key=pool";

fn replica(pods: &[MockPod], url: &str) -> Builder {
    Gateway::builder().pods(pods).serve(["--log-level=debug"]).env("USHER_STATE_URL", url)
}

async fn connected<const N: usize>(builder: Builder) -> [Gateway; N] {
    let gateways = join_all((0..N).map(|_| builder.clone().start())).await;
    join_all(gateways.iter().map(|gateway| gateway.sidecar.logs(CAUGHT_UP))).await;
    gateways.try_into().ok().unwrap()
}

async fn all_count(gateways: &[Gateway], requests: u64) {
    for gateway in gateways {
        until(&format!("every replica to count {requests}"), async || gateway.in_flight().await == requests).await;
    }
}

/// A request through the first gateway is load on all, for as long as it lasts.
async fn assert_shared(gateways: &[Gateway], pods: &[MockPod]) {
    let stream = gateways[0].stream(&chat(["A secret prompt"])).await;
    all_count(gateways, 1).await;
    pods.iter().for_each(MockPod::release);
    stream.finish().await.unwrap().pod();
    all_count(gateways, 0).await;
}

fn lines(gateway: &Gateway, text: &str) -> usize {
    gateway.sidecar.log().lines().filter(|line| line.contains(text)).count()
}

fn ask<T: FromRedisValue>(store: &Valkey, command: &redis::Cmd) -> T {
    command.query(&mut redis::Client::open(store.url()).unwrap()).unwrap()
}

#[tokio::test]
async fn three_gateways_keep_affinity_and_balance_though_one_restarts() {
    let (store, pods) = (Valkey::start().await, MockPod::pool(4));
    let mut gateways: [_; 3] = connected(replica(&pods, &store.url())).await;
    let mut rng = fastrand::Rng::with_seed(1);
    let opening = |user: usize| vec!["Be brief.".to_owned(), format!("Document {user}. ").repeat(2000)];
    let mut chats: Vec<_> = (0..12).map(opening).collect();
    let mut rounds: Vec<Vec<SocketAddr>> = Vec::new();

    for round in 0..4 {
        if round == 2 {
            gateways[0].restart_sidecar().await;
            gateways[0].ready().await;
            gateways[0].sidecar.logs(CAUGHT_UP).await;
            assert_eq!(gateways[0].in_flight().await, 0, "the past is not load");
        }
        // In another order each time, so that balancing alone would not repeat its choices.
        let mut users: Vec<_> = (0..chats.len()).collect();
        rng.shuffle(&mut users);
        let mut streams = Vec::new();
        for user in users {
            // The restarted gateway has nothing but the stream's past to go by.
            let through = if round == 2 { 0 } else { rng.usize(..3) };
            streams.push((user, gateways[through].stream(&chat(&chats[user])).await));
            all_count(&gateways, streams.len() as u64).await;
            chats[user].extend(["Hello".into(), format!("And point {round}?")]);
        }
        pods.iter().for_each(MockPod::release);
        streams.sort_by_key(|(user, _)| *user);
        rounds.push(join_all(streams.into_iter().map(async |(_, stream)| stream.finish().await.unwrap().pod())).await);
        all_count(&gateways, 0).await;
    }

    assert!(rounds.iter().all(|round| *round == rounds[0]), "{rounds:#?}");
    let shares: Vec<_> = pods.iter().map(|pod| rounds[0].iter().filter(|&&home| home == pod.address).count()).collect();
    assert!(shares.iter().all(|share| (2..=4).contains(share)), "{shares:?}");
}

#[tokio::test]
async fn a_new_replica_learns_of_open_requests_and_forgets_them_when_their_replica_dies() {
    let (store, pods) = (Valkey::start().await, MockPod::pool(1));
    let [mut old] = connected(replica(&pods, &store.url())).await;
    let _stream = old.stream(&chat(["Hello"])).await;
    let new: [_; 1] = connected(replica(&pods, &store.url())).await;
    all_count(&new, 1).await;
    old.sidecar.kill();
    all_count(&new, 0).await;
}

#[tokio::test]
async fn a_store_that_is_gone_or_frozen_costs_one_line_and_no_request() {
    let (mut store, pods) = (Valkey::start().await, MockPod::pool(2));
    store.stop();
    let builder = replica(&pods, &store.url());
    let gateways = join_all([builder.clone().start(), builder.start()]).await;

    for (outage, frozen) in [(1, false), (2, true), (3, false)] {
        if frozen {
            store.freeze()
        } else {
            store.stop()
        }
        for gateway in &gateways {
            until("the outage to be logged", async || {
                gateway.post(&chat(["Hello"])).await.pod();
                lines(gateway, FAILED) >= outage
            })
            .await;
        }
        if frozen {
            store.thaw()
        } else {
            store.restart().await
        }
        for gateway in &gateways {
            until("the recovery to be logged", async || lines(gateway, RECOVERED) >= outage).await;
        }
        all_count(&gateways, 0).await;
        assert_shared(&gateways, &pods).await;
    }
    for gateway in &gateways {
        assert_eq!([lines(gateway, FAILED), lines(gateway, RECOVERED)], [3, 3]);
        assert_eq!(gateway.failed_open().await, 0);
    }
}

#[tokio::test]
async fn the_documented_rights_suffice_and_a_full_store_costs_one_line() {
    let (store, pods) = (Valkey::start().await, MockPod::pool(1));
    let rights = "SETUSER usher on >pass ~usher:* +xadd +xread +xrevrange +xtrim +expire +select";
    ask::<()>(&store, cmd("ACL").arg(rights.split(' ').collect::<Vec<_>>()));
    let limit_memory = |bytes: &str| ask::<()>(&store, cmd("CONFIG").arg(&["SET", "maxmemory", bytes]));
    limit_memory("1");
    let builder = replica(&pods, &format!("redis://usher:pass@{}/2", store.address));
    let gateways = join_all([builder.clone().start(), builder.start()]).await;
    gateways[0].sidecar.logs("OOM").await;
    let refusals = || {
        let page: String = ask(&store, cmd("INFO").arg("errorstats"));
        page.split("OOM:count=").nth(1).and_then(|rest| rest.lines().next()?.parse().ok()).unwrap_or(0)
    };
    until("more attempts", async || refusals() >= 8).await;

    limit_memory("0");
    assert_shared(&gateways, &pods).await;
    gateways[0].sidecar.logs(RECOVERED).await;
    assert_eq!([lines(&gateways[0], FAILED), lines(&gateways[0], RECOVERED)], [1, 1]);
}

#[tokio::test]
async fn tls_and_the_password_are_checked_and_the_password_is_never_shown() {
    let (store, pods) = (Valkey::start_with_tls().await, MockPod::pool(1));
    let trusting = |url: &str| replica(&pods, url).serve(["--state-ca-file"]).serve([store.ca_file()]);
    let (good, wrong_password, unknown_authority) = tokio::join!(
        connected::<2>(trusting(&store.url())),
        trusting(&store.url().replace('@', "x@")).start(),
        replica(&pods, &store.url()).start(),
    );
    assert_shared(&good, &pods).await;
    wrong_password.sidecar.logs("WRONGPASS").await;
    unknown_authority.sidecar.logs("certificate").await;

    for gateway in [&good[0], &wrong_password, &unknown_authority] {
        gateway.post(&chat(["Hello"])).await.pod();
        let settings = get(gateway.debug, "/debug/config").await.text();
        assert!(settings.contains(&format!("rediss://{}", store.address)), "{settings}");
        assert!(!(settings + &gateway.sidecar.log()).contains(PASSWORD));
    }
}

#[tokio::test]
async fn each_pool_has_its_own_stream_which_holds_no_text_and_expires() {
    let (store, pods) = (Valkey::start().await, MockPod::pool(2));
    let (ours, _theirs) =
        tokio::join!(connected::<2>(replica(&pods[..1], &store.url())), connected::<1>(replica(&pods, &store.url())));
    assert_shared(&ours, &pods).await;

    let mut keys: Vec<String> = ask(&store, cmd("KEYS").arg("usher:*"));
    assert!(keys.iter().all(|key| ask::<i64>(&store, cmd("TTL").arg(key)) > 0));
    keys.retain(|key| !key.contains(":tenants"));
    assert_eq!(keys.len(), 2, "{keys:?}");
    for key in keys {
        let stream: StreamRangeReply = ask(&store, cmd("XRANGE").arg(&key).arg(&["-", "+"]));
        for entry in stream.ids {
            let text = String::from_utf8_lossy(&entry.get::<Vec<u8>>("batch").unwrap()).into_owned();
            assert!(!text.contains("secret") && !text.contains("mock"), "{text}");
        }
    }
}

#[tokio::test]
async fn entries_of_another_version_cost_one_line_and_the_stream_stays_small() {
    let (store, pods) = (Valkey::start().await, MockPod::pool(1));
    let gateways: [_; 2] = connected(replica(&pods, &store.url()).serve([KEY])).await;
    let add = |field: &str, value: &[u8]| ask::<String>(&store, cmd("XADD").arg(&["pool", "*", field]).arg(value));
    (0..100).for_each(|_| drop(add("batch", &vec![99; 1 << 20])));
    add("batch", &[1, 0xff]);
    add("another program's", b"entry");
    assert_shared(&gateways, &pods).await;

    assert_eq!([lines(&gateways[1], "entries failed"), lines(&gateways[1], "writes version 99")], [1, 1]);
    let bytes = || {
        let stream: StreamRangeReply = ask(&store, cmd("XRANGE").arg(&["pool", "-", "+"]));
        stream.ids.iter().filter_map(|entry| entry.get::<Vec<u8>>("batch")).map(|value| value.len()).sum::<usize>()
    };
    assert!((60 << 20..=65 << 20).contains(&bytes()), "{}", bytes());
}

#[tokio::test]
async fn sharing_goes_on_after_a_flush_that_follows_a_step_of_the_stores_clock() {
    let (store, pods) = (Valkey::start().await, MockPod::pool(2));
    let gateways: [_; 2] = connected(replica(&pods, &store.url()).serve([KEY])).await;
    ask::<String>(&store, cmd("XADD").arg(&["pool", "99999999999999-0", "batch", "x"]));
    assert_shared(&gateways, &pods).await;
    ask::<()>(&store, &cmd("FLUSHALL"));
    assert_shared(&gateways, &pods).await;
}

#[tokio::test]
async fn what_a_full_store_refuses_is_sent_later_and_the_metrics_tell() {
    let (store, pods) = (Valkey::start().await, MockPod::pool(2));
    let gateways: [_; 2] = connected(replica(&pods, &store.url())).await;
    let is_up = async || gateways[0].metric("usher_sharing_up").await == 1.0;
    assert!(is_up().await);
    ask::<()>(&store, cmd("CONFIG").arg(&["SET", "maxmemory", "1"]));
    let pod = gateways[0].post(&chat(["A long prompt. ".repeat(1000)])).await.pod();
    until("two attempts to fail", async || gateways[0].metric("usher_sharing_failures_total").await >= 2.0).await;
    assert!(!is_up().await);

    ask::<()>(&store, cmd("CONFIG").arg(&["SET", "maxmemory", "0"]));
    until("the other to learn", async || gateways[1].endpoint(pod).await["indexed_tokens"].as_u64() > Some(1000)).await;
    until("the gauge to rise", is_up).await;
}
