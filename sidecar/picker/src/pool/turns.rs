//! Follows conversations from one turn to the next, and from one endpoint to another.

use std::time::Duration;

use super::{
    Pool,
    conversations::{Conversation, Conversations, Lineage, Turn, anchor_of},
};
use crate::{Prompt, clock::Moment, endpoint::Resident, habits::PauseKind, units::Bytes};

/// A prompt that takes less than this share of a cache is not worth following.
const MIN_CACHE_SHARE: f64 = 1.0 / 256.0;
/// An idle conversation is forgotten after so many later turns, or so long.
const MAX_TURNS: usize = 8192;
const MAX_PAUSE: Duration = Duration::from_secs(600);
const SETTLE_PERIOD: Duration = Duration::from_secs(1);

impl Pool {
    /// See [`Conversations::find`].
    pub fn conversation_of(&self, prompt: &Prompt, session: Option<u64>) -> Option<u64> {
        self.conversations.find(prompt, session)
    }

    /// A prompt has been placed on the endpoint at `position`, which had so much of it `cached`.
    pub fn begin_turn(
        &mut self,
        position: usize,
        prompt: &Prompt,
        cached: Bytes,
        lineage: Lineage,
        now: Moment,
    ) -> Option<Turn> {
        let (endpoint, estimates) = self.with_estimates(position)?;
        let (size, least) = (Bytes::from(prompt.bytes()), endpoint.cache().known_capacity()? * MIN_CACHE_SHARE);
        let (endpoint, family) = (estimates.tokens(size) >= least).then(|| (endpoint.id(), endpoint.family()))?;
        let anchor = anchor_of(prompt)?;

        let last = self.conversation_of(prompt, lineage.session).and_then(|anchor| self.forget_conversation(anchor));
        // An earlier branch of the same conversation may be in the way.
        self.forget_conversation(anchor);
        let habits = &mut self.families.get_mut(family).habits;
        let pause = last.and_then(|last| Some((last.kind, now.ms_since(last.idle_since?))));
        habits.note_turn(size, last.is_some() && pause.is_none_or(|(kind, pause)| pause < habits.live_for(kind)));
        pause.into_iter().for_each(|(kind, pause)| habits.pauses(kind).note_return(pause));

        let Conversations { by_anchor, by_session, serial, .. } = &mut self.conversations;
        *serial += 1;
        let shared = last.map_or(cached, |last| last.shared.min(cached));
        let kind = PauseKind { has_returned: last.is_some(), called_tool: false };
        by_anchor.insert(
            anchor,
            Conversation { serial: *serial, endpoint, family, lineage, size, shared, kind, idle_since: None },
        );
        by_session.extend(lineage.session.map(|session| (session, anchor)));
        Some(Turn { anchor, serial: *serial })
    }

    pub fn note_tool_call(&mut self, turn: Turn) {
        self.conversations.of(turn).into_iter().for_each(|conversation| conversation.kind.called_tool = true);
    }

    /// The turn has left its endpoint, with its prompt `computed` or not.
    pub fn end_turn(&mut self, turn: Turn, computed: bool, now: Moment) {
        let Some(conversation) = self.conversations.of(turn) else { return };
        conversation.idle_since = Some(now);
        let Conversation { endpoint, lineage, size, shared, kind, .. } = *conversation;
        let Some((endpoint, estimates)) = self.by_id(endpoint).filter(|_| computed) else {
            self.forget_conversation(turn.anchor);
            return;
        };
        let (bytes, live_until) = (size.saturating_sub(shared), now + estimates.habits.live_for(kind));
        endpoint
            .cache_mut()
            .residents
            .add(Resident { anchor: turn.anchor, bytes, priority: lineage.priority, live_until }, now);
        self.conversations.ended.push_back((turn, now));
        if self.conversations.ended.len() > MAX_TURNS {
            self.forget_oldest_turn(now);
        }
    }

    /// Brings what is known of pauses up to date. Those that have not ended count too, or the short ones would prevail.
    pub(super) fn settle_habits(&mut self, now: Moment) {
        if now < self.conversations.next_settling || self.conversations.ended.is_empty() {
            return;
        }
        self.conversations.next_settling = now + SETTLE_PERIOD;
        while self.conversations.ended.front().is_some_and(|&(_, ended)| now >= ended + MAX_PAUSE) {
            self.forget_oldest_turn(now);
        }
        for Conversation { family, kind, idle_since, .. } in self.conversations.by_anchor.values() {
            if let Some(since) = *idle_since {
                self.families.get_mut(*family).habits.pauses(*kind).note_idle(now.ms_since(since));
            }
        }
        self.families.all_mut().for_each(|estimates| estimates.habits.settle());
    }

    fn forget_oldest_turn(&mut self, now: Moment) {
        if let Some((turn, ended)) = self.conversations.ended.pop_front()
            && self.conversations.of(turn).is_some()
            && let Some(Conversation { family, kind, .. }) = self.forget_conversation(turn.anchor)
        {
            self.families.get_mut(family).habits.pauses(kind).note_forgotten(now.ms_since(ended));
        }
    }

    fn forget_conversation(&mut self, anchor: u64) -> Option<Conversation> {
        let Conversations { by_anchor, by_session, .. } = &mut self.conversations;
        let conversation = by_anchor.remove(&anchor)?;
        if let Some(session) = conversation.lineage.session.filter(|session| by_session.get(session) == Some(&anchor)) {
            by_session.remove(&session);
        }
        if let Some((endpoint, _)) = self.by_id(conversation.endpoint) {
            endpoint.cache_mut().residents.remove(anchor);
        }
        Some(conversation)
    }
}
