//! What events do to a mirror.

use super::{Anchor, Mirror, hash_at, spread};
use crate::cache::{
    event::{Store, Tier},
    segment::{MAX_BLOCKS, MAX_SEGMENTS, Position, Segment, SegmentId, Slot},
};

/// About 100 MB. An engine that claims more is not believed.
const MAX_SLOTS: usize = 4 << 20;
const MAX_BLOCK_TOKENS: u32 = 1 << 16;
/// The most blocks that a lower tier keeps under one hash.
const MAX_CHUNK: u32 = 64;
/// A prompt whose last segment has gone is still found in the earlier ones, until so many more have gone.
const KEPT_VACANT: usize = 256;

impl Mirror {
    pub fn forget(&mut self) {
        let serial = self.last_serial.wrapping_add(1);
        *self = Self { first_serial: serial, last_serial: serial, ..Self::default() };
    }

    /// Returns the last block, if the store is of those that form chains. If its parent is unknown, the chain is taken to
    /// end after `likely_tokens`.
    pub fn store(&mut self, store: &Store, likely_tokens: u32) -> Option<Position> {
        if store.tier != Tier::Gpu {
            self.set_lower(&store.hashes, store.tier, store.group.index, true);
        } else if let Some(window) = store.group.window {
            self.window_groups |= bit(store.group.index);
            self.window = self.window.max(window);
            self.edit_each(&store.hashes, |slot| slot.windows |= bit(store.group.index));
        } else if store.block_tokens == 1 {
            let sampled = self.sample(store);
            return self.store(&sampled, likely_tokens).or_else(|| self.find(sampled.parent?));
        } else if (1..=MAX_BLOCK_TOKENS).contains(&store.block_tokens)
            && *self.main_group.get_or_insert(store.group.index) == store.group.index
        {
            let is_full = self.by_hash.len() + store.hashes.len() > MAX_SLOTS
                || self.segments.len() + store.hashes.len() > MAX_SEGMENTS;
            if is_full || ![0, store.block_tokens].contains(&self.block_tokens) {
                self.forget();
                return None;
            }
            self.block_tokens = store.block_tokens;
            return self.extend_chain(store, likely_tokens);
        }
        None
    }

    pub fn remove(&mut self, hashes: &[u64], tier: Tier, group: u8) {
        if tier != Tier::Gpu {
            self.set_lower(hashes, tier, group, false);
        } else if self.window_groups & bit(group) != 0 {
            self.edit_each(hashes, |slot| slot.windows &= !bit(group));
        } else if self.main_group == Some(group) {
            self.edit_each(hashes, |slot| slot.copies = slot.copies.saturating_sub(1));
            if !self.tails.is_empty() {
                hashes.iter().for_each(|hash| _ = self.tails.remove(hash));
            }
        }
        // A table that is cluttered with the marks of removed entries doubles itself, although it holds no more.
        if self.by_hash.capacity() > 3 * self.by_hash.len() + MAX_BLOCKS {
            self.by_hash.shrink_to_fit(|&at| spread(hash_at(&self.segments, at)));
        }
    }

    pub fn clear(&mut self, all_tiers: bool) {
        self.tails.clear();
        let lower = |slot: &Slot| Slot { copies: 0, windows: 0, ..*slot };
        for number in 0..self.segments.len() {
            for offset in (0..self.segments[number].slots.len()).rev() {
                let clear = |slot: &mut Slot| {
                    *slot = if all_tiers { Slot { hash: slot.hash, ..Slot::default() } } else { lower(slot) }
                };
                self.edit(Position::new(number, offset), clear);
            }
        }
    }

    /// The engine has counted so many `tokens` in the anchor's prompt, and found some `cached`. Returns the anchor anew if
    /// its depth was only estimated.
    pub fn correct(&mut self, anchor: Anchor, tokens: u32, cached: Option<u32>) -> Option<Anchor> {
        let segment = self.get(anchor.segment).filter(|segment| !segment.is_exact && segment.parent.is_none())?;
        let blocks = tokens.min(1 << 30) / self.block_tokens;
        let depth = match cached {
            // Another request may have stored a further part first.
            Some(cached) => {
                (cached / self.block_tokens).clamp(blocks.saturating_sub(segment.slots.len() as u32), blocks)
            }
            None => (segment.depth + blocks).checked_sub(anchor.tokens / self.block_tokens)?,
        };
        let segment = &mut self.segments[anchor.segment.number as usize];
        (segment.depth, segment.is_exact) = (depth, true);
        Some(Anchor { tokens: blocks * self.block_tokens, ..anchor })
    }

    fn extend_chain(&mut self, store: &Store, likely_tokens: u32) -> Option<Position> {
        let mut last = store.parent.and_then(|parent| self.find(parent));
        // A request may ask for its whole prompt to be reported, which makes no copies. A hybrid model does make them.
        let is_held = |at: Position| self.segments[at.segment()].slots[at.offset()].copies > 0;
        let found = self.find_all(&store.hashes);
        let is_report = found.len() > 1 && self.window_groups == 0 && found[0].is_some_and(is_held);
        for (&hash, known) in store.hashes.iter().zip(found) {
            let at = match (known, last) {
                (Some(known), Some(parent)) if known.offset() == 0 && self.is_after(known, parent) => {
                    self.segments[known.segment()].parent = Some(self.id(parent.segment()));
                    known
                }
                (Some(known), _) => known,
                (None, Some(parent)) => self.append(hash, parent),
                (None, None) => {
                    let unseen =
                        (likely_tokens.min(1 << 30) / self.block_tokens).saturating_sub(store.hashes.len() as u32);
                    let number = self.open_segment(None, store.parent.map_or(0, |_| unseen), store.parent.is_none());
                    self.push(number, hash)
                }
            };
            self.edit(at, |slot| {
                slot.copies = if is_report { slot.copies.max(1) } else { slot.copies.saturating_add(1) }
            });
            last = Some(at);
        }
        if let Some(at) = last.filter(|_| store.hashes.len() > 1) {
            // Leave room for a response.
            let slots = &mut self.segments[at.segment()].slots;
            slots.shrink_to(slots.len() + slots.len() / 8);
        }
        last.filter(|_| !store.hashes.is_empty())
    }

    fn is_after(&self, block: Position, parent: Position) -> bool {
        self.segments[block.segment()].depth == self.segments[parent.segment()].depth + parent.offset() as u32 + 1
    }

    fn append(&mut self, hash: u64, parent: Position) -> Position {
        let segment = &self.segments[parent.segment()];
        let next = parent.offset() + 1;
        let number = if next == segment.slots.len() && next < MAX_BLOCKS && !segment.is_closed {
            parent.segment()
        } else {
            let depth = (segment.depth + next as u32).min(u32::MAX / self.block_tokens - MAX_BLOCKS as u32);
            self.open_segment(Some(self.id(parent.segment())), depth, segment.is_exact)
        };
        self.push(number, hash)
    }

    fn open_segment(&mut self, parent: Option<SegmentId>, depth: u32, is_exact: bool) -> usize {
        self.last_serial = self.last_serial.wrapping_add(1);
        let segment = Segment::new(self.last_serial, parent, depth, is_exact);
        let has_spare = self.vacant.len() > KEPT_VACANT;
        let number = self.vacant.pop_front_if(|_| has_spare).map_or(self.segments.len(), |number| number as usize);
        self.segments.resize_with(self.segments.len().max(number + 1), Segment::default);
        self.segments[number] = segment;
        number
    }

    fn push(&mut self, number: usize, hash: u64) -> Position {
        let slots = &mut self.segments[number].slots;
        slots.push(Slot { hash, ..Slot::default() });
        let at = Position::new(number, slots.len() - 1);
        self.by_hash.insert_unique(spread(hash), at, |&at| spread(hash_at(&self.segments, at)));
        at
    }

    fn set_lower(&mut self, hashes: &[u64], tier: Tier, group: u8, is_stored: bool) {
        for &hash in hashes {
            let Some(last) = self.find(hash).filter(|_| self.window_groups & bit(group) == 0) else { continue };
            let segment = &self.segments[last.segment()];
            if is_stored && segment.is_exact {
                // Chunks end at multiples of their size.
                self.chunk = gcd(self.chunk, segment.depth + last.offset() as u32 + 1);
            }
            let mut next = Some(last);
            for _ in 0..self.chunk.clamp(1, MAX_CHUNK) {
                let Some(at) = next else { break };
                next = self.before(at);
                self.edit(at, |slot| *if tier == Tier::Cpu { &mut slot.in_cpu } else { &mut slot.on_disk } = is_stored);
                next = next.filter(|at| at.offset() < self.segments[at.segment()].slots.len());
            }
        }
    }

    fn before(&self, at: Position) -> Option<Position> {
        let segment = &self.segments[at.segment()];
        let Some(offset) = at.offset().checked_sub(1) else {
            let (id, parent) = segment.parent.and_then(|id| Some((id, self.get(id)?)))?;
            let offset = segment.depth.checked_sub(parent.depth + 1)? as usize;
            return (offset < parent.slots.len()).then(|| Position::new(id.number as usize, offset));
        };
        Some(Position::new(at.segment(), offset))
    }

    fn edit_each(&mut self, hashes: &[u64], edit: impl Fn(&mut Slot)) {
        self.find_all(hashes).into_iter().flatten().for_each(|at| self.edit(at, &edit));
    }

    /// In a large pool each search waits for memory. With no other work between them, the CPU waits for several at once.
    fn find_all(&self, hashes: &[u64]) -> Vec<Option<Position>> {
        hashes.iter().map(|&hash| self.find(hash)).collect()
    }

    /// Blocks that are in no tier go from the end of their segment, and a segment goes with its last.
    fn edit(&mut self, at: Position, edit: impl FnOnce(&mut Slot)) {
        let segment = &mut self.segments[at.segment()];
        if at.offset() >= segment.slots.len() {
            return;
        }
        segment.edit(at.offset(), edit);
        while let Some(slot) = segment.slots.pop_if(|slot| !slot.is_within(Tier::Disk)) {
            let gone = Position::new(at.segment(), segment.slots.len());
            if let Ok(entry) = self.by_hash.find_entry(spread(slot.hash), |&other| other == gone) {
                entry.remove();
            }
            segment.is_closed = true;
        }
        if segment.slots.is_empty() {
            segment.slots = Vec::new();
            self.vacant.push_back(at.segment() as u32);
        } else if segment.slots.len() < segment.slots.capacity() / 4 {
            segment.slots.shrink_to_fit();
        }
    }
}

/// No bit for a group past the eighth.
fn bit(group: u8) -> u8 {
    1u8.checked_shl(group.into()).unwrap_or(0)
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}
