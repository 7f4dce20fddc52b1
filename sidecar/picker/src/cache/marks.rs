//! The prompts that the picker knows only by their tags: those from before its start, and from replicas that share nothing.

use std::time::Duration;

use foldhash::HashMap;

use super::mirror::Anchor;
use crate::base::{Moment, Prompt, RankId};

const MAX_MARKS: usize = 500_000;
const PRUNE_PERIOD: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(crate) struct Marks {
    /// By the hash of a block of text, where it is anchored on each rank.
    by_hash: HashMap<u64, Vec<(RankId, Anchor)>>,
    pruned: Moment,
}

impl Marks {
    pub fn insert(&mut self, hash: u64, rank: RankId, anchor: Anchor) {
        if self.by_hash.len() < MAX_MARKS {
            let anchors = self.by_hash.entry(hash).or_default();
            anchors.retain(|&(other, _)| other != rank);
            anchors.reserve_exact(1);
            anchors.push((rank, anchor));
        }
    }

    /// Every mark of the prompt, in order of rank.
    pub fn of(&self, prompt: &Prompt) -> Vec<(RankId, Anchor)> {
        if self.by_hash.is_empty() {
            return Vec::new();
        }
        let marks = prompt.blocks().iter().filter_map(|block| Some((block, self.by_hash.get(&block.hash)?)));
        let found = marks.flat_map(|(block, anchors)| anchors.iter().filter(|(_, anchor)| anchor.bytes == block.end));
        let mut found: Vec<_> = found.copied().collect();
        found.sort_by_key(|&(rank, _)| rank);
        found
    }

    pub fn prune(&mut self, is_live: impl Fn(RankId, &Anchor) -> bool, now: Moment) {
        if now < self.pruned + PRUNE_PERIOD {
            return;
        }
        self.pruned = now;
        self.by_hash.retain(|_, anchors| {
            anchors.retain(|(rank, anchor)| is_live(*rank, anchor));
            !anchors.is_empty()
        });
        self.by_hash.shrink_to(2 * self.by_hash.len());
    }
}
