//! What is learnt of the conversations with one model: how large they are, and how soon they return.

use super::pauses::{self, Pauses};
use crate::base::{Bytes, Millis, Ratio};

/// A conversation is live while it is likely to return within so many usual pauses, and within this time.
const HORIZON_PAUSES: f64 = 3.0;
const MAX_HORIZON: Millis = Millis(30_000.0);

/// What is known of a conversation when it falls idle. Each kind has pauses of its own.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PauseKind {
    pub has_returned: bool,
    pub called_tool: bool,
}

impl PauseKind {
    fn index(self) -> usize {
        2 * usize::from(self.has_returned) + usize::from(self.called_tool)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Habits {
    pauses: [Pauses; 4],
    live_for: [Millis; 4],
    /// The share of the prompts' bytes that continue a live conversation.
    returning: Ratio<256>,
    size: Ratio<256>,
}

impl Habits {
    pub fn pauses(&mut self, kind: PauseKind) -> &mut Pauses {
        &mut self.pauses[kind.index()]
    }

    /// For how long after its last response a conversation is live.
    pub fn live_for(&self, kind: PauseKind) -> Millis {
        self.live_for[kind.index()]
    }

    /// Works that out anew. Call it once each idle conversation has been noted in its [`Pauses`].
    pub fn settle(&mut self) {
        let horizon = (pauses::median(&self.pauses).unwrap_or_default() * HORIZON_PAUSES).min(MAX_HORIZON);
        self.live_for = self.pauses.each_mut().map(|pauses| pauses.settle(horizon));
    }

    pub fn note_turn(&mut self, size: Bytes, was_live: bool) {
        self.returning.add(if was_live { size.0 as f64 } else { 0.0 }, size.0 as f64);
        self.size.add(size.0 as f64, 1.0);
    }

    pub fn returning_share(&self) -> f64 {
        self.returning.known().unwrap_or(0.0)
    }

    pub fn usual_size(&self) -> Bytes {
        Bytes(self.size.known().unwrap_or(0.0) as u64)
    }
}
