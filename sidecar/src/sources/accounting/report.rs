//! Usage, summed over some days.

use std::{collections::BTreeMap, sync::Arc};

use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use super::row::{Key, Tally};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dimension {
    Tenant,
    Model,
    Day,
    /// Whether the pool or an overflow did the work
    Service,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// The first day and the last.
    pub since: Date,
    pub until: Date,
    pub rows: Vec<Line>,
    /// Why the report may lack something.
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Line {
    #[serde(flatten)]
    pub tally: Tally,
    #[serde(flatten)]
    pub group: BTreeMap<Dimension, Arc<str>>,
}

/// The lines of a report, in the order of their dimensions.
#[derive(Debug)]
pub(super) struct Sums {
    by: Vec<Dimension>,
    groups: BTreeMap<Vec<Arc<str>>, Tally>,
}

impl Dimension {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tenant => "tenant",
            Self::Model => "model",
            Self::Day => "day",
            Self::Service => "service",
        }
    }

    fn of(self, key: &Key) -> Arc<str> {
        match self {
            Self::Tenant => key.tenant.clone(),
            Self::Model => key.model.clone(),
            Self::Day => key.day.to_string().into(),
            Self::Service => if key.has_overflowed { "overflow" } else { "pool" }.into(),
        }
    }
}

impl Sums {
    pub fn by(by: Vec<Dimension>) -> Self {
        Self { by, groups: BTreeMap::new() }
    }

    pub fn add(&mut self, key: &Key, tally: Tally) {
        *self.groups.entry(self.by.iter().map(|dimension| dimension.of(key)).collect()).or_default() += tally;
    }

    pub fn into_lines(self) -> Vec<Line> {
        self.groups
            .into_iter()
            .map(|(names, tally)| Line { tally, group: self.by.iter().copied().zip(names).collect() })
            .collect()
    }
}
