//! The load on a rank: that of tracked requests, that which waiting ones will add, and that of other senders.

use derive_more::{AddAssign, SubAssign};

use crate::base::{Bytes, Millis, Tokens};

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
