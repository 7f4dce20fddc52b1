//! Recognises the next turn of a conversation.
//!
//! A conversation is filed under its anchor: the hash of a block about three quarters of the way into its last prompt.
//! A prompt that has that block continues it. Anchors lie on a fixed grid of offsets, so a search tries few blocks.

use std::{collections::VecDeque, ops::Range, sync::LazyLock, time::Duration};

use foldhash::HashMap;

use super::habits::{Habits, PauseKind};
use crate::base::{Bytes, Moment, Prompt, RankId, Request};

/// The grid begins here, and each offset is an eighth further than the last.
const FIRST_OFFSET: u32 = 1024;
/// Clients rewrite the end of a prompt, so an anchor is no further into it than this.
const ANCHOR_SHARE: f64 = 0.8;
/// An idle conversation is forgotten after so many later turns, or so long.
const MAX_TURNS: usize = 8192;
const MAX_PAUSE: Duration = Duration::from_secs(600);
/// More than fit in a cache, since small prompts are not tracked.
const MAX_RESIDENTS: usize = 512;
const SETTLE_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Conversations {
    pub habits: Habits,
    by_anchor: HashMap<u64, Conversation>,
    by_name: HashMap<u64, u64>,
    /// Oldest first.
    ended: VecDeque<(Turn, Moment)>,
    /// The idle ones whose cache each rank should keep.
    residents: HashMap<RankId, Vec<Resident>>,
    serial: u64,
    next_settling: Moment,
}

#[derive(Clone, Copy, Debug)]
struct Conversation {
    /// That of its latest turn.
    serial: u64,
    rank: RankId,
    /// See [`Request::conversation`].
    name: Option<u64>,
    priority: i32,
    /// Its size, and the prefix that was cached before it began, such as a system prompt.
    size: Bytes,
    shared: Bytes,
    kind: PauseKind,
    tokens_per_byte: Option<f64>,
    /// None while its request runs.
    idle_since: Option<Moment>,
}

#[derive(Clone, Copy, Debug)]
struct Resident {
    anchor: u64,
    /// What it does not share with others.
    bytes: Bytes,
    priority: i32,
    idle_since: Moment,
    live_until: Moment,
}

/// A request's place in its conversation. It lapses when a later turn begins.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    anchor: u64,
    serial: u64,
    pub called_tool: bool,
    /// Of the last prompt that an engine counted. Conversations differ in this more than one does from turn to turn.
    pub tokens_per_byte: Option<f64>,
}

impl Conversations {
    /// The anchor of the conversation that a request continues. Its name counts only if the prompt itself shows none,
    /// and only for one that is idle, since several agents may share a name.
    pub fn find(&self, Request { prompt, conversation, .. }: &Request) -> Option<u64> {
        let is_idle = |anchor: &u64| self.by_anchor.get(anchor).is_some_and(|it| it.idle_since.is_some());
        let by_prompt = anchors(prompt, prompt.bytes()).find(|anchor| self.by_anchor.contains_key(anchor));
        by_prompt.or_else(|| self.by_name.get(&(*conversation)?).copied().filter(is_idle))
    }

    /// The rank that served the last turn of the request's conversation.
    pub fn rank_of(&self, request: &Request) -> Option<RankId> {
        Some(self.by_anchor.get(&self.find(request)?)?.rank)
    }

    /// How much of the request's prompt was in the last turn of its conversation.
    pub fn repeated(&self, Request { prompt, .. }: &Request) -> Bytes {
        let last = anchors(prompt, prompt.bytes()).find_map(|anchor| self.by_anchor.get(&anchor));
        last.map_or(Bytes::ZERO, |last| last.size.min(prompt.bytes().into()))
    }

    /// A request has been placed on a `rank` that had so much of its prompt `cached`.
    pub fn begin(&mut self, rank: RankId, request: &Request, cached: Bytes, now: Moment) -> Option<Turn> {
        let Request { ref prompt, conversation: name, priority, .. } = *request;
        let anchor = anchors(prompt, (f64::from(prompt.bytes()) * ANCHOR_SHARE) as u32).next()?;
        let last = self.find(request).and_then(|anchor| self.forget(anchor));
        // An earlier branch of the same conversation may be in the way.
        self.forget(anchor);
        let size = prompt.bytes().into();
        let pause = last.and_then(|last| Some((last.kind, now.ms_since(last.idle_since?))));
        let was_live = last.is_some() && pause.is_none_or(|(kind, pause)| pause < self.habits.live_for(kind));
        self.habits.note_turn(size, was_live);
        pause.into_iter().for_each(|(kind, pause)| self.habits.pauses(kind).note_return(pause));

        self.serial += 1;
        let serial = self.serial;
        let shared = last.map_or(cached, |last| last.shared.min(cached));
        let kind = PauseKind { has_returned: last.is_some(), called_tool: false };
        let tokens_per_byte = last.and_then(|last| last.tokens_per_byte);
        let conversation =
            Conversation { serial, rank, name, priority, size, shared, kind, tokens_per_byte, idle_since: None };
        self.by_anchor.insert(anchor, conversation);
        self.by_name.extend(name.map(|name| (name, anchor)));
        Some(Turn { anchor, serial, called_tool: false, tokens_per_byte })
    }

    /// A turn has left its rank, with its prompt `computed` or not.
    pub fn end(&mut self, turn: Turn, computed: bool, now: Moment) {
        let Some(conversation) = self.of(turn) else { return };
        conversation.idle_since = Some(now);
        conversation.kind.called_tool = turn.called_tool;
        conversation.tokens_per_byte = turn.tokens_per_byte;
        let Conversation { rank, priority, size, shared, kind, .. } = *conversation;
        if !computed {
            self.forget(turn.anchor);
            return;
        }
        self.ended.push_back((turn, now));
        if self.ended.len() > MAX_TURNS {
            self.forget_oldest(now);
        }
        let live_until = now + self.habits.live_for(kind);
        let residents = self.residents.entry(rank).or_default();
        residents.retain(|resident| now < resident.live_until);
        if residents.len() < MAX_RESIDENTS {
            let bytes = size.saturating_sub(shared);
            residents.push(Resident { anchor: turn.anchor, bytes, priority, idle_since: now, live_until });
        }
    }

    /// The size of the idle conversations on a rank that a request must respect: those that are live in the `time`
    /// since the rank last lost its cache, have at least its `priority`, and are not its `own`.
    pub fn live_bytes(&self, rank: RankId, time: Range<Moment>, priority: i32, own: Option<u64>) -> Bytes {
        let residents = self.residents.get(&rank).into_iter().flatten();
        let live = residents.filter(|it| time.start <= it.idle_since && time.end < it.live_until);
        live.filter(|it| it.priority >= priority && Some(it.anchor) != own).map(|it| it.bytes).sum()
    }

    /// Forgets the conversations whose turn runs on a rank that is not here, since nothing will end it.
    pub fn retain_running_on(&mut self, is_here: impl Fn(RankId) -> bool) {
        self.residents.retain(|&rank, _| is_here(rank));
        let is_lost = |it: &Conversation| it.idle_since.is_none() && !is_here(it.rank);
        let lost: Vec<_> = self.by_anchor.iter().filter(|(_, it)| is_lost(it)).map(|(&anchor, _)| anchor).collect();
        lost.into_iter().for_each(|anchor| _ = self.forget(anchor));
    }

    /// Brings what is known of pauses up to date. Those that have not ended count too, or the short ones would prevail.
    pub fn settle(&mut self, now: Moment) {
        if now < self.next_settling || self.ended.is_empty() {
            return;
        }
        self.next_settling = now + SETTLE_PERIOD;
        while self.ended.front().is_some_and(|&(_, ended)| now >= ended + MAX_PAUSE) {
            self.forget_oldest(now);
        }
        for (kind, since) in self.by_anchor.values().filter_map(|it| Some((it.kind, it.idle_since?))) {
            self.habits.pauses(kind).note_idle(now.ms_since(since));
        }
        self.habits.settle();
    }

    fn of(&mut self, turn: Turn) -> Option<&mut Conversation> {
        self.by_anchor.get_mut(&turn.anchor).filter(|conversation| conversation.serial == turn.serial)
    }

    fn forget_oldest(&mut self, now: Moment) {
        if let Some((turn, ended)) = self.ended.pop_front()
            && let Some(&mut Conversation { kind, .. }) = self.of(turn)
        {
            self.forget(turn.anchor);
            self.habits.pauses(kind).note_forgotten(now.ms_since(ended));
        }
    }

    fn forget(&mut self, anchor: u64) -> Option<Conversation> {
        let conversation = self.by_anchor.remove(&anchor)?;
        if let Some(name) = conversation.name.filter(|name| self.by_name.get(name) == Some(&anchor)) {
            self.by_name.remove(&name);
        }
        self.residents.entry(conversation.rank).and_modify(|all| all.retain(|it| it.anchor != anchor));
        Some(conversation)
    }
}

/// The hashes of the blocks that hold the grid's offsets, from a `limit` down.
fn anchors(prompt: &Prompt, limit: u32) -> impl Iterator<Item = u64> {
    static GRID: LazyLock<Vec<u32>> =
        LazyLock::new(|| std::iter::successors(Some(FIRST_OFFSET), |offset| offset.checked_add(offset / 8)).collect());
    let blocks = prompt.blocks();
    let block_at =
        move |&offset| blocks.get(blocks.partition_point(|block| block.end < offset)).map(|block| block.hash);
    GRID[..GRID.partition_point(|&offset| offset <= limit)].iter().rev().filter_map(block_at)
}
