//! A ZeroMQ publisher of KV events that a test drives, with a socket for replays.

use std::{collections::BTreeMap, net::SocketAddr, ops::Range, sync::Arc};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use usher_kv_events::zmtp;

use crate::{free_address, wait::PATIENCE};

pub struct Publisher {
    pub live: SocketAddr,
    pub replays: SocketAddr,
    /// What a replay gives, by number.
    pub kept: Arc<Mutex<BTreeMap<u64, Vec<u8>>>>,
    /// The places of the messages that each replay leaves out, as ZeroMQ does for a slow reader.
    pub dropped: Arc<Mutex<Range<usize>>>,
    listener: TcpListener,
    subscriber: Option<TcpStream>,
    _replayer: JoinSet<()>,
}

impl Publisher {
    pub async fn bind() -> Self {
        let (live, replays, kept) = (free_address(), free_address(), Arc::<Mutex<BTreeMap<u64, Vec<u8>>>>::default());
        let (listener, mut replayer, batches) =
            (TcpListener::bind(replays).await.unwrap(), JoinSet::new(), kept.clone());
        let dropped = Arc::new(Mutex::new(0..0));
        let left_out = dropped.clone();
        replayer.spawn(async move {
            loop {
                let (mut stream, request) = accept(&listener, "ROUTER").await;
                let first = u64::from_be_bytes(request.try_into().unwrap());
                let answer = |number: u64, payload: &[u8]| zmtp::message(&[&[], &[], &number.to_be_bytes(), payload]);
                let mut found: Vec<_> = batches.lock().range(first..).map(|(&number, it)| answer(number, it)).collect();
                found.push(answer(u64::MAX, &[]));
                let sent = found.into_iter().zip(0..).filter(|(_, place)| !left_out.lock().contains(place));
                let _ = stream.write_all(&Vec::from_iter(sent.flat_map(|(message, _)| message))).await;
                // An engine leaves the connection open.
                let _ = stream.read_u8().await;
            }
        });
        let listener = TcpListener::bind(live).await.unwrap();
        Self { live, replays, kept, dropped, listener, subscriber: None, _replayer: replayer }
    }

    /// Drops the subscriber that there is, and waits for the next.
    pub async fn await_subscriber(&mut self) {
        self.subscriber = None;
        self.subscriber = Some(tokio::time::timeout(*PATIENCE, accept(&self.listener, "PUB")).await.unwrap().0);
    }

    pub async fn publish(&mut self, number: u64, payload: &[u8]) {
        let message = zmtp::message(&[&[], &number.to_be_bytes(), payload]);
        self.subscriber.as_mut().unwrap().write_all(&message).await.unwrap();
    }
}

/// The next connection that sends a message, and that message's last frame.
async fn accept(listener: &TcpListener, socket_type: &str) -> (TcpStream, Vec<u8>) {
    loop {
        let ((mut stream, _), mut bytes) = (listener.accept().await.unwrap(), Vec::new());
        let _ = stream.write_all(&zmtp::opening(socket_type)).await;
        while stream.read_buf(&mut bytes).await.is_ok_and(|read| read > 0) {
            let rest = bytes.get(zmtp::GREETING_BYTES..).unwrap_or_default();
            if let Some(ready) = zmtp::parse(rest).unwrap()
                && let Some(message) = zmtp::parse(&rest[ready.bytes..]).unwrap()
            {
                return (stream, message.frames.last().unwrap().to_vec());
            }
        }
    }
}
