//! A prompt as the picker sees it: a chain of hashes, and no text.

/// The usual length of a [`Block`]. A block is shorter at the end of a message.
pub use usher_api::text::BLOCK_BYTES;

/// An image costs about a thousand tokens, however many bytes encode it.
pub(crate) const MEDIA_BYTES: u32 = 4096;

/// A piece of a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Covers this block and all before it, so equal hashes mean equal prefixes.
    pub hash: u64,
    /// The prompt's size in bytes up to the end of this block. Strictly increasing.
    pub end: u32,
}

/// The fingerprint of a prompt. The default is an empty one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Prompt {
    blocks: Vec<Block>,
    /// The size of what the engine computes besides: the other prompts of a list, or an upload.
    pub(crate) unindexed: u32,
}

impl Prompt {
    /// Chains the hashes and lengths of a prompt's pieces. Empty pieces are skipped.
    pub fn chain(seed: u64, pieces: impl IntoIterator<Item = (u64, u32)>) -> Self {
        let mut hash = seed;
        let mut end = 0u32;
        let blocks = pieces.into_iter().filter(|&(_, bytes)| bytes > 0).map_while(|(piece, bytes)| {
            hash = chain_hash(hash, piece);
            end = end.checked_add(bytes)?;
            Some(Block { hash, end })
        });
        Self { blocks: blocks.collect(), unindexed: 0 }
    }

    /// `None` unless the blocks' ends rise from above zero.
    pub fn from_blocks(blocks: Vec<Block>) -> Option<Self> {
        let is_in_order = std::iter::once(0).chain(blocks.iter().map(|block| block.end)).is_sorted_by(|a, b| a < b);
        is_in_order.then_some(Self { blocks, unindexed: 0 })
    }

    /// Sound or an image, which costs about the same however many bytes encode it.
    pub fn upload() -> Self {
        Self { blocks: Vec::new(), unindexed: MEDIA_BYTES }
    }

    /// This prompt, then a response of so many bytes, then `next`.
    pub fn continued(&self, response_bytes: u32, next: &Self) -> Self {
        let last = self.blocks.last().copied().unwrap_or(Block { hash: 0, end: 0 });
        let added = Self::chain(last.hash, [(0, response_bytes)].into_iter().chain(next.pieces()));
        let added =
            added.blocks.iter().map_while(|block| Some(Block { end: block.end.checked_add(last.end)?, ..*block }));
        Self { blocks: self.blocks.iter().copied().chain(added).collect(), unindexed: next.unindexed }
    }

    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// The hash and the length of each block.
    pub fn pieces(&self) -> impl Iterator<Item = (u64, u32)> {
        let starts = std::iter::once(0).chain(self.blocks.iter().map(|block| block.end));
        self.blocks.iter().zip(starts).map(|(block, start)| (block.hash, block.end - start))
    }

    /// The size of the prompt's text. Images and token ids count as the text that would cost the same.
    pub fn bytes(&self) -> u32 {
        self.blocks.last().map_or(0, |block| block.end)
    }
}

pub(crate) fn chain_hash(chain: u64, piece: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&(u128::from(chain) << 64 | u128::from(piece)).to_le_bytes())
}
