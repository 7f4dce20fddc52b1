//! One engine's feed of events: whether it can be believed, and which request each store belongs to.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use foldhash::HashMap;

use super::{
    event::{CacheEvent, Session, Store, Tagging},
    mirror::{Anchor, Mirror, Reach},
    tag::Tag,
};
use crate::base::{Moment, Prompt, Tokens};

/// A request's last stores may come this long after its end.
const GRACE: Duration = Duration::from_secs(2);
const MAX_SESSIONS: usize = 16_384;
/// The feed is no longer believed after so many new prompts in a row were served with no store at all.
const MAX_UNECHOED: u32 = 8;
/// An engine stores blocks for a prompt with so many new tokens, unless its blocks are nearly as large.
const SURELY_STORED: Tokens = Tokens(256.0);
/// A client could imitate a tag. One that claims more text for its tokens, or less, is ignored.
const BYTES_PER_TOKEN: RangeInclusive<f64> = 0.02..=64.0;

#[derive(Debug, Default)]
pub(crate) struct Feed {
    pub mirror: Mirror,
    pub tagging: Option<Tagging>,
    /// Why no events come, if that is known.
    paused: Option<String>,
    pub has_echoed: bool,
    unechoed: u32,
    sessions: HashMap<u64, Expected>,
    next_expiry: Moment,
}

/// The stores that come under one session id.
#[derive(Debug, Default)]
struct Expected {
    /// None if the picker has not seen the request, or several are open under this id.
    prompt: Option<Arc<Prompt>>,
    open: u32,
    until: Moment,
    /// The last block so far, and where it is.
    bound: Option<(u64, Anchor)>,
}

/// Where a prompt ends among the engine's blocks.
#[derive(Debug)]
pub(crate) enum Binding {
    Prompt(Arc<Prompt>, Anchor),
    /// Of a prompt that the picker has not seen, only its tag tells.
    Marks(Tag, Anchor),
}

impl Feed {
    #[inline]
    pub fn is_believed(&self) -> bool {
        self.has_echoed && self.paused.is_none() && self.unechoed < MAX_UNECHOED
    }

    /// Why the feed is not believed, if it is not.
    pub fn doubt(&self) -> Option<&str> {
        match (&self.paused, self.tagging) {
            (Some(reason), _) => Some(reason),
            _ if self.unechoed >= MAX_UNECHOED => Some("its events do not name usher's requests"),
            (None, Some(_)) if !self.has_echoed => Some("its events have not named a request yet"),
            (None, None) if !self.is_believed() => Some("no KV events are read from it"),
            _ => None,
        }
    }

    /// How much is stored of the first `bytes` of the anchor's prompt. None if the anchor is of a mirror that was forgotten.
    #[inline]
    pub fn reach(&self, anchor: &Anchor, bytes: u32) -> Option<Reach> {
        self.mirror.is_current(anchor).then(|| self.mirror.reach(anchor, anchor.tokens_at(bytes)))
    }

    pub fn follow(&mut self, tagging: Tagging) {
        self.tagging = Some(tagging);
        self.paused = None;
    }

    pub fn pause(&mut self, reason: String) {
        // The engine may come back with settings that give a tag a meaning.
        self.tagging = None;
        self.paused = Some(reason);
    }

    pub fn forget(&mut self) {
        self.mirror.forget();
        self.has_echoed = false;
    }

    /// A prompt is on its way to the engine, with a client's own `session` or a tag. Gives the key that events will use.
    pub fn expect(&mut self, session: Option<u64>, prompt: &Arc<Prompt>, now: Moment) -> Option<u64> {
        let key = session.or(prompt.blocks().last().map(|block| block.hash));
        let key = self.tagging.and(key).filter(|_| prompt.unindexed == 0)?;
        self.expire(now);
        let expected = self.sessions.entry(key).or_default();
        let is_alone = expected.open == 0
            || expected.prompt.as_ref().is_some_and(|open| open.blocks().last() == prompt.blocks().last());
        *expected =
            Expected { prompt: is_alone.then(|| prompt.clone()), open: expected.open + 1, until: now, bound: None };
        Some(key)
    }

    /// Takes the engine's counts for that request. Returns its anchor if that has moved.
    pub fn correct(&mut self, key: u64, tokens: u32, cached: Option<u32>) -> Option<Anchor> {
        let (_, anchor) = self.sessions.get_mut(&key).filter(|expected| expected.prompt.is_some())?.bound.as_mut()?;
        *anchor = self.mirror.correct(*anchor, tokens, cached)?;
        Some(*anchor)
    }

    /// That request has ended, after the engine `computed` so much of it. Returns whether its prompt has been bound.
    pub fn release(&mut self, key: u64, computed: Tokens, now: Moment) -> bool {
        let Some(expected) = self.sessions.get_mut(&key) else { return false };
        expected.open = expected.open.saturating_sub(1);
        expected.until = now + GRACE;
        let was_stored = computed > SURELY_STORED.max((2 * self.mirror.block_tokens()).into());
        self.unechoed = self.unechoed.saturating_add((was_stored && expected.bound.is_none()).into());
        expected.bound.is_some() && expected.prompt.is_some()
    }

    pub fn apply(&mut self, events: &[CacheEvent], tokens_per_byte: f64, now: Moment, bindings: &mut Vec<Binding>) {
        self.expire(now);
        for event in events {
            match event {
                CacheEvent::Stored(store) => bindings.extend(self.store(store, tokens_per_byte, now)),
                CacheEvent::Removed { hashes, tier, group } => self.mirror.remove(hashes, *tier, *group),
                CacheEvent::Cleared { all_tiers } => self.mirror.clear(*all_tiers),
            }
        }
    }

    /// A prompt ends at its first store, or at its last of several blocks. Single blocks after those are the response.
    fn store(&mut self, store: &Store, tokens_per_byte: f64, now: Moment) -> Option<Binding> {
        if self.has_echoed {
            // The feed is alive, and some of an engine's routes may drop the tag.
            self.unechoed = 0;
        }
        let key = store.session.as_ref().map(Session::key);
        let tag = if let Some(Session::Tag(tag)) = &store.session { Some(tag) } else { None };
        let prompt = key.and_then(|key| self.sessions.get(&key)?.prompt.as_ref());
        let bytes = prompt.map(|prompt| prompt.bytes()).or(tag.map(|tag| tag.last().end));
        let likely_tokens = (f64::from(bytes.unwrap_or(0)) * tokens_per_byte) as u32;
        let last = self.mirror.store(store, likely_tokens)?;
        let anchor = self.mirror.anchor(last, bytes?);

        let has_room = self.sessions.len() < MAX_SESSIONS || self.sessions.contains_key(&key?);
        let expected = self.sessions.entry(key.filter(|_| has_room)?).or_default();
        expected.until = now + GRACE;
        if let Some((end, Anchor { tokens, .. })) = expected.bound {
            // Where a block is a token, a response comes as several blocks too. It leads away from the prompt's size.
            let is_closer = anchor.tokens.abs_diff(likely_tokens) <= tokens.abs_diff(likely_tokens);
            let is_prefill = store.hashes.len() > 1 && (store.block_tokens > 1 || is_closer);
            if !is_prefill || store.parent != Some(end) {
                return None;
            }
        }
        expected.bound = store.hashes.last().map(|&hash| (hash, anchor));
        self.has_echoed = true;
        self.unechoed = 0;
        match &expected.prompt {
            Some(prompt) => Some(Binding::Prompt(prompt.clone(), anchor)),
            None if BYTES_PER_TOKEN.contains(&(f64::from(anchor.bytes) / f64::from(anchor.tokens))) => {
                Some(Binding::Marks(tag?.clone(), anchor))
            }
            None => None,
        }
    }

    fn expire(&mut self, now: Moment) {
        // A replay brings many sessions at once.
        if now >= self.next_expiry || self.sessions.len() == MAX_SESSIONS {
            let is_full = self.sessions.len() == MAX_SESSIONS;
            self.sessions.retain(|_, expected| expected.open > 0 || (now < expected.until && !is_full));
            self.next_expiry = now + GRACE;
        }
    }
}
