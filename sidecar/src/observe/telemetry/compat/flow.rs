//! What is counted for each model, alias and priority.

use std::collections::BTreeMap;

use crate::observe::telemetry::{
    figures::Figures,
    histogram::{BYTES, Histogram},
};

/// The ended requests of one model, alias and priority.
#[derive(Clone, Debug)]
pub struct Flow {
    pub figures: Figures,
    /// Those that were not refused.
    pub scheduled: u64,
    pub request_bytes: Histogram,
    pub response_bytes: Histogram,
    /// By `error_code`.
    pub errors: BTreeMap<&'static str, u64>,
    /// By `outcome`.
    pub waits: BTreeMap<&'static str, Histogram>,
}

/// The open requests of one model, alias and priority.
#[derive(Clone, Copy, Debug, Default)]
pub struct Open {
    pub running: u32,
    pub queued: u32,
    pub queued_bytes: u64,
}

impl Default for Flow {
    fn default() -> Self {
        Self {
            figures: Figures::default(),
            scheduled: 0,
            request_bytes: Histogram::new(BYTES),
            response_bytes: Histogram::new(BYTES),
            errors: ["ModelServerError", "ResourceExhausted", "ServiceUnavailable"].map(|code| (code, 0)).into(),
            waits: BTreeMap::new(),
        }
    }
}

impl Open {
    pub fn add(&mut self, more: Self) {
        self.running += more.running;
        self.queued += more.queued;
        self.queued_bytes = self.queued_bytes.saturating_add(more.queued_bytes);
    }
}
