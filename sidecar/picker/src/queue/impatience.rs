//! Notices when the queue is longer than its clients' patience.
//!
//! First come, first served then serves nobody: each request reaches an engine just before its client gives up, and the
//! work is lost. While that lasts the newest go first, so that as many succeed as the pool can serve.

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
pub(crate) struct Impatience {
    share: Mean<32>,
    count: u32,
    until: Moment,
    /// How long the last client that left had been there, and until when that is remembered.
    patience: Option<(Millis, Moment)>,
}

impl Impatience {
    pub fn note_served(&mut self) {
        self.share.add(0.0, 1.0);
    }

    /// A client has left `after` so long, having `waited` for so much of it in the queue.
    pub fn note_left(&mut self, waited: Millis, after: Millis, now: Moment) {
        if after >= MIN_PATIENCE && waited > after * MIN_QUEUED_SHARE {
            self.share.add(1.0, 1.0);
            self.patience = Some((after, now + after * REMEMBERED));
            self.count = self.count.saturating_add(1);
            if self.count >= FEWEST && self.share.get() >= THRESHOLD {
                self.until = now + after * LASTS;
            }
        }
    }

    /// How long a request may be put back for the sake of others. There is a limit only if a client has given up lately.
    pub fn bearable(&self, now: Moment) -> Millis {
        let patience = self.patience.filter(|&(_, until)| now < until);
        patience.map_or(Millis(f64::INFINITY), |(patience, _)| patience * BEARABLE_SHARE)
    }

    pub fn wants_newest_first(&self, now: Moment) -> bool {
        now < self.until
    }
}
