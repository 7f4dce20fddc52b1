//! What usher predicts of real vLLM's caches, with its KV events and without, and whether follow-ups find their rank.

use std::{cell::RefCell, net::SocketAddr};

use futures::future::join_all;
use serde_json::{Value, json};
use usher_harness::{Gateway, chat, client, until, vllm::Vllm};

use crate::{MODEL, isolated};

/// Port 0 binds a free port on the server's own address alone.
const EVENTS: &str =
    r#"--kv-events-config={"enable_kv_cache_events":true,"endpoint":"tcp://*:0","replay_endpoint":"tcp://*:0"}"#;
const WORDS: [&str; 12] =
    ["harbor", "of", "yellow", "island", "a", "follows", "beside", "1984", "winter,", "quietly", "stone", "the"];
const CLIENTS: u64 = 12;
const TURNS: u32 = 5;

/// A client that keeps several conversations, and continues one at a time.
struct Client {
    rng: fastrand::Rng,
    conversations: Vec<Vec<String>>,
}

/// The cached tokens that were predicted, those that were reported, and all tokens of the prompt.
type Counts = [u64; 3];

impl Client {
    fn new(seed: u64) -> Self {
        Self { rng: fastrand::Rng::with_seed(seed), conversations: vec![Vec::new(); 3] }
    }

    /// The next request, and which conversation it is of.
    fn next(&mut self) -> (usize, Value) {
        let at = self.rng.usize(..self.conversations.len());
        let (rng, turns) = (&mut self.rng, &mut self.conversations[at]);
        if turns.is_empty() || turns.len() > 2 * TURNS as usize {
            *turns = vec![words(&mut fastrand::Rng::with_seed(rng.u64(..3)), 300)];
        }
        let length = rng.usize(if turns.len() == 1 { 400..1200 } else { 50..400 });
        turns.push(words(rng, length));
        let mut body = chat(&*turns);
        (body["model"], body["max_tokens"]) = (json!(MODEL), json!(16));
        (at, body)
    }

    /// Returns the request's id, its usage, and whether it was a follow-up.
    async fn ask(&mut self, address: SocketAddr) -> (String, Value, bool) {
        let ((at, body), id) = (self.next(), format!("{:x}", self.rng.u64(..)));
        let mut reply = client::send(address, client::post(&body, &[("x-request-id", &id)])).await.json();
        self.conversations[at].push(reply["choices"][0]["message"]["content"].as_str().unwrap().into());
        (id, reply["usage"].take(), self.conversations[at].len() > 3)
    }
}

fn words(rng: &mut fastrand::Rng, count: usize) -> String {
    (0..count).map(|_| WORDS[rng.usize(..WORDS.len())]).collect::<Vec<_>>().join(" ")
}

fn cached(usage: &Value) -> u64 {
    usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0)
}

/// Each client sends so many requests, all through the gateway but for the first `bypassing` clients. Returns the error.
async fn error(gateway: &Gateway, server: &Vllm, clients: &mut [Client], requests: usize, bypassing: usize) -> f64 {
    let replies = RefCell::new(Vec::new());
    let converse = async |(number, client): (usize, &mut Client)| {
        for _ in 0..requests {
            let reply = client.ask(if number < bypassing { server.address } else { gateway.listen }).await;
            replies.borrow_mut().push(reply);
        }
    };
    join_all(clients.iter_mut().enumerate().map(converse)).await;
    gateway.settled().await;
    let picks = gateway.picks().await;
    let counts = |(id, usage, _): &(String, Value, bool)| -> Option<Counts> {
        let pick = picks.iter().find(|pick| pick["request_id"] == *id)?;
        Some([
            pick["candidates"][0]["cached_tokens"].as_u64().unwrap(),
            cached(usage),
            usage["prompt_tokens"].as_u64()?,
        ])
    };
    let counts: Vec<_> = replies.take().iter().filter_map(counts).collect();
    let sum = |of: fn(&Counts) -> u64| counts.iter().map(of).sum::<u64>() as f64;
    assert!((0.2..0.9).contains(&(sum(|it| it[1]) / sum(|it| it[2]))), "the cache must both hit and evict");
    sum(|it| it[0].abs_diff(it[1])) / sum(|it| it[2])
}

#[tokio::test]
#[ignore = "downloads vLLM, torch and a model: 3.5 GB on disk"]
async fn events_predict_the_cached_tokens_when_warm_when_bypassed_and_after_a_cold_start() {
    let (server, mut errors) = (Vllm::with(&[EVENTS], &[]).await, Vec::new());
    for (has_events, seeds) in [(true, 0..CLIENTS), (false, 100..100 + CLIENTS)] {
        let builder = Gateway::builder().endpoints([server.address]).serve((!has_events).then_some("--no-kv-events"));
        let (mut gateway, mut clients) = (builder.start().await, Vec::from_iter(seeds.map(Client::new)));
        error(&gateway, &server, &mut clients, 8, 0).await;
        let warm = error(&gateway, &server, &mut clients, 25, 0).await;
        gateway.restart_sidecar().await;
        gateway.ready().await;
        until("the replay", async || gateway.metric("usher_endpoint_cache_known").await == f64::from(has_events)).await;
        let cold = error(&gateway, &server, &mut clients, 4, 0).await;
        let bypassed = error(&gateway, &server, &mut clients, 25, CLIENTS as usize / 2).await;
        let percent = [warm, bypassed, cold].map(|error| 100.0 * error);
        println!(
            "events {has_events}: errors of {percent:.2?} percent when warm, when bypassed and after a cold start"
        );
        errors.push(percent);
    }
    assert!(errors[0].iter().all(|&percent| percent < 2.0));
}

#[tokio::test]
#[ignore = "downloads vLLM, torch and a model: 3.5 GB on disk"]
async fn follow_ups_find_their_rank() {
    // With several ranks vLLM opens a port on every interface.
    if !isolated(&["vllm", "model"]) {
        return;
    }
    let server = Vllm::with(&["--data-parallel-size=2", "--api-server-count=1"], &[]).await;
    let gateway = Gateway::builder().endpoints([server.address]).start().await;
    until("the ranks to be seen", async || gateway.endpoints().await[0]["ranks"][1].is_object()).await;
    let mut shares = Vec::new();
    for (address, seeds) in [(gateway.listen, 0..6), (server.address, 100..106)] {
        let converse = async |seed| {
            let (mut client, mut hits) = (Client::new(seed), Vec::new());
            for _ in 0..20 {
                let (_, usage, follows) = client.ask(address).await;
                // More than the system prompt, which every rank has.
                hits.extend(follows.then(|| cached(&usage) > 700));
            }
            hits
        };
        let hits = join_all(seeds.map(converse)).await.concat();
        shares.push(hits.iter().filter(|&&hit| hit).count() as f64 / hits.len() as f64);
    }
    println!("follow-ups that hit, through usher and directly: {shares:.3?}");
    assert!(shares[0] >= 0.95);
}
