//! Notices when the queue is longer than its clients' patience.
//!
//! First come, first served then serves nobody: each request reaches an engine just before its client gives up, and the
//! work is lost. While that lasts the newest go first, so that as many succeed as the pool can serve.
//! Each flow has its own clients, and so its own order.

use foldhash::HashMap;

use super::waiters::{FlowId, MAX_FLOWS};
use crate::base::{MIN_PATIENCE, Mean, Millis, Moment};

/// The share of recent requests whose clients must have given up after a wait in the queue.
const THRESHOLD: f64 = 0.1;
const FEWEST: u32 = 3;
/// A client has not left because of the queue unless this share of its time went there.
const MIN_QUEUED_SHARE: f64 = 0.1;
/// The order stays turned for so many times the patience of the last client that left.
const LASTS: f64 = 2.0;
/// A client's timeout is remembered for so many times its length.
const REMEMBERED: f64 = 30.0;
/// Meanwhile a request is put back for the sake of others by no more than this share of that timeout.
const BEARABLE_SHARE: f64 = 0.25;

#[derive(Debug, Default)]
pub(crate) struct Impatience(HashMap<FlowId, Clients>);

#[derive(Debug, Default)]
struct Clients {
    share_left: Mean<32>,
    left: u32,
    newest_first_until: Moment,
    /// How long the last client that left had been there.
    patience: Millis,
    remembered_until: Moment,
}

impl Impatience {
    pub fn note_served(&mut self, flow: FlowId, now: Moment) {
        self.clients(flow, now).share_left.add(0.0, 1.0);
    }

    /// A client has left `after` so long, having `waited` for so much of it in the queue.
    pub fn note_left(&mut self, flow: FlowId, waited: Millis, after: Millis, now: Moment) {
        if after >= MIN_PATIENCE && waited > after * MIN_QUEUED_SHARE {
            let clients = self.clients(flow, now);
            clients.share_left.add(1.0, 1.0);
            clients.patience = after;
            clients.remembered_until = now + after * REMEMBERED;
            clients.left = clients.left.saturating_add(1);
            if clients.left >= FEWEST && clients.share_left.get() >= THRESHOLD {
                clients.newest_first_until = now + after * LASTS;
            }
        }
    }

    /// How long a request may be put back for the sake of others. There is a limit only if a client has given up lately.
    pub fn bearable(&self, flow: FlowId, now: Moment) -> Millis {
        let clients = self.0.get(&flow).filter(|clients| now < clients.remembered_until);
        clients.map_or(Millis(f64::INFINITY), |clients| clients.patience * BEARABLE_SHARE)
    }

    pub fn wants_newest_first(&self, flow: FlowId, now: Moment) -> bool {
        self.0.get(&flow).is_some_and(|clients| now < clients.newest_first_until)
    }

    fn clients(&mut self, flow: FlowId, now: Moment) -> &mut Clients {
        if self.0.len() >= MAX_FLOWS {
            self.0 = self.0.drain().filter(|(_, clients)| now < clients.remembered_until).take(MAX_FLOWS / 2).collect();
        }
        self.0.entry(flow).or_default()
    }
}
