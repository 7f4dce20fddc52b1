//! The clients. Each request follows from its number and the seed.

use std::{
    net::SocketAddr,
    ops::Range,
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures::{StreamExt as _, stream};
use tokio::{sync::watch, time::timeout};
use usher_harness::{chat, client};

use super::pod::{self, STREAM_HEADER};

const CLIENTS: usize = 48;

#[derive(Debug)]
pub enum Fate {
    Whole,
    Left,
    /// An error, or a reply that broke off.
    Failed(Failure),
}

#[derive(Debug)]
pub struct Failure {
    /// Its `x-request-id`.
    pub id: String,
    pub lifetime: Range<Instant>,
    pub what: String,
}

/// Sends these requests, and counts on `progress` those that are over.
pub async fn play(seed: u64, serials: Range<u64>, gateways: &[SocketAddr], progress: &watch::Sender<u64>) -> Vec<Fate> {
    let requests = stream::iter(serials).map(|serial| request(seed, serial, gateways)).buffer_unordered(CLIENTS);
    requests.inspect(|_| progress.send_modify(|count| *count += 1)).collect().await
}

async fn request(seed: u64, serial: u64, gateways: &[SocketAddr]) -> Fate {
    let (mut rng, id) = (Rng::with_seed(seed << 32 | serial), format!("chaos-{serial}"));
    // Conversations come and go, so there are always both cached prefixes and new ones.
    let conversation = serial / 10 + rng.u64(..50);
    let turns = (0..rng.u32(1..8)).map(|turn| format!("Turn {turn} of {conversation}. ").repeat(60));
    let (mut body, streamed) = (chat(turns), rng.bool());
    body["stream"] = streamed.into();
    // With these the gateway has nothing to add to the body.
    body["stream_options"] = serde_json::json!({"include_usage": true, "continuous_usage_stats": true});
    body["user"] = id.as_str().into();
    let mut headers = vec![("x-request-id", id.as_str())];
    headers.extend(streamed.then_some((STREAM_HEADER, "1")));

    let (start, gateway) = (Instant::now(), gateways[rng.usize(..gateways.len())]);
    let exchange = client::try_send(gateway, client::post(&body, &headers));
    // Some leave during the pick, some before the headers, and some in the middle of a stream.
    let patience = if rng.u32(..10) == 0 { Duration::from_micros(rng.u64(..20_000)) } else { Duration::MAX };
    let what = match timeout(patience, exchange).await {
        Err(_) => return Fate::Left,
        Ok(Ok(reply)) if reply.status == 200 => {
            assert_eq!(reply.text(), pod::events(body.to_string().as_bytes()).collect::<String>(), "{id} was altered");
            return Fate::Whole;
        }
        Ok(Ok(reply)) => format!("{} {}", reply.status, reply.text()),
        Ok(Err(error)) => format!("{error:?}"),
    };
    Fate::Failed(Failure { id, lifetime: start..Instant::now(), what })
}
