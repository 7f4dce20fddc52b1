//! A prompt without its text: how long it is, and what it has in common with others.

use std::sync::Arc;

use usher_picker::{BLOCK_BYTES, Prompt};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Prompts that agree this far count as one conversation, and so as one kind of text.
const OPENING_TOKENS: u32 = 512;
/// From dense code to plain English.
const BYTES_PER_TOKEN: std::ops::Range<f64> = 3.2..4.8;

/// A prompt as blocks of equal size, of which the last may be short.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Content {
    /// Each hash covers its block and all blocks before it.
    hashes: Arc<[u64]>,
    salt: u64,
    block_tokens: u32,
    tokens: u32,
    /// Tells a client's conversations apart. Traffic that does not wait for responses has none.
    conversation: Option<u64>,
    gets_tool_call: bool,
}

impl Content {
    /// A prompt whose blocks are named by `ids`. Blocks past the last id are named after `unique`.
    pub fn new(tokens: u32, block_tokens: u32, ids: impl IntoIterator<Item = u64>, unique: u64) -> Self {
        let tokens = tokens.max(1);
        let block_tokens = block_tokens.max(1);
        let ids = ids.into_iter().chain(std::iter::repeat(mix(u64::MAX, unique)));
        let hashes = (0..tokens).step_by(block_tokens as usize).zip(ids).scan(0, |chain, (start, id)| {
            // A short block is not the full block of the same name.
            *chain = mix(*chain ^ u64::from(block_tokens.min(tokens - start)), id);
            Some(*chain)
        });
        Self { hashes: hashes.collect(), salt: 0, block_tokens, tokens, conversation: None, gets_tool_call: false }
    }

    /// A prompt of the same shape, which shares prefixes only with others of the same salt.
    pub fn salted(&self, salt: u64) -> Self {
        Self { salt: mix(self.salt, salt), ..self.clone() }
    }

    pub(crate) fn in_conversation(self, conversation: u64) -> Self {
        Self { conversation: Some(conversation), ..self }
    }

    /// Says whether the response to it ends in a call of a tool.
    pub fn answered_by_tool_call(self, gets_tool_call: bool) -> Self {
        Self { gets_tool_call, ..self }
    }

    pub(crate) fn conversation(&self) -> Option<u64> {
        self.conversation
    }

    pub fn gets_tool_call(&self) -> bool {
        self.gets_tool_call
    }

    pub fn tokens(&self) -> u32 {
        self.tokens
    }

    pub fn block_tokens(&self) -> u32 {
        self.block_tokens
    }

    /// The hash and the size in tokens of each block.
    pub fn blocks(&self) -> impl Iterator<Item = (u64, u32)> {
        let starts = (0..self.tokens).step_by(self.block_tokens as usize);
        starts.zip(&*self.hashes).map(|(start, hash)| (hash ^ self.salt, self.block_tokens.min(self.tokens - start)))
    }

    /// What the picker would make of the text. It sees bytes, and the bytes in a token vary between conversations.
    pub fn fingerprint(&self, seed: u64) -> Prompt {
        let mut pieces = Vec::with_capacity(self.tokens as usize / 100 + 1);
        let mut tokens = 0;
        let mut bytes = 0;
        let mut density = 0.0;
        let mut last = 0;
        for (hash, size) in self.blocks() {
            if tokens <= OPENING_TOKENS {
                let share = mix(seed, hash) as f64 / u64::MAX as f64;
                density = BYTES_PER_TOKEN.start + share * (BYTES_PER_TOKEN.end - BYTES_PER_TOKEN.start);
            }
            tokens += size;
            bytes += (f64::from(size) * density) as u32;
            pieces.extend((0..bytes / BLOCK_BYTES).map(|_| (hash, BLOCK_BYTES)));
            bytes %= BLOCK_BYTES;
            last = hash;
        }
        pieces.push((last, bytes));
        Prompt::chain(0, pieces)
    }
}

pub(crate) fn mix(a: u64, b: u64) -> u64 {
    xxh3_64_with_seed(&b.to_le_bytes(), a)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shared_bytes(a: &Content, b: &Content) -> u32 {
        let (a, b) = (a.fingerprint(1), b.fingerprint(1));
        a.blocks().iter().zip(b.blocks()).take_while(|(a, b)| a == b).last().map_or(0, |(block, _)| block.end)
    }

    #[test]
    fn the_picker_sees_the_shared_prefix_and_no_more() {
        let opening = Content::new(6400, 64, 0..100, 0);
        let (a, b) = (Content::new(9000, 64, 0..100, 1), Content::new(9000, 64, 0..100, 2));
        assert_eq!(shared_bytes(&a, &b), opening.fingerprint(1).bytes() / BLOCK_BYTES * BLOCK_BYTES);
        assert_eq!(shared_bytes(&a, &a.salted(1)), 0);
    }

    #[test]
    fn bytes_per_token_vary_between_conversations() {
        let mut sizes: Vec<_> = (0..100).map(|n| Content::new(10_000, 512, [0], n).fingerprint(1).bytes()).collect();
        sizes.sort_unstable();
        assert!((31_900..34_000).contains(&sizes[0]) && (46_000..48_000).contains(&sizes[99]), "{sizes:?}");
    }
}
