//! The idle conversations whose cache one rank should keep.

use crate::base::{Bytes, Moment};

/// More than fit in a cache, since small prompts are not tracked.
const MAX_RESIDENTS: usize = 512;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Resident {
    pub anchor: u64,
    /// What it does not share with others.
    pub bytes: Bytes,
    pub priority: i32,
    pub live_until: Moment,
}

#[derive(Debug, Default)]
pub(crate) struct Residents(Vec<Resident>);

impl Residents {
    /// The size of those that are live, and that a request of this priority must respect, but for the request's `own`.
    pub fn live_bytes(&self, priority: i32, own: Option<u64>, now: Moment) -> Bytes {
        let counts = |it: &&Resident| now < it.live_until && it.priority >= priority && Some(it.anchor) != own;
        self.0.iter().filter(counts).map(|resident| resident.bytes).sum()
    }

    pub fn add(&mut self, resident: Resident, now: Moment) {
        self.0.retain(|resident| now < resident.live_until);
        if now < resident.live_until && self.0.len() < MAX_RESIDENTS {
            self.0.push(resident);
        }
    }

    pub fn remove(&mut self, anchor: u64) {
        self.0.retain(|resident| resident.anchor != anchor);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
