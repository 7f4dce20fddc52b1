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
use usher_harness::{chat, client, until};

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
    pub fn start(gateway: SocketAddr, model: &str) -> Self {
        let (shared, mut clients) = (Arc::<Shared>::default(), JoinSet::new());
        for index in 0..CLIENTS {
            clients.spawn(shared.clone().run(index, gateway, model.into()));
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

    /// Sends no more, waits for what is open, and checks that nothing was lost.
    pub async fn finish(self) {
        self.shared.ended.store(true, Ordering::SeqCst);
        self.clients.join_all().await;
        assert_eq!(*self.shared.lost.lock(), [""; 0]);
    }
}

impl Shared {
    async fn run(self: Arc<Self>, index: usize, gateway: SocketAddr, model: String) {
        let refused = |error: &io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        while !self.ended.load(Ordering::SeqCst) {
            let mut body = chat([format!("{} starts this prompt", fastrand::u64(..))]);
            (body["model"], body["stream"]) = (model.as_str().into(), true.into());
            body["max_tokens"] = fastrand::u32(20..60).into();
            match client::try_send(gateway, client::post(&body, &[])).await {
                Ok(reply) if reply.status == 200 && reply.text().ends_with("data: [DONE]\n\n") => {}
                Err(error) if self.closing.load(Ordering::SeqCst) && error.downcast_ref().is_some_and(refused) => {
                    return;
                }
                other => self.lost.lock().push(format!("{other:?}")),
            }
            self.finished[index].fetch_add(1, Ordering::SeqCst);
        }
    }
}
