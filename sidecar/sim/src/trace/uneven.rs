//! Prompts whose ids stand for pieces of any size, such as messages or the blocks of a fingerprint.

use foldhash::HashMap;

use crate::{Content, content::mix};

/// vLLM's, which is as fine as a cache can match.
const FINEST_BLOCK_TOKENS: u32 = 16;
/// A trace that would have more blocks than this, at 8 bytes each, gets larger ones.
const MAX_BLOCKS: u64 = 1 << 25;

/// Shares out each prompt's tokens among its pieces. Only the total is known, so where a piece ends is a guess. The
/// guess is remembered, so that prompts that share a prefix share its tokens.
pub(super) struct Sizer {
    block_tokens: u32,
    /// For the hash of a piece and all before it: the tokens up to its end.
    ends: HashMap<u64, u32>,
}

impl Sizer {
    /// For a trace whose prompts have so many tokens in all.
    pub fn new(tokens: u64) -> Self {
        let block_tokens = ((tokens / MAX_BLOCKS).next_power_of_two() as u32).max(FINEST_BLOCK_TOKENS);
        Self { block_tokens, ends: HashMap::default() }
    }

    /// A first piece that has exactly so many tokens.
    pub fn piece_of(&mut self, tokens: u32) -> (u64, u32) {
        self.ends.insert(mix(0, u64::MAX), tokens);
        (u64::MAX, 0)
    }

    /// Each piece is an id and a weight, such as its bytes. Without any, the prompt is named after `unique`.
    pub fn content(&mut self, tokens: u32, pieces: &[(u64, u32)], unique: u64) -> Content {
        let hashes: Vec<_> = pieces
            .iter()
            .scan(0, |chain, &(id, _)| {
                *chain = mix(*chain, id);
                Some(*chain)
            })
            .collect();
        let mut ends: Vec<_> = hashes.iter().map_while(|hash| self.ends.get(hash).copied()).collect();

        // The tokens past the last known piece are spread over the rest, by weight.
        let known = ends.len();
        let start = ends.last().copied().unwrap_or(0);
        let weights = || pieces[known..].iter().map(|&(_, weight)| f64::from(weight.max(1)));
        let rest = f64::from(tokens.saturating_sub(start));
        let total = weights().sum::<f64>();
        let mut so_far = 0.0;
        for (&hash, weight) in hashes[known..].iter().zip(weights()) {
            so_far += weight;
            let end = start + (rest * so_far / total).round() as u32;
            self.ends.insert(hash, end);
            ends.push(end);
        }

        // A block is named after the piece that holds its last token.
        let block_ends = (1..).map(|block| (block * self.block_tokens).min(tokens));
        let ids = block_ends.map_while(|end| hashes.get(ends.partition_point(|&piece_end| piece_end < end)).copied());
        Content::new(tokens, self.block_tokens, ids, unique)
    }
}
