//! A copy of one engine's cache: which blocks it has, in which tiers, and which follows which.
//!
//! Blocks form a tree of [`Segment`]s. Each segment knows how much of its start is stored, so to ask how much of a chain is
//! left takes a step for each branch, and none for each block.

mod changes;
mod sampling;

use std::collections::VecDeque;

use foldhash::HashMap;
use hashbrown::HashTable;

use super::{
    event::Tier,
    segment::{Position, Segment, SegmentId},
};

/// A chain with more branches is taken to be whole before them.
const MAX_BRANCHES: usize = 256;

/// A place in a prompt's text, and the same place among the engine's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Anchor {
    segment: SegmentId,
    pub bytes: u32,
    pub tokens: u32,
    /// Whether the prompt ends there, so that the blocks which follow are of its response.
    is_end: bool,
}

/// For each tier, how many tokens from the start of a prompt are within it.
pub(crate) type Reach = [u32; 3];

#[derive(Debug, Default)]
pub(crate) struct Mirror {
    segments: Vec<Segment>,
    /// The segments without blocks, oldest first. Each still leads to its parent until its number is taken again.
    vacant: VecDeque<u32>,
    by_hash: HashTable<Position>,
    /// The serials from `first_serial` on are of segments that were made since the mirror was last forgotten.
    last_serial: u32,
    first_serial: u32,
    block_tokens: u32,
    /// The group whose blocks form the chains, the groups that have a window, and the widest of those in tokens.
    main_group: Option<u8>,
    window_groups: u8,
    window: u32,
    /// A lower tier may keep chunks of so many blocks, each named by its last. 0 until one is seen.
    chunk: u32,
    /// Where blocks are sampled: by the last block of each store, if that was passed over. Each has the last block that was
    /// kept of the store, or else of its parent, and how many were passed over after that.
    tails: HashMap<u64, (Option<u64>, u32)>,
}

/// Engines' hashes need not be well mixed.
fn spread(hash: u64) -> u64 {
    (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn hash_at(segments: &[Segment], at: Position) -> u64 {
    segments[at.segment()].slots[at.offset()].hash
}

impl Mirror {
    pub fn tokens(&self) -> u64 {
        self.by_hash.len() as u64 * u64::from(self.block_tokens)
    }

    pub fn block_tokens(&self) -> u32 {
        self.block_tokens
    }

    pub fn has_lower_tier(&self) -> bool {
        self.chunk > 0
    }

    /// Joins the end of the block `at` to so many `bytes` of text.
    pub fn anchor(&self, at: Position, bytes: u32) -> Anchor {
        let blocks = self.segments[at.segment()].depth.saturating_add(at.offset() as u32 + 1);
        Anchor { segment: self.id(at.segment()), bytes, tokens: blocks.saturating_mul(self.block_tokens), is_end: true }
    }

    /// The anchor for an earlier place of the same prompt. It is in the segment that has that place, which may outlive the rest.
    pub fn earlier(&self, anchor: Anchor, bytes: u32) -> Anchor {
        let tokens = anchor.tokens_at(bytes);
        // Bytes are a rough measure, and a place that is just past a branch is more likely just before it.
        let has_place =
            |id: &SegmentId| self.segments[id.number as usize].depth * self.block_tokens <= tokens - tokens / 16;
        let segment = self.lineage(anchor.segment).find(has_place).filter(|_| bytes < anchor.bytes);
        Anchor { segment: segment.unwrap_or(anchor.segment), bytes, tokens, is_end: bytes >= anchor.bytes }
    }

    /// How many tokens of the response to the anchor's prompt are on the GPU.
    pub fn response_after(&self, anchor: &Anchor) -> u32 {
        let stored = |segment: &Segment| (segment.depth + segment.head(Tier::Gpu)).saturating_mul(self.block_tokens);
        self.get(anchor.segment).filter(|_| anchor.is_end).map_or(0, stored).saturating_sub(anchor.tokens)
    }

    pub fn is_current(&self, anchor: &Anchor) -> bool {
        anchor.segment.serial.wrapping_sub(self.first_serial) <= self.last_serial.wrapping_sub(self.first_serial)
    }

    pub fn holds(&self, anchor: &Anchor) -> bool {
        self.get(anchor.segment).is_some()
    }

    /// How much is stored of the first `tokens` of the anchor's chain.
    #[inline]
    pub fn reach(&self, anchor: &Anchor, tokens: u32) -> Reach {
        let mut reach = [tokens; 3];
        let mut wanted = tokens;
        let mut next = Some(anchor.segment);
        for _ in 0..MAX_BRANCHES {
            let Some(id) = next else { break };
            let Some(segment) = self.get_even_vacant(id) else { return [0; 3] };
            for (reach, tier) in reach.iter_mut().zip([Tier::Gpu, Tier::Cpu, Tier::Disk]) {
                // What comes before a chain with no known root is there only while its first known block is.
                let is_gone = segment.parent.is_none() && segment.head(tier) == 0;
                let stored =
                    if is_gone { 0 } else { (segment.depth + segment.head(tier)).saturating_mul(self.block_tokens) };
                *reach = if stored < wanted { stored } else { *reach };
            }
            wanted = wanted.min(segment.depth * self.block_tokens);
            next = segment.parent;
        }
        if self.window_groups != 0 {
            let usable = self.last_whole_window(anchor, reach[0]);
            reach = reach.map(|tokens| if tokens == reach[0] { usable } else { tokens });
        }
        reach
    }

    /// A hit in a hybrid model must end where the groups with a window have all of that window.
    fn last_whole_window(&self, anchor: &Anchor, tokens: u32) -> u32 {
        let needed = self.window.div_ceil(self.block_tokens);
        let mut end = tokens.div_ceil(self.block_tokens);
        let mut below = end;
        for segment in self.lineage(anchor.segment).map(|id| &self.segments[id.number as usize]) {
            for (slot, depth) in segment.slots.iter().zip(segment.depth..below).rev() {
                if slot.windows & self.window_groups != self.window_groups {
                    end = depth;
                } else if end - depth >= needed || depth == 0 {
                    return tokens.min(end * self.block_tokens);
                }
            }
            below = below.min(segment.depth);
        }
        0
    }

    fn id(&self, number: usize) -> SegmentId {
        SegmentId { number: number as u32, serial: self.segments[number].serial }
    }

    fn get(&self, id: SegmentId) -> Option<&Segment> {
        self.get_even_vacant(id).filter(|segment| !segment.slots.is_empty())
    }

    fn get_even_vacant(&self, id: SegmentId) -> Option<&Segment> {
        self.segments.get(id.number as usize).filter(|segment| segment.serial == id.serial)
    }

    /// The segment and its ancestors, as far as they exist.
    fn lineage(&self, id: SegmentId) -> impl Iterator<Item = SegmentId> {
        let exists = |id: &SegmentId| self.get(*id).is_some();
        std::iter::successors(Some(id).filter(exists), move |&id| self.get(id)?.parent.filter(exists))
            .take(MAX_BRANCHES)
    }

    fn find(&self, hash: u64) -> Option<Position> {
        self.by_hash.find(spread(hash), |&at| hash_at(&self.segments, at) == hash).copied()
    }
}

impl Anchor {
    /// The tokens in the first `bytes` of its prompt.
    pub fn tokens_at(&self, bytes: u32) -> u32 {
        (u64::from(self.tokens) * u64::from(bytes.min(self.bytes)) / u64::from(self.bytes.max(1))) as u32
    }

    pub fn bytes_at(&self, tokens: u32) -> u32 {
        (u64::from(self.bytes) * u64::from(tokens.min(self.tokens))).div_ceil(self.tokens.max(1).into()) as u32
    }
}
