//! The prompts that the picker knows only by their tags: those from before its start, and from replicas that share nothing.

use foldhash::HashMap;

use super::mirror::Anchor;
use crate::Prompt;

const MAX_MARKS: usize = 500_000;

/// By the hash of a block of text, where it is anchored on each endpoint.
#[derive(Debug)]
pub(crate) struct Marks<Id>(HashMap<u64, Vec<(Id, Anchor)>>);

impl<Id> Default for Marks<Id> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<Id: Copy + Ord> Marks<Id> {
    pub fn insert(&mut self, hash: u64, endpoint: Id, anchor: Anchor) {
        if self.0.len() < MAX_MARKS {
            let anchors = self.0.entry(hash).or_default();
            anchors.retain(|&(other, _)| other != endpoint);
            anchors.reserve_exact(1);
            anchors.push((endpoint, anchor));
        }
    }

    /// Every mark of the prompt, in order of endpoint.
    pub fn of(&self, prompt: &Prompt) -> Vec<(Id, Anchor)> {
        if self.0.is_empty() {
            return Vec::new();
        }
        let marks = prompt.blocks().iter().filter_map(|block| Some((block, self.0.get(&block.hash)?)));
        let found = marks.flat_map(|(block, anchors)| anchors.iter().filter(|(_, anchor)| anchor.bytes == block.end));
        let mut found: Vec<_> = found.copied().collect();
        found.sort_by_key(|&(endpoint, _)| endpoint);
        found
    }

    pub fn retain(&mut self, is_live: impl Fn(Id, &Anchor) -> bool) {
        self.0.retain(|_, anchors| {
            anchors.retain(|(endpoint, anchor)| is_live(*endpoint, anchor));
            !anchors.is_empty()
        });
        self.0.shrink_to(2 * self.0.len());
    }
}
