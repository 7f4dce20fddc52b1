//! Notices when the queue is longer than its clients' patience.
//!
//! First come, first served then serves nobody: each request reaches an engine just before its client gives up, and the
//! work is lost. While that lasts the newest go first, so that as many succeed as the pool can serve.

use crate::{clock::Moment, stats::Mean, units::Millis};

/// The share of recent requests whose clients must have given up after a wait in the queue.
const THRESHOLD: f64 = 0.1;
const FEWEST: u32 = 3;
/// A client that leaves sooner than this has not run out of patience.
const MIN_PATIENCE: Millis = Millis(250.0);
/// Nor was it the queue's doing, unless this share of its time went there.
const MIN_QUEUED_SHARE: f64 = 0.1;
/// The order stays turned for so many times the patience of the last client that left.
const LASTS: f64 = 2.0;
/// That patience is remembered for so many times itself.
const REMEMBERED: f64 = 30.0;
const BEARABLE_SHARE: f64 = 0.25;

#[derive(Debug)]
pub(crate) struct Impatience {
    share: Mean<32>,
    count: u32,
    until: Moment,
    /// How long the last client that left had been there, and until when that is remembered.
    patience: Option<(Millis, Moment)>,
}

impl Default for Impatience {
    fn default() -> Self {
        Self { share: Mean::assuming(0.0), count: 0, until: Moment::default(), patience: None }
    }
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
