//! The rows in which usage is kept.
//!
//! Each sidecar process adds only to rows of its own, so a row only ever grows. Of two copies the larger is the newer, and
//! a row can be saved, sent and merged any number of times without counting twice.

use std::{collections::BTreeMap, sync::Arc, time::UNIX_EPOCH};

use derive_more::AddAssign;
use jiff::{SignedDuration, civil::Date};
use serde::{Deserialize, Serialize};
use usher_scheduler::budgets::DAY_S;

const FIRST_DAY: Date = Date::constant(1970, 1, 1);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    /// In UTC, the day on which the requests ended.
    pub day: Date,
    /// Each is empty if the requests had none.
    pub tenant: Arc<str>,
    pub model: Arc<str>,
    pub has_overflowed: bool,
    pub sidecar: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, AddAssign, Serialize, Deserialize)]
pub struct Tally {
    pub requests: u64,
    pub input_tokens: u64,
    /// A part of the input.
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rows(pub BTreeMap<Key, Tally>);

impl Rows {
    pub fn merge(&mut self, rows: impl IntoIterator<Item = (Key, Tally)>) {
        for (key, tally) in rows {
            self.0.entry(key).and_modify(|known| *known = tally.max(*known)).or_insert(tally);
        }
    }

    /// Those that `other` lacks, or has an older copy of.
    pub fn newer_than(&self, other: &Self) -> Self {
        let is_newer = |(key, tally): &(&Key, &Tally)| other.0.get(key).is_none_or(|theirs| theirs < tally);
        Self(self.0.iter().filter(is_newer).map(|(key, tally)| (key.clone(), *tally)).collect())
    }

    /// Drops those that `done` has an equal or newer copy of.
    pub fn subtract(&mut self, done: &Self) {
        self.0.retain(|key, tally| done.0.get(key).is_none_or(|done| done < tally));
    }
}

pub fn today() -> Date {
    let days = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / DAY_S;
    FIRST_DAY.saturating_add(SignedDuration::from_hours(24 * days as i64))
}
