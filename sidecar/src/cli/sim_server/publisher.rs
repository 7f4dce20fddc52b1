//! Publishes one rank's KV events, and replays the last of them on request.

use std::{collections::VecDeque, convert::Infallible, net::IpAddr, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::broadcast::{self, error::RecvError},
    task::JoinSet,
};
use usher_kv_events::zmtp;

use crate::base::zeromq::Socket;

/// As in vLLM.
const REPLAYED: usize = 10_000;

#[derive(Debug)]
pub struct Publisher {
    live: TcpListener,
    replays: TcpListener,
    log: Arc<Log>,
}

#[derive(Debug)]
struct Log {
    /// Each batch with its number, oldest first.
    recent: Mutex<VecDeque<(u64, Bytes)>>,
    fresh: broadcast::Sender<(u64, Bytes)>,
}

impl Publisher {
    pub async fn bind(ip: IpAddr) -> std::io::Result<Self> {
        let log = Arc::new(Log { recent: Mutex::default(), fresh: broadcast::Sender::new(1024) });
        Ok(Self { live: TcpListener::bind((ip, 0)).await?, replays: TcpListener::bind((ip, 0)).await?, log })
    }

    /// Its entry in `/kv_event_sources`.
    pub fn source(&self) -> Value {
        let [endpoint, replay] =
            [&self.live, &self.replays].map(|it| it.local_addr().ok().map(|at| format!("tcp://{at}")));
        json!({"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": endpoint, "replay_endpoint": replay})
    }

    pub fn publish(&self, payload: Bytes) {
        let mut recent = self.log.recent.lock();
        let number = recent.back().map_or(0, |(last, _)| last + 1);
        if recent.len() == REPLAYED {
            recent.pop_front();
        }
        recent.push_back((number, payload.clone()));
        let _ = self.log.fresh.send((number, payload));
    }

    pub async fn serve(&self) -> Infallible {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                Ok((stream, _)) = self.live.accept() => drop(connections.spawn(self.log.clone().feed(stream))),
                Ok((stream, _)) = self.replays.accept() => drop(connections.spawn(self.log.clone().replay(stream))),
                Some(_) = connections.join_next() => {}
                else => {}
            }
        }
    }
}

impl Log {
    /// A subscriber that falls behind loses batches.
    async fn feed(self: Arc<Self>, stream: TcpStream) -> anyhow::Result<()> {
        let mut fresh = self.fresh.subscribe();
        let mut socket = Socket::open(stream, "PUB").await?;
        loop {
            match fresh.recv().await {
                Ok((number, payload)) => socket.send(&zmtp::message(&[&[], &number.to_be_bytes(), &payload])).await?,
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return Ok(()),
            }
        }
    }

    async fn replay(self: Arc<Self>, stream: TcpStream) -> anyhow::Result<()> {
        let mut socket = Socket::open(stream, "ROUTER").await?;
        loop {
            let request = socket.receive().await?;
            let Some(first) = request.frames.last().and_then(|&number| number.try_into().ok()).map(u64::from_be_bytes)
            else {
                continue;
            };
            let batches: Vec<_> = self.recent.lock().iter().filter(|&&(number, _)| number >= first).cloned().collect();
            for (number, payload) in batches.into_iter().chain([(u64::MAX, Bytes::new())]) {
                socket.send(&zmtp::message(&[&[], &[], &number.to_be_bytes(), &payload])).await?;
            }
        }
    }
}
