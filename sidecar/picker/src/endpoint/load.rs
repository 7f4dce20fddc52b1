//! The load on an endpoint: that of tracked requests, that which waiting ones will add, and that of other senders.

use std::ops::{AddAssign, SubAssign};

use crate::units::{Bytes, Millis, Tokens};

/// What one tracked request puts on its endpoint, or the sum over all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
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
}

impl Load {
    /// The same load once its first token has come.
    pub fn answered(self) -> Self {
        Self { unanswered: 0, unanswered_bytes: Bytes::ZERO, ..self }
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.context += other.context;
        self.opaque += other.opaque;
        self.output += other.output;
        self.unanswered += other.unanswered;
        self.unanswered_bytes += other.unanswered_bytes;
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, other: Self) {
        self.requests -= other.requests;
        self.context -= other.context;
        self.opaque -= other.opaque;
        self.output -= other.output;
        self.unanswered -= other.unanswered;
        self.unanswered_bytes -= other.unanswered_bytes;
    }
}

/// What waiting requests mean to put on an endpoint, as seen by the requests behind them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reservation {
    pub requests: u32,
    pub prefill: Millis,
    pub kv_tokens: Tokens,
}

impl AddAssign for Reservation {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.prefill += other.prefill;
        self.kv_tokens += other.kv_tokens;
    }
}

/// What an endpoint's metrics show beyond the tracked requests.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ExternalLoad {
    pub requests: f64,
    /// Negative if the picker overestimates its own requests.
    pub kv_tokens: Tokens,
}
