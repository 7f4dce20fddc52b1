//! What clients see of a pool that is saturated, or empty.

use std::fs;

use futures::future::join_all;
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::task::JoinHandle;
use usher_harness::{Gateway, MockPod, Reply, chat, client, mock::SCRIPT_HEADER, until};

const TRUSTING: &str = "--trust-headers=priority,tenant";
/// So that no request runs out of time, however slow the test is.
const PATIENT: &str = "--queue-max-wait=10h";

type Headers<'a> = &'a [(&'a str, &'a str)];

/// One pod that other senders keep full, so that it is given one request at a time, and has one now.
struct Saturated {
    gateway: Gateway,
    pod: MockPod,
}

impl Saturated {
    async fn start(flags: &[&str]) -> Self {
        let pod = MockPod::start();
        pod.state().is_overloaded = true;
        // Stale metrics would end the saturation.
        let builder = Gateway::builder().serve(["--metrics-staleness-threshold=1h"]).serve(flags);
        let gateway = builder.endpoints([pod.address]).start().await;
        until("the queue to be seen to last", async || pod.state().scrapes > 3).await;
        let this = Self { gateway, pod };
        this.send("first", &[]);
        until("the pod to be busy", async || this.pod.received() == 1).await;
        this
    }

    /// The requests cost the same, share no prefix, and stay on the pod until it releases them.
    fn send(&self, name: &str, headers: Headers<'_>) -> JoinHandle<Option<Reply>> {
        let mut body = chat([format!("{name:<1000}")]);
        body["max_tokens"] = 1.into();
        let request = client::post(&body, &[headers, &[("x-name", name), (SCRIPT_HEADER, "headers")]].concat());
        let address = self.gateway.listen;
        tokio::spawn(async move { client::try_send(address, request).await.ok() })
    }

    async fn enqueue(&self, name: &str, headers: Headers<'_>) -> JoinHandle<Option<Reply>> {
        let before = self.gateway.queued().await;
        let reply = self.send(name, headers);
        self.has_queued(before + 1).await;
        reply
    }

    async fn has_queued(&self, count: u64) {
        until(&format!("{count} requests to wait"), async || self.gateway.queued().await == count).await;
    }

    /// Lets the pod work through `count` more requests, and names them in order.
    async fn serve(&self, count: usize) -> Vec<String> {
        for served in 1..=count {
            self.pod.release();
            until("the next request", async || self.pod.received() > served).await;
        }
        self.pod.release();
        self.gateway.settled().await;
        let state = self.pod.state();
        state.requests[1..].iter().map(|request| request.headers()["x-name"].to_str().unwrap().into()).collect()
    }

    /// Releases the pod's requests until these have their replies.
    async fn statuses(&self, replies: Vec<JoinHandle<Option<Reply>>>) -> Vec<u16> {
        until("every reply", async || {
            self.pod.release();
            replies.iter().all(JoinHandle::is_finished)
        })
        .await;
        join_all(replies).await.into_iter().map(|reply| reply.unwrap().unwrap().status).collect()
    }
}

async fn assert_too_many(reply: JoinHandle<Option<Reply>>, reason: &str) {
    assert_refused(&reply.await.unwrap().unwrap(), (429, "rate_limit_error"), reason);
}

#[track_caller]
fn assert_refused(reply: &Reply, (status, kind): (u16, &str), reason: &str) {
    assert_eq!((reply.status, reply.header("x-usher-reason")), (status, reason), "{reply:?}");
    assert_eq!(reply.header("content-type"), "application/json");
    assert!((1..=30).contains(&reply.header("retry-after").parse::<u32>().unwrap()));
    let error = &reply.json()["error"];
    assert_eq!([&error["type"], &error["code"]], [kind, reason]);
    assert!(error["message"].as_str().unwrap().contains("model server"));
}

async fn order_of_claimed_priorities(flags: &[&str]) -> Vec<String> {
    let pool = Saturated::start(flags).await;
    for priority in ["-1", "0", "9", "3"] {
        pool.enqueue(priority, &[("x-usher-priority", priority)]).await;
    }
    pool.serve(4).await
}

#[tokio::test]
async fn a_higher_priority_goes_first() {
    assert_eq!(order_of_claimed_priorities(&[TRUSTING, PATIENT]).await, ["9", "3", "0", "-1"]);
}

#[tokio::test]
async fn a_claimed_priority_counts_for_nothing_unless_it_is_trusted() {
    assert_eq!(order_of_claimed_priorities(&["--trust-headers=tenant"]).await, ["-1", "0", "9", "3"]);
}

#[tokio::test]
async fn a_tenant_does_not_wait_behind_the_flood_of_another() {
    let pool = Saturated::start(&[TRUSTING]).await;
    for (tenant, count) in [("flood", 8), ("calm", 3)] {
        for serial in 0..count {
            pool.enqueue(&format!("{tenant} {serial}"), &[("x-usher-tenant", tenant)]).await;
        }
    }
    let order = pool.serve(11).await;
    assert_eq!(order[..6].iter().filter(|name| name.starts_with("calm")).count(), 3, "{order:?}");
}

#[tokio::test]
async fn a_full_queue_refuses_the_newcomer_and_a_client_that_leaves_frees_its_place() {
    for bound in ["--queue-max-requests=2", "--queue-max-bytes=2500"] {
        let pool = Saturated::start(&[bound]).await;
        let leaver = pool.enqueue("leaves", &[]).await;
        pool.enqueue("stays", &[]).await;
        assert_too_many(pool.send("refused", &[]), "queue_full").await;
        leaver.abort();
        pool.has_queued(1).await;
        pool.enqueue("fits", &[]).await;
        assert_eq!(pool.serve(2).await, ["stays", "fits"], "{bound}");
    }
}

#[tokio::test]
async fn a_request_waits_no_longer_than_it_may() {
    let pool = Saturated::start(&[TRUSTING, "--queue-max-wait=300ms"]).await;
    assert_too_many(pool.send("usual", &[]), "queue_timeout").await;
    assert_too_many(pool.send("low", &[("x-usher-priority", "-1")]), "shed").await;
    assert!(pool.serve(0).await.is_empty());
}

#[tokio::test]
async fn a_negative_priority_is_shed_first() {
    let pool = Saturated::start(&[TRUSTING, PATIENT, "--queue-max-requests=2"]).await;
    let low = pool.enqueue("low", &[("x-usher-priority", "-1")]).await;
    pool.enqueue("early", &[]).await;
    pool.send("late", &[]);
    assert_too_many(low, "shed").await;
    assert_eq!(pool.serve(2).await, ["early", "late"]);
}

#[tokio::test]
async fn by_default_a_burst_on_a_saturated_pool_is_served_in_full() {
    let pool = Saturated::start(&[]).await;
    let replies = (0..300).map(|serial| pool.send(&serial.to_string(), &[])).collect();
    pool.has_queued(300).await;
    pool.pod.state().is_overloaded = false;
    assert_eq!(pool.statuses(replies).await, [200; 300]);
    assert_eq!(pool.gateway.failed_open().await, 0);
    pool.gateway.settled().await;
}

#[tokio::test]
async fn those_who_wait_are_served_when_the_sidecar_is_killed() {
    let mut pool = Saturated::start(&[]).await;
    let replies = (0..20).map(|serial| pool.send(&serial.to_string(), &[])).collect();
    pool.has_queued(20).await;
    pool.gateway.sidecar.kill();
    until("the waiters to go on", async || pool.pod.received() == 21).await;

    pool.gateway.restart_sidecar().await;
    until("the new sidecar to count them", async || pool.gateway.in_flight().await == 21).await;
    assert_eq!(pool.statuses(replies).await, [200; 20]);
    pool.gateway.settled().await;
}

async fn empty_pool(flags: &[&str]) -> (Gateway, NamedTempFile) {
    let list = NamedTempFile::new().unwrap();
    fs::write(&list, "# Scaled to zero.\n").unwrap();
    (Gateway::builder().serve(["--endpoints-file"]).serve([list.path()]).serve(flags).launch().await, list)
}

#[tokio::test]
async fn an_empty_pool_refuses_at_once_or_when_its_wait_is_over() {
    for flags in [&[][..], &["--empty-pool-wait=200ms"]] {
        let (gateway, _list) = empty_pool(flags).await;
        assert_refused(&gateway.post(&json!({})).await, (503, "server_error"), "no_endpoints");
    }
}

#[tokio::test]
async fn an_empty_pool_holds_requests_for_an_autoscaler_to_see() {
    let (gateway, list) = empty_pool(&["--empty-pool-wait=10m", "--refresh-prometheus-metrics-interval=50ms"]).await;
    let (pod, body) = (MockPod::start(), chat(["Is anyone there?"]));
    let autoscaler = async {
        until("the gauge to show demand", async || gateway.metric("usher_queue_requests").await == 5.0).await;
        fs::write(&list, pod.address.to_string()).unwrap();
    };
    let (replies, ()) = tokio::join!(join_all((0..5).map(|_| gateway.post(&body))), autoscaler);
    assert!(replies.iter().all(|reply| reply.pod() == pod.address));
}
