//! The KV cache: blocks that running requests hold, and blocks that nobody holds, kept until their room is needed.

use foldhash::HashMap;

use crate::Content;

/// The slot that closes the ring of idle blocks. After it comes the one that has been idle longest.
const RING: usize = 0;

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    hash: u64,
    tokens: u32,
    holders: u32,
    older: u32,
    newer: u32,
}

/// The room that one prompt holds.
#[derive(Debug)]
pub struct Lease {
    slots: Vec<u32>,
    /// How much of the prompt was there already.
    pub found_tokens: u32,
}

#[derive(Debug)]
pub struct Cache {
    capacity: u64,
    held: u64,
    idle: u64,
    by_hash: HashMap<u64, u32>,
    slots: Vec<Slot>,
    vacant: Vec<u32>,
    /// The blocks that have gone, if anybody asks.
    pub removed: Option<Vec<u64>>,
}

impl Cache {
    pub fn new(capacity: u64) -> Self {
        Self {
            capacity,
            held: 0,
            idle: 0,
            by_hash: HashMap::default(),
            slots: vec![Slot::default()],
            vacant: vec![],
            removed: None,
        }
    }

    pub fn usage(&self) -> f64 {
        self.held as f64 / self.capacity as f64
    }

    /// Takes room for a prompt and its output so far, unless running requests leave too little.
    pub fn lease(&mut self, prompt: &Content, output_tokens: u32) -> Option<Lease> {
        let mut slots: Vec<u32> = prompt.blocks().map_while(|(hash, _)| self.by_hash.get(&hash).copied()).collect();
        let found = || slots.iter().map(|&slot| &self.slots[slot as usize]);
        let found_tokens = found().map(|slot| slot.tokens).sum();
        let shared: u32 = found().filter(|slot| slot.holders > 0).map(|slot| slot.tokens).sum();
        let held = self.held + u64::from(prompt.tokens().saturating_sub(shared)) + u64::from(output_tokens);
        if held > self.capacity {
            return None;
        }

        self.held = held;
        for &slot in &slots {
            if self.slots[slot as usize].holders == 0 {
                self.unlink(slot);
            }
            self.slots[slot as usize].holders += 1;
        }
        self.evict();
        let found_blocks = slots.len();
        slots.extend(prompt.blocks().skip(found_blocks).map(|(hash, tokens)| self.insert(hash, tokens)));
        Some(Lease { slots, found_tokens })
    }

    /// Takes room for more output, and says so, unless running requests leave too little.
    pub fn grow(&mut self, tokens: u64) -> bool {
        let fits = self.held + tokens <= self.capacity;
        if fits {
            self.held += tokens;
            self.evict();
        }
        fits
    }

    /// Gives back the room of some output.
    pub fn shrink(&mut self, tokens: u32) {
        self.held -= u64::from(tokens);
    }

    /// Gives a prompt's room back, tail first, so that a block is never evicted before those that follow it. The last
    /// `uncomputed` tokens of the prompt were never worked out, so they are not kept.
    pub fn release(&mut self, lease: Lease, mut uncomputed: u32) {
        for index in lease.slots.into_iter().rev() {
            let slot = &mut self.slots[index as usize];
            let tokens = slot.tokens;
            slot.holders -= 1;
            if slot.holders == 0 {
                self.held -= u64::from(tokens);
                if uncomputed > 0 { self.forget(index) } else { self.link(index) }
            }
            uncomputed = uncomputed.saturating_sub(tokens);
        }
    }

    fn evict(&mut self) {
        while self.held + self.idle > self.capacity {
            let oldest = self.slots[RING].newer;
            self.unlink(oldest);
            self.forget(oldest);
        }
    }

    fn insert(&mut self, hash: u64, tokens: u32) -> u32 {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() as u32 - 1
        });
        self.slots[index as usize] = Slot { hash, tokens, holders: 1, ..Slot::default() };
        self.by_hash.insert(hash, index);
        index
    }

    fn forget(&mut self, index: u32) {
        let hash = self.slots[index as usize].hash;
        self.by_hash.remove(&hash);
        self.removed.iter_mut().for_each(|removed| removed.push(hash));
        self.vacant.push(index);
    }

    fn link(&mut self, index: u32) {
        let newest = std::mem::replace(&mut self.slots[RING].older, index);
        self.slots[newest as usize].newer = index;
        let slot = &mut self.slots[index as usize];
        slot.older = newest;
        slot.newer = RING as u32;
        self.idle += u64::from(slot.tokens);
    }

    fn unlink(&mut self, index: u32) {
        let Slot { older, newer, tokens, .. } = self.slots[index as usize];
        self.slots[older as usize].newer = newer;
        self.slots[newer as usize].older = older;
        self.idle -= u64::from(tokens);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prompt(tokens: u32, name: u64) -> Content {
        Content::new(tokens, 10, [], name)
    }

    fn visit(cache: &mut Cache, prompt: &Content) -> u32 {
        let lease = cache.lease(prompt, 0).unwrap();
        let found = lease.found_tokens;
        cache.release(lease, 0);
        found
    }

    #[test]
    fn the_tail_of_the_least_recent_prompt_is_evicted_first() {
        let mut cache = Cache::new(100);
        for (tokens, name) in [(40, 1), (40, 2), (40, 1), (30, 3)] {
            visit(&mut cache, &prompt(tokens, name));
        }
        assert_eq!(visit(&mut cache, &prompt(40, 1)), 40);
        assert_eq!(visit(&mut cache, &prompt(40, 2)), 30);
    }

    #[test]
    fn usage_counts_held_blocks_once_and_idle_ones_not_at_all() {
        let mut cache = Cache::new(100);
        let leases = [(); 2].map(|()| cache.lease(&prompt(60, 1), 10).unwrap());
        assert_eq!(cache.usage(), 0.8);
        assert!(cache.lease(&prompt(20, 2), 1).is_none());
        assert!(cache.grow(20) && !cache.grow(1));
        for lease in leases {
            cache.shrink(20);
            cache.release(lease, 0);
        }
        assert_eq!(cache.usage(), 0.0);
    }

    #[test]
    fn blocks_that_were_never_computed_are_not_kept() {
        let mut cache = Cache::new(100);
        let lease = cache.lease(&prompt(60, 1), 0).unwrap();
        cache.release(lease, 25);
        assert_eq!(visit(&mut cache, &prompt(60, 1)), 30);
    }
}
