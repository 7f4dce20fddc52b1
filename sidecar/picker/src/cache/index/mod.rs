//! What one rank is believed to have in its prefix cache.
//!
//! The index is a radix tree whose edges are runs of blocks. A block's hash covers everything before it, so the tree
//! needs no links: a run is found under the hash of its first block. It mirrors the engine: what is in flight is
//! pinned, and the rest goes in order of last use, tails first.
//!
//! Hashes can be made to collide, and other replicas' prompts are taken on trust. That may spoil a match, but every
//! loop still ends and the sums stay true.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, hash_map::Entry},
};

use foldhash::HashMap;

use super::mirror::Anchor;
use crate::base::{Block, Bytes, Moment, Prompt, Tokens};

/// Keeps the memory of a rank's index under a megabyte or so, however small the prompts are.
const MAX_RUNS: usize = 4096;
/// More than any run holds.
const WHOLE_RUN: Bytes = Bytes(u64::MAX);

/// Orders the idle runs for eviction. A run is never used later than its parent, so the first is always a leaf.
type EvictionOrder = (Moment, Reverse<u32>, u64);

#[derive(Debug)]
struct Run {
    blocks: Vec<Block>,
    /// The hash of the last block, which settles most comparisons without a visit to `blocks`.
    last_hash: u64,
    /// The size of the prefix before and after this run, in bytes.
    start: u32,
    end: u32,
    /// As it was believed of the last prompt that had this run.
    tokens_per_byte: f64,
    pins: u32,
    /// When the last request that computed this run ended. Until one has, the run lasts only while it is pinned.
    used: Option<Moment>,
    /// Where it lies among the engine's own blocks, if events have shown that.
    anchor: Option<Anchor>,
}

impl Run {
    fn new(blocks: Vec<Block>, start: u32, pins: u32, used: Option<Moment>) -> Self {
        let (last_hash, end) = blocks.last().map_or((0, start), |block| (block.hash, block.end.max(start)));
        Self { blocks, last_hash, start, end, tokens_per_byte: 0.0, pins, used, anchor: None }
    }

    /// A part of this run.
    fn part(&self, blocks: Vec<Block>, start: u32) -> Self {
        Self {
            anchor: self.anchor,
            tokens_per_byte: self.tokens_per_byte,
            ..Self::new(blocks, start, self.pins, self.used)
        }
    }

    fn bytes(&self) -> Bytes {
        (self.end - self.start).into()
    }

    fn tokens(&self) -> Tokens {
        self.bytes().to_tokens(self.tokens_per_byte)
    }

    fn turn(&self, key: u64) -> Option<EvictionOrder> {
        self.used.filter(|_| self.pins == 0).map(|used| (used, Reverse(self.start), key))
    }

    /// How many blocks the run shares with `rest`, which begins with the same block.
    fn shared(&self, rest: &[Block]) -> usize {
        if rest.get(self.blocks.len() - 1).is_some_and(|block| block.hash == self.last_hash) {
            return self.blocks.len();
        }
        let mut same = 1;
        let mut different = self.blocks.len().min(rest.len() + 1);
        while same + 1 < different {
            let middle = same.midpoint(different);
            if self.blocks[middle - 1].hash == rest[middle - 1].hash { same = middle } else { different = middle }
        }
        same
    }
}

/// The part of a prompt that was in the index when it was pinned.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Hit {
    pub bytes: Bytes,
    /// When the deepest run of the hit was last used, unless that run was pinned.
    pub idle_since: Option<Moment>,
}

#[derive(Debug, Default)]
pub(crate) struct Index {
    runs: HashMap<u64, Run>,
    idle: BTreeSet<EvictionOrder>,
    bytes: Bytes,
    tokens: Tokens,
    pinned_bytes: Bytes,
}

/// How much of a prompt is in the index, and how much of that other requests hold pinned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Overlap {
    pub cached: Bytes,
    pub pinned: Bytes,
    /// How many requests hold all of that.
    pub pins: u32,
}

impl Index {
    pub fn bytes(&self) -> Bytes {
        self.bytes
    }

    /// Over all that it holds, if it holds anything.
    pub fn tokens_per_byte(&self) -> Option<f64> {
        (self.bytes > Bytes::ZERO).then(|| self.tokens.0 / self.bytes.0 as f64)
    }

    pub fn pinned_bytes(&self) -> Bytes {
        self.pinned_bytes
    }

    pub fn overlap(&self, prompt: &Prompt) -> Overlap {
        self.walk(prompt, |_, _| ())
    }

    /// The same, and shows `anchored` each anchor on the way, with the bytes that the prompt shares up to there.
    #[inline]
    pub fn walk<'a>(&'a self, prompt: &Prompt, mut anchored: impl FnMut(&'a Anchor, u32)) -> Overlap {
        let mut rest = prompt.blocks();
        let mut overlap = Overlap::default();
        while let Some(run) = rest.first().and_then(|block| self.runs.get(&block.hash)) {
            let shared = run.shared(rest);
            overlap.cached = rest[shared - 1].end.into();
            run.anchor.iter().for_each(|anchor| anchored(anchor, rest[shared - 1].end));
            if run.pins > 0 {
                overlap.pinned = overlap.cached;
                overlap.pins = run.pins;
            }
            if shared < run.blocks.len() {
                break;
            }
            rest = &rest[shared..];
        }
        overlap
    }

    /// Gives each run of the prompt an anchor, by the one that it has and its end.
    pub fn anchor(&mut self, prompt: &Prompt, anchor_at: impl Fn(Option<Anchor>, u32) -> Option<Anchor>) {
        let mut rest = prompt.blocks();
        while let Some(run) = rest.first().and_then(|block| self.runs.get_mut(&block.hash)) {
            if run.shared(rest) < run.blocks.len() {
                break;
            }
            run.anchor = anchor_at(run.anchor, run.end);
            rest = &rest[run.blocks.len()..];
        }
    }

    /// Adds the prompt, and keeps it until the matching [`Self::unpin`].
    pub fn pin(&mut self, prompt: &Prompt, tokens_per_byte: f64) -> Hit {
        let mut rest = prompt.blocks();
        let mut matched = 0;
        let mut idle_since = None;
        while let Some(key) = rest.first().map(|block| block.hash) {
            let Some(run) = self.runs.get_mut(&key) else {
                let run = Run { tokens_per_byte, ..Run::new(rest.to_vec(), matched, 1, None) };
                self.bytes += run.bytes();
                self.tokens += run.tokens();
                self.pinned_bytes += run.bytes();
                self.runs.insert(key, run);
                break;
            };
            let shared = run.shared(rest);
            let tail = (shared < run.blocks.len()).then(|| {
                let tail = run.blocks.split_off(shared);
                run.blocks.shrink_to_fit();
                let head = std::mem::take(&mut run.blocks);
                *run = run.part(head, run.start);
                run.part(tail, run.end)
            });
            matched = rest[shared - 1].end;
            idle_since = run.used.filter(|_| run.pins == 0);
            if let Some(turn) = run.turn(key) {
                self.idle.remove(&turn);
                self.pinned_bytes += run.bytes();
            }
            self.tokens -= run.tokens();
            run.tokens_per_byte = tokens_per_byte;
            self.tokens += run.tokens();
            run.pins += 1;
            if let Some(tail) = tail {
                self.insert_tail(tail);
            }
            rest = &rest[shared..];
        }
        Hit { bytes: matched.into(), idle_since }
    }

    fn insert_tail(&mut self, tail: Run) {
        let key = tail.blocks[0].hash;
        if let Entry::Vacant(entry) = self.runs.entry(key) {
            self.idle.extend(tail.turn(key));
            entry.insert(tail);
        } else {
            self.bytes -= tail.bytes();
            self.tokens -= tail.tokens();
            self.pinned_bytes -= if tail.pins > 0 { tail.bytes() } else { Bytes::ZERO };
        }
    }

    /// No prompt is pinned any more. If a collision has left a pin behind, the index starts afresh.
    pub fn check_unpinned(&mut self) {
        if self.idle.len() != self.runs.len() {
            *self = Self::default();
        }
    }

    /// Lets go of a pinned prompt. Without a time at which it was `computed`, the blocks that only this prompt added
    /// are removed.
    pub fn unpin(&mut self, prompt: &Prompt, computed: Option<Moment>) {
        let mut rest = prompt.blocks();
        while let Some(key) = rest.first().map(|block| block.hash) {
            let Some(run) = self.runs.get_mut(&key).filter(|run| run.pins > 0) else { break };
            rest = rest.get(run.blocks.len()..).unwrap_or_default();
            run.pins -= 1;
            run.used = run.used.max(computed);
            if run.pins > 0 {
                continue;
            }
            self.pinned_bytes -= run.bytes();
            if let Some(turn) = run.turn(key) {
                self.idle.insert(turn);
            } else {
                self.bytes -= run.bytes();
                self.tokens -= run.tokens();
                self.runs.remove(&key);
            }
        }
    }

    /// Evicts until no more than `capacity` bytes are left, or all that is left is pinned.
    pub fn trim(&mut self, capacity: Bytes) {
        while self.bytes > capacity || self.idle.len() > MAX_RUNS {
            let excess = if self.idle.len() > MAX_RUNS { WHOLE_RUN } else { self.bytes - capacity };
            if !self.evict(excess) {
                break;
            }
        }
    }

    /// The engine has lost something that was last used at `moment`, so it has lost all that is older too.
    pub fn forget_until(&mut self, moment: Moment) {
        while self.idle.first().is_some_and(|turn| turn.0 <= moment) && self.evict(WHOLE_RUN) {}
    }

    /// When the latest of the next `bytes` to be evicted was last used. None if fewer than that are idle.
    pub fn last_use_at(&self, bytes: Bytes) -> Option<Moment> {
        let mut passed = Bytes::ZERO;
        let reached = self.idle.iter().find(|(_, _, key)| {
            passed += self.runs.get(key).map_or(Bytes::ZERO, Run::bytes);
            passed >= bytes
        });
        reached.map(|turn| turn.0)
    }

    /// Takes at least `bytes` off the end of the oldest run, or the whole of it.
    fn evict(&mut self, bytes: Bytes) -> bool {
        let Some(&(_, _, key)) = self.idle.first() else { return false };
        let Some(mut run) = self.runs.remove(&key) else {
            self.idle.pop_first();
            return true;
        };
        self.bytes -= run.bytes();
        self.tokens -= run.tokens();
        let keep = Bytes::from(run.end).saturating_sub(bytes);
        let kept = run.blocks.partition_point(|block| Bytes::from(block.end) <= keep);
        run.blocks.truncate(kept.min(run.blocks.len() - 1));
        if run.blocks.is_empty() {
            self.idle.pop_first();
            // A table that is cluttered with the marks of removed entries doubles itself, although it holds no more.
            self.runs.shrink_to(self.runs.len() + self.runs.len() / 16);
        } else {
            run.blocks.shrink_to(2 * run.blocks.len());
            let kept = std::mem::take(&mut run.blocks);
            let run = run.part(kept, run.start);
            self.bytes += run.bytes();
            self.tokens += run.tokens();
            self.runs.insert(key, run);
        }
        true
    }
}

#[cfg(test)]
mod tests;
