//! The load on a rank: that of tracked requests, that which waiting ones will add, and that of other senders.

use derive_more::{AddAssign, SubAssign};

use crate::base::{Bytes, Millis, Moment, Tokens};

/// What one tracked request puts on its rank, or the sum over all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, AddAssign, SubAssign)]
pub(crate) struct Load {
    pub requests: u32,
    /// The size of the prompts, with a shared prefix counted each time.
    pub context: Bytes,
    /// The part of `context` that is not in the prefix index.
    pub opaque: Bytes,
    pub output: Tokens,
    /// The requests that have no first token yet, and the uncached part of their prompts.
    pub unanswered: u32,
    pub unanswered_bytes: Bytes,
    /// The part of those that belongs to prompts longer than any that was served, which the engine may yet reject.
    pub doubtful_bytes: Bytes,
}

impl Load {
    /// The same load once its first token has come.
    pub fn answered(self) -> Self {
        Self { unanswered: 0, unanswered_bytes: Bytes::ZERO, doubtful_bytes: Bytes::ZERO, ..self }
    }
}

/// What waiting requests mean to put on a rank, as seen by the requests behind them.
#[derive(Clone, Copy, Debug, Default, AddAssign)]
pub(crate) struct Reservation {
    pub requests: u32,
    pub prefill: Millis,
    pub kv_tokens: Tokens,
}

/// What a rank's metrics show beyond the tracked requests.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ExternalLoad {
    pub requests: f64,
    /// Negative if the picker overestimates its own requests.
    pub kv_tokens: Tokens,
}

/// The requests on a rank and their context, averaged over time.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AverageLoad {
    pub requests: f64,
    pub context_bytes: f64,
    /// The context in bytes, summed over each millisecond so far. Two readings give its mean between them.
    pub context_seen: f64,
    as_of: Moment,
}

impl AverageLoad {
    /// The average now, if the load has been as it is since the last one was taken. It remembers about `span`.
    pub fn at(&self, load: &Load, span: Millis, now: Moment) -> Self {
        let passed = now.ms_since(self.as_of);
        let share = passed / (passed + span.max(Millis(1.0)));
        Self {
            requests: self.requests + (f64::from(load.requests) - self.requests) * share,
            context_bytes: self.context_bytes + (load.context.0 as f64 - self.context_bytes) * share,
            context_seen: self.context_seen + load.context.0 as f64 * passed.0,
            as_of: now,
        }
    }
}
