//! The ids that stand for a prompt in a recorded trace.

use std::hash::{BuildHasher as _, RandomState};

use foldhash::HashMap;
use usher_picker::Prompt;

/// As in Mooncake's traces.
const BLOCK_TOKENS: u32 = 512;

/// Each of two generations remembers the boundaries in 50 million tokens.
const BOUNDARIES_KEPT: usize = 100_000;
/// Many readers of JSON keep a number in a double.
const ID_BITS: u32 = 53;

/// Gives a prompt an id for each 512 tokens. Only its bytes and its total of tokens are known, so where the boundaries
/// fall is a guess. The guess is remembered, so that prompts that share a prefix share its ids.
#[derive(Default)]
pub struct Namer {
    /// SipHash under a random key that is written nowhere, so that nobody can test a guess at a prompt.
    salt: RandomState,
    /// For a block of a fingerprint that holds a boundary: how many ids the prompt has up to there.
    recent: HashMap<u64, u32>,
    older: HashMap<u64, u32>,
}

impl Namer {
    /// The id and the bytes of each block of the fingerprint. An id need only differ from those after the same prefix.
    pub fn text_blocks(&self, prompt: &Prompt) -> Vec<(u32, u32)> {
        prompt.pieces().map(|(hash, bytes)| (self.salt.hash_one(hash) as u32, bytes)).collect()
    }

    pub fn name(&mut self, prompt: &Prompt, tokens: u32) -> Vec<u64> {
        if self.recent.len() >= BOUNDARIES_KEPT {
            self.older = std::mem::take(&mut self.recent);
        }
        let blocks = prompt.blocks();
        let whole = tokens / BLOCK_TOKENS;
        let known = |hash| self.recent.get(hash).or(self.older.get(hash)).copied();
        let mut counts: Vec<_> = blocks.iter().map(|block| known(&block.hash)).collect();

        // Past the last known boundary, the remaining tokens are spread evenly over the remaining bytes.
        let last_known =
            counts.iter().enumerate().rev().find_map(|(at, count)| Some((at + 1, blocks[at].end, (*count)?)));
        let (first_new, known_bytes, known_count) = last_known.unwrap_or_default();
        let new_tokens = u64::from(tokens.saturating_sub(known_count * BLOCK_TOKENS));
        for (block, count) in blocks.iter().zip(&mut counts).skip(first_new) {
            let so_far = new_tokens * u64::from(block.end - known_bytes) / u64::from(prompt.bytes() - known_bytes);
            *count = Some(known_count + so_far as u32 / BLOCK_TOKENS);
        }

        let id = |hash: u64, place: usize| self.salt.hash_one((hash, place)) >> (u64::BITS - ID_BITS);
        let mut ids = vec![];
        for (block, count) in blocks.iter().zip(counts).filter_map(|(block, count)| Some((block, count?))) {
            if count as usize > ids.len() {
                self.recent.insert(block.hash, count);
                ids.extend((ids.len()..count.min(whole) as usize).map(|place| id(block.hash, place)));
            }
        }
        let last = blocks.last().map_or(0, |block| block.hash);
        ids.extend((ids.len()..tokens.div_ceil(BLOCK_TOKENS) as usize).map(|place| id(last, place)));
        ids
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prompt(conversation: u64, blocks: u64) -> Prompt {
        Prompt::chain(conversation, (0..blocks).map(|piece| (piece, 512)))
    }

    #[test]
    fn two_recordings_of_one_prompt_have_no_id_in_common() {
        let [a, b] = [(); 2].map(|()| Namer::default().name(&prompt(1, 40), 5000));
        assert!(a.len() == 10 && a.iter().all(|id| !b.contains(id)));
        let [a, b] = [(); 2].map(|()| Namer::default().text_blocks(&prompt(1, 4)));
        assert!(a.len() == 4 && a.iter().all(|block| !b.contains(block)));
    }

    #[test]
    fn ids_cover_the_tokens_whatever_counts_servers_give_for_one_prefix() {
        let mut namer = Namer::default();
        for (blocks, tokens) in [(40, 5000), (40, 100), (41, 90_000), (1, 3000), (80, 512), (40, 5000)] {
            assert_eq!(namer.name(&prompt(1, blocks), tokens).len() as u32, tokens.div_ceil(512));
        }
    }
}
