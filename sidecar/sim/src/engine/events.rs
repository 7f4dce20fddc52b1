//! What an engine says of its caches.

use usher_picker::cache::{CacheEvent, Store, Tier};

use super::cache::Cache;
use crate::Content;

/// Each event, with the job that made the blocks of a store. Whoever knows its session id fills that in.
#[derive(Debug, Default)]
pub struct Events(pub Vec<(Option<u64>, CacheEvent)>);

impl Events {
    pub fn note_removals(&mut self, cache: &mut Cache, tier: Tier) {
        if let Some(hashes) = cache.removed.as_mut().filter(|removed| !removed.is_empty()).map(std::mem::take) {
            self.0.push((None, CacheEvent::Removed { hashes, tier, group: 0 }));
        }
    }

    /// Only whole blocks are told of, from the first that was not `found`.
    pub fn note_store(&mut self, job: u64, prompt: &Content, found: u32, tier: Tier) {
        let block_tokens = prompt.block_tokens();
        let whole = prompt.blocks().take_while(|&(_, tokens)| tokens == block_tokens).map(|(hash, _)| hash);
        let found = (found / block_tokens) as usize;
        let mut rest = whole.skip(found.saturating_sub(1));
        let parent = (found > 0).then(|| rest.next()).flatten();
        let store = Store { hashes: rest.collect(), parent, block_tokens, tier, ..Store::default() };
        if !store.hashes.is_empty() {
            self.0.push(((tier == Tier::Gpu).then_some(job), CacheEvent::Stored(store)));
        }
    }
}
