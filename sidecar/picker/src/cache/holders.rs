//! Which servers were lately given which prefixes, so that a pick in a large pool need not search every cache.
//!
//! These are only hints. A prefix may push another out of its slot, and nothing is ever removed.

use crate::base::{Prompt, RankId};

/// About twice what a rank's cache fills with prompts of a usual size.
const SLOTS_PER_RANK: usize = 2048;
/// A follow-up adds so many blocks to the last turn, or fewer, unless it is long enough to be followed as a conversation.
const NEW_BLOCKS: usize = 32;

#[derive(Debug, Default)]
pub(crate) struct Holders {
    /// A power of two of them.
    slots: Vec<Slot>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    /// A part of the hash of the prefix's last block.
    key: u32,
    /// The serial of each server's first rank plus one, latest first, or 0.
    servers: [u32; 3],
}

impl Holders {
    pub fn reserve(&mut self, ranks: usize) {
        let wanted = (ranks * SLOTS_PER_RANK).next_power_of_two();
        if wanted > self.slots.len() {
            let old = std::mem::replace(&mut self.slots, vec![Slot::default(); wanted]);
            for slot in old.into_iter().filter(|slot| slot.servers[0] > 0) {
                self.slots[slot.key as usize % wanted] = slot;
            }
        }
    }

    pub fn insert(&mut self, prompt: &Prompt, server: RankId) {
        let number = (server.serial as u32).wrapping_add(1);
        for hash in doublings(prompt).chain(prompt.blocks().last().map(|block| block.hash)) {
            let place = self.place(hash);
            let Some(slot) = self.slots.get_mut(place) else { return };
            if slot.key != hash as u32 {
                *slot = Slot { key: hash as u32, ..Slot::default() };
            }
            let replaced = slot.servers.iter().position(|&known| known == number).unwrap_or(slot.servers.len() - 1);
            slot.servers[..=replaced].rotate_right(1);
            slot.servers[0] = number;
        }
    }

    /// The servers that may have a part of the prompt, those with the longest first. One may come several times.
    pub fn of(&self, prompt: &Prompt) -> impl Iterator<Item = RankId> {
        let last = prompt.blocks().iter().rev().take(NEW_BLOCKS).map(|block| block.hash);
        let numbers =
            last.chain(doublings(prompt).rev()).filter_map(|hash| self.get(hash)).flat_map(|slot| slot.servers);
        numbers.filter_map(|number| Some(RankId { serial: number.checked_sub(1)?.into(), index: 0 }))
    }

    fn get(&self, hash: u64) -> Option<&Slot> {
        self.slots.get(self.place(hash)).filter(|slot| slot.key == hash as u32)
    }

    fn place(&self, hash: u64) -> usize {
        hash as u32 as usize & self.slots.len().wrapping_sub(1)
    }
}

/// The hashes of the first block, the second, the fourth, and so on.
fn doublings(prompt: &Prompt) -> impl DoubleEndedIterator<Item = u64> {
    let blocks = prompt.blocks();
    (0..usize::BITS - blocks.len().leading_zeros()).map(|power| blocks[(1 << power) - 1].hash)
}
