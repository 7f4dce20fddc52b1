//! Recognises the next turn of a conversation.
//!
//! A conversation is filed under its anchor: the hash of a block about three quarters of the way into its last prompt.
//! A prompt that has that block continues it. Anchors lie on a fixed grid of offsets, so a search tries few blocks.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::{
    Prompt,
    clock::Moment,
    endpoint::{EndpointId, FamilyId},
    habits::PauseKind,
    units::Bytes,
};

/// The grid begins here, and each offset is an eighth further than the last.
const FIRST_OFFSET: u32 = 1024;
/// Clients rewrite the end of a prompt, so an anchor is no further into it than this.
const ANCHOR_SHARE: f64 = 0.8;

#[derive(Debug, Default)]
pub(super) struct Conversations {
    pub by_anchor: HashMap<u64, Conversation>,
    pub by_session: HashMap<u64, u64>,
    /// Oldest first.
    pub ended: VecDeque<(Turn, Moment)>,
    pub serial: u64,
    pub next_settling: Moment,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Conversation {
    /// That of its latest turn.
    pub serial: u64,
    pub endpoint: EndpointId,
    pub family: FamilyId,
    pub lineage: Lineage,
    /// Its size, and the prefix that was cached before it began, such as a system prompt.
    pub size: Bytes,
    pub shared: Bytes,
    pub kind: PauseKind,
    /// None while its request runs.
    pub idle_since: Option<Moment>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Lineage {
    pub session: Option<u64>,
    pub priority: i32,
}

/// A request's place in its conversation. It lapses when a later turn begins.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    pub anchor: u64,
    pub serial: u64,
}

impl Conversations {
    /// The anchor of the conversation that a prompt continues. A `session` counts only if the prompt itself shows none,
    /// and only for one that is idle, since several agents may share it.
    pub fn find(&self, prompt: &Prompt, session: Option<u64>) -> Option<u64> {
        let Self { by_anchor, by_session, .. } = self;
        let is_idle = |anchor: &u64| by_anchor.get(anchor).is_some_and(|it| it.idle_since.is_some());
        let by_prompt = anchors(prompt, prompt.bytes()).filter(|anchor| by_anchor.contains_key(anchor)).last();
        by_prompt.or_else(|| by_session.get(&session?).copied().filter(is_idle))
    }

    pub fn of(&mut self, turn: Turn) -> Option<&mut Conversation> {
        self.by_anchor.get_mut(&turn.anchor).filter(|conversation| conversation.serial == turn.serial)
    }
}

pub(super) fn anchor_of(prompt: &Prompt) -> Option<u64> {
    anchors(prompt, (f64::from(prompt.bytes()) * ANCHOR_SHARE) as u32).last()
}

/// The hashes of the blocks that hold the grid's offsets, up to a `limit`.
fn anchors(prompt: &Prompt, limit: u32) -> impl Iterator<Item = u64> {
    let offsets = std::iter::successors(Some(FIRST_OFFSET), |offset| offset.checked_add(offset / 8));
    let blocks = prompt.blocks();
    let block_at = move |offset| blocks.get(blocks.partition_point(|block| block.end < offset)).map(|block| block.hash);
    offsets.take_while(move |&offset| offset <= limit).map_while(block_at)
}
