//! A prompt's parts, each hashed by itself. This shows where two turns of one conversation differ.

use usher_api::text::Piece;

use crate::base::chain_hash;

/// How many messages a turn may add to the one before it.
const STEPS_BACK: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outline {
    pub tools: u64,
    pub system: u64,
    /// Of all the other messages, or 0 if there are none.
    pub conversation: u64,
    /// The same as it was one message ago, two ago, and so on.
    pub earlier: [u64; STEPS_BACK],
}

impl Outline {
    pub(super) fn add_tools(&mut self, pieces: &[Piece]) {
        self.tools = fold(self.tools, pieces);
    }

    pub(super) fn add_system(&mut self, pieces: &[Piece]) {
        self.system = fold(self.system, pieces);
    }

    pub(super) fn add_message(&mut self, pieces: &[Piece]) {
        self.earlier.rotate_right(1);
        self.earlier[0] = self.conversation;
        self.conversation = fold(self.conversation, pieces);
    }
}

fn fold(hash: u64, pieces: &[Piece]) -> u64 {
    if pieces.is_empty() {
        hash
    } else {
        chain_hash(hash, pieces.iter().fold(0, |sum, piece| sum.rotate_left(1) ^ piece.0))
    }
}
