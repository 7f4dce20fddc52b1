//! A few of a prompt's blocks, written as a session id.

use std::{fmt, str::FromStr};

use crate::base::{BLOCK_BYTES, Block, Prompt};

const VERSION: &str = "usher1";
const MAX_MARKS: usize = 4;

/// One to four marks, in order. The last is the end of the prompt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tag(Box<[Block]>);

impl Tag {
    /// Marks the blocks that a later prompt is likeliest to share: the ends of the first message and of the last but
    /// one, and the last two blocks. `None` if the prompt is empty, or is one of several.
    pub fn of(prompt: &Prompt) -> Option<Self> {
        let blocks = prompt.blocks();
        let last = blocks.len().checked_sub(1).filter(|_| prompt.unindexed == 0)?;
        let ends_message =
            |&at: &usize| blocks[at].end - at.checked_sub(1).map_or(0, |before| blocks[before].end) < BLOCK_BYTES;
        let first = (0..last).find(ends_message);
        let previous = (0..last).rev().find(ends_message);
        let mut marks = vec![first.unwrap_or(last / 4), previous.unwrap_or(last / 2), last.saturating_sub(1), last];
        marks.sort_unstable();
        marks.dedup();
        Some(Self(marks.into_iter().map(|at| blocks[at]).collect()))
    }

    pub(crate) fn marks(&self) -> &[Block] {
        &self.0
    }

    pub(crate) fn last(&self) -> Block {
        self.0[self.0.len() - 1]
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(VERSION)?;
        self.0.iter().try_for_each(|Block { hash, end }| write!(out, "-{hash:x}.{end:x}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotATag;

impl FromStr for Tag {
    type Err = NotATag;

    fn from_str(text: &str) -> Result<Self, NotATag> {
        let mark = |text: &str| {
            let (hash, end) = text.split_once('.')?;
            Some(Block { hash: u64::from_str_radix(hash, 16).ok()?, end: u32::from_str_radix(end, 16).ok()? })
        };
        let marks = text.strip_prefix(VERSION).and_then(|marks| marks.strip_prefix('-')).ok_or(NotATag)?;
        let marks = marks.splitn(MAX_MARKS, '-').map(mark).collect::<Option<_>>().and_then(Prompt::from_blocks);
        marks.map(|marks| Self(marks.blocks().into())).ok_or(NotATag)
    }
}
