//! Keeps each rank's list of the idle conversations that it holds in step with the fleet's record of conversations.

use super::fleet::Fleet;
use crate::{
    base::{Bytes, Moment, RankId, Request, Role},
    cache::Turn,
};

/// A prompt that takes less than this share of a cache is not worth following.
const MIN_CACHE_SHARE: f64 = 1.0 / 256.0;

impl Fleet {
    /// A request has been placed on a rank that had so much of its prompt `cached`.
    pub(super) fn begin_turn(&mut self, id: RankId, request: &Request, cached: Bytes, now: Moment) -> Option<Turn> {
        let (rank, estimates) = self.rank(id)?;
        let is_large = estimates.tokens(request.prompt.bytes()) >= rank.cache.known_capacity? * MIN_CACHE_SHARE;
        let turn = is_large.then(|| self.conversations.begin(id, request, cached, now))?;
        self.evict_forgotten();
        turn
    }

    /// The turn has left its rank, with its prompt `computed` or not.
    pub(super) fn end_turn(&mut self, turn: Turn, computed: bool, now: Moment) {
        if let Some((id, resident)) = self.conversations.end(turn, computed, now) {
            self.rank(id).into_iter().for_each(|(rank, _)| rank.cache.residents.add(resident, now));
        }
        self.evict_forgotten();
    }

    pub(super) fn settle_habits(&mut self, now: Moment) {
        self.conversations.settle(now);
        self.evict_forgotten();
    }

    pub fn has_prefillers(&self) -> bool {
        self.estimates(Role::Prefill).peers.ranks > 0
    }

    fn evict_forgotten(&mut self) {
        while let Some((id, anchor)) = self.conversations.forgotten.pop() {
            self.rank(id).into_iter().for_each(|(rank, _)| rank.cache.residents.remove(anchor));
        }
    }
}
