//! Stands in for blocks of one token, which would take sixteen times the memory, by every sixteenth of them.
//!
//! A block's hash covers all that is before it, and a cache loses tails first. So one block speaks for those before it.
//! A chain that branches off at a block which was passed over has no known parent.

use super::Mirror;
use crate::cache::{event::Store, segment::MAX_SEGMENTS};

const STRIDE: u32 = 16;

impl Mirror {
    pub(super) fn sample(&mut self, store: &Store) -> Store {
        let tail = store.parent.and_then(|parent| self.tails.get(&parent).copied());
        let (parent, mut passed) = tail.unwrap_or((store.parent, 0));
        let mut hashes = Vec::with_capacity(store.hashes.len() / STRIDE as usize + 1);
        for &hash in &store.hashes {
            passed += 1;
            // What comes back from a lower tier keeps the blocks by which it is known.
            if passed == STRIDE || (self.has_lower_tier() && self.find(hash).is_some()) {
                hashes.push(hash);
                passed = 0;
            }
        }
        if let Some(&last) = store.hashes.last().filter(|_| passed > 0 && self.tails.len() < MAX_SEGMENTS) {
            self.tails.insert(last, (hashes.last().copied().or(parent), passed));
        }
        Store { hashes, parent, block_tokens: STRIDE, session: None, ..*store }
    }
}
