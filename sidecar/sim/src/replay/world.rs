//! What a run holds beyond its [`Setup`]: how servers and clients behave, and what happens to the pool.

use std::time::Duration;

use usher_picker::RemotePrefill;

use super::setup::Setup;
use crate::{Fault, Page, Server};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct World {
    pub servers: Vec<Server>,
    /// A pod whose first change is to join is not in the pool until then.
    pub changes: Vec<Change>,
    pub habits: Habits,
    /// Whether Envoy runs without the filter, and so balances by least request among two random pods.
    pub plain: bool,
    /// It matters if a server prefills for others.
    pub remote_prefill: RemotePrefill,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Change {
    pub at: Duration,
    pub pod: usize,
    pub kind: ChangeKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChangeKind {
    Join,
    /// The pod finishes the requests that it has.
    Leave,
    Break(Fault),
    Mend,
    Page(Page),
    /// The pod becomes this many times as fast.
    Speed(f64),
}

/// How all clients behave.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Habits {
    /// How long a client waits for a whole response.
    pub timeout: Option<Duration>,
    /// How often it tries again after a timeout, a 429 or a 5xx, as OpenAI's clients do.
    pub retries: u32,
    /// The share of requests that any server answers with 500.
    pub poison: f64,
}

impl World {
    /// Servers that differ only in their hardware, and never fail.
    pub fn calm(setup: &Setup) -> Self {
        Self { servers: setup.pods.iter().map(|&hardware| hardware.into()).collect(), ..Self::default() }
    }

    pub fn is_member_at_first(&self, pod: usize) -> bool {
        let first = self.changes.iter().filter(|change| change.pod == pod).min_by_key(|change| change.at);
        first.is_none_or(|change| change.kind != ChangeKind::Join)
    }
}
