//! Clients that stream without a pause, and remember every reply that was not whole.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::task::JoinSet;
use usher::Client;
use usher_harness::{
    chat,
    client::{self, CHAT},
    until,
    wait::PATIENCE,
};

const CLIENTS: usize = 8;

pub struct Load {
    shared: Arc<Shared>,
    clients: JoinSet<()>,
}

#[derive(Default)]
struct Shared {
    finished: [AtomicU64; CLIENTS],
    lost: Mutex<Vec<String>>,
    /// The gateway is stopping, so a refused connection ends a client.
    closing: AtomicBool,
    ended: AtomicBool,
}

impl Load {
    /// Each request has a connection of its own.
    pub fn start(gateway: SocketAddr, model: &str) -> Self {
        Self::new(gateway, model, 0)
    }

    /// Half of the clients keep their connections.
    #[allow(dead_code, reason = "only a Service can hand a kept connection's client to another gateway")]
    pub fn with_kept_connections(gateway: SocketAddr, model: &str) -> Self {
        Self::new(gateway, model, CLIENTS / 2)
    }

    fn new(gateway: SocketAddr, model: &str, keeping: usize) -> Self {
        let (shared, mut clients) = (Arc::<Shared>::default(), JoinSet::new());
        for index in 0..CLIENTS {
            clients.spawn(shared.clone().run(
                index,
                gateway,
                model.into(),
                (index < keeping).then(|| Client::plain().with_deadline(*PATIENCE)),
            ));
        }
        Self { shared, clients }
    }

    /// Waits until every request that is open now has ended.
    pub async fn turn_over(&self) {
        let counts = || self.shared.finished.each_ref().map(|count| count.load(Ordering::SeqCst));
        let before = counts();
        until("each client to finish", async || counts().iter().zip(before).all(|(&now, then)| now > then)).await;
        assert_eq!(*self.shared.lost.lock(), [""; 0]);
    }

    pub fn expect_refusals(&self) {
        self.shared.closing.store(true, Ordering::SeqCst);
    }

    /// Sends no more, waits for what is open, and checks that nothing was lost. Returns how many were served.
    pub async fn finish(self) -> u64 {
        self.shared.ended.store(true, Ordering::SeqCst);
        self.clients.join_all().await;
        assert_eq!(*self.shared.lost.lock(), [""; 0]);
        self.shared.finished.iter().map(|count| count.load(Ordering::SeqCst)).sum()
    }
}

impl Shared {
    async fn run(self: Arc<Self>, index: usize, gateway: SocketAddr, model: String, keeper: Option<Client>) {
        let refused = |error: &io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        while !self.ended.load(Ordering::SeqCst) {
            let mut body = chat([format!("{} starts this prompt", fastrand::u64(..))]);
            (body["model"], body["stream"]) = (model.as_str().into(), true.into());
            body["max_tokens"] = fastrand::u32(20..60).into();
            let reply = match &keeper {
                Some(keeper) => keeper
                    .post(&format!("http://{gateway}{CHAT}"), body.to_string())
                    .await
                    .map_err(|error| format!("{error:#}").into()),
                None => client::try_send(gateway, client::post(&body, &[])).await.map(|reply| reply.text().into()),
            };
            match reply {
                Ok(text) if text.ends_with(b"data: [DONE]\n\n") => {}
                Err(error) if self.closing.load(Ordering::SeqCst) && error.downcast_ref().is_some_and(refused) => {
                    return;
                }
                other => self.lost.lock().push(format!("{other:?}")),
            }
            self.finished[index].fetch_add(1, Ordering::SeqCst);
        }
    }
}
