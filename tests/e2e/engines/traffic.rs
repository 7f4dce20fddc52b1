//! Conversations of made-up text that fill a cache, and how well usher predicts their hits.

use std::{cell::RefCell, net::SocketAddr};

use futures::future::join_all;
use serde_json::{Value, json};
use usher_harness::{Gateway, chat, client};

use crate::MODEL;

const WORDS: [&str; 12] =
    ["harbor", "of", "yellow", "island", "a", "follows", "beside", "1984", "winter,", "quietly", "stone", "the"];
const TURNS: u32 = 5;

/// A client that keeps several conversations, and continues one at a time.
pub struct Client {
    rng: fastrand::Rng,
    conversations: Vec<Vec<String>>,
}

/// The cached tokens that were predicted, those that were reported, and all tokens of the prompt.
type Counts = [u64; 3];

impl Client {
    pub fn new(seed: u64) -> Self {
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
    pub async fn ask(&mut self, address: SocketAddr) -> (String, Value, bool) {
        let ((at, body), id) = (self.next(), format!("{:x}", self.rng.u64(..)));
        let mut reply = client::send(address, client::post(&body, &[("x-request-id", &id)])).await.json();
        self.conversations[at].push(reply["choices"][0]["message"]["content"].as_str().unwrap().into());
        (id, reply["usage"].take(), self.conversations[at].len() > 3)
    }
}

pub fn words(rng: &mut fastrand::Rng, count: usize) -> String {
    (0..count).map(|_| WORDS[rng.usize(..WORDS.len())]).collect::<Vec<_>>().join(" ")
}

pub fn cached(usage: &Value) -> u64 {
    usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0)
}

/// Each client sends so many requests, all through the gateway but for the first `bypassing` clients. Returns the error.
pub async fn error(
    gateway: &Gateway,
    server: SocketAddr,
    clients: &mut [Client],
    requests: usize,
    bypassing: usize,
) -> f64 {
    let replies = RefCell::new(Vec::new());
    let converse = async |(number, client): (usize, &mut Client)| {
        for _ in 0..requests {
            let reply = client.ask(if number < bypassing { server } else { gateway.listen }).await;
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
