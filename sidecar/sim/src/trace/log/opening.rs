//! What all prompts begin with, and their hashes cannot show: the chat template, and any text shorter than a block.

use foldhash::HashSet;
use usher_picker::Prompt;

use crate::stats::quantile;

/// A longer hit is on a prompt from before the log began.
const MAX_TOKENS: u32 = 256;

#[derive(Default)]
pub struct Opening {
    first_blocks: HashSet<u64>,
    /// What engines had cached of each prompt that shares no block with an earlier one.
    hits: Vec<f64>,
}

impl Opening {
    pub fn add(&mut self, prompt: &Prompt, cached_tokens: u32) {
        let is_new = prompt.pieces().next().is_some_and(|(hash, _)| self.first_blocks.insert(hash));
        self.hits.extend((is_new && cached_tokens <= MAX_TOKENS).then_some(f64::from(cached_tokens)));
    }

    pub fn tokens(mut self) -> Option<u32> {
        Some(quantile(&mut self.hits, 0.5)).filter(|&tokens| tokens > 0.0).map(|tokens| tokens as u32)
    }
}
