//! The requests whose cache is on its way to an engine or from it.

use std::collections::BTreeMap;

use super::cache::Lease;

/// Which part of a job an engine does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// It computes the prompt, and keeps the blocks until they are fetched.
    Prefill,
    /// It takes room for the prompt, and waits for another engine's blocks.
    Decode,
}

#[derive(Debug)]
pub(super) struct Transfers<S> {
    /// Of the jobs that have not reached their transfer.
    pub parts: BTreeMap<u64, Part>,
    pub outgoing: BTreeMap<u64, Lease>,
    pub incoming: BTreeMap<u64, S>,
    /// The incoming ones that have not been asked for, each with the tokens that it lacks.
    pub wanted: Vec<(u64, u32)>,
}

impl<S> Default for Transfers<S> {
    fn default() -> Self {
        Self { parts: BTreeMap::new(), outgoing: BTreeMap::new(), incoming: BTreeMap::new(), wanted: Vec::new() }
    }
}
