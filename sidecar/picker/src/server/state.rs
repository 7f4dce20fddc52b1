//! One model server: what its ranks have in common.

use std::time::Duration;

use super::{estimates::Estimates, numbering::Numbering, rank::Rank};
use crate::{
    base::{Abilities, Endpoint, Metrics, Moment, RankId},
    health::{Health, Peers},
    latency::OwnTiming,
    models::ServedModels,
};

/// A request that has no answer stands in for a probe, for this long.
const PROBE_LIFE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct Server {
    pub endpoint: Endpoint,
    pub health: Health,
    pub models: ServedModels,
    /// Whether the server is over an operator's ceiling.
    pub is_avoided: bool,
    pub abilities: Abilities,
    pub numbering: Numbering,
    /// Never empty.
    pub ranks: Vec<Rank>,
    pub(super) timing: OwnTiming,
}

impl Server {
    /// No other server or set of ranks has had this `serial`.
    pub fn new(endpoint: Endpoint, serial: u64) -> Self {
        Self {
            ranks: vec![Rank::new(RankId { serial, index: 0 }, endpoint.address)],
            endpoint,
            health: Health::default(),
            models: ServedModels::default(),
            is_avoided: false,
            abilities: Abilities::default(),
            numbering: Numbering::default(),
            timing: OwnTiming::default(),
        }
    }

    /// A server is known by its first rank, which it keeps for life.
    pub fn id(&self) -> RankId {
        self.ranks[0].id
    }

    pub fn requests(&self) -> u32 {
        self.ranks.iter().map(|rank| rank.load.requests).sum()
    }

    #[inline]
    pub fn wants_probe(&self, rank: &Rank, peers: &Peers, now: Moment) -> bool {
        self.health.wants_probe(peers, now)
            && rank.backlog.last_unanswered().is_none_or(|last| now >= last.sent + PROBE_LIFE)
    }

    /// Call this from time to time, since the pool's timing moves too.
    pub(super) fn retime(&mut self, estimates: &Estimates) {
        let own = self.timing.unlike(&estimates.fit.timing, estimates.peers.rounds);
        self.ranks.iter_mut().for_each(|rank| rank.own_timing = own);
    }

    /// What was found against a server whose role changes was measured by its old peers, and goes.
    pub fn describe(&mut self, endpoint: Endpoint) {
        if std::mem::replace(&mut self.endpoint, endpoint).role.decodes() != self.endpoint.role.decodes() {
            self.health.start_afresh();
        }
    }

    /// The server has turned out to have so many ranks. What was known of its one cache was of several.
    pub(super) fn set_ranks(&mut self, count: u16, serial: u64, now: Moment) {
        self.ranks.truncate(1);
        self.numbering = Numbering::default();
        self.ranks[0].cache.forget(now);
        self.ranks[0].gauges = Default::default();
        self.ranks.extend((1..count).map(|index| Rank::new(RankId { serial, index }, self.endpoint.address)));
    }

    /// There is a page for each rank.
    pub(super) fn scraped(&mut self, pages: Vec<Metrics>, estimates: &Estimates, now: Moment, staleness: Duration) {
        self.numbering.first_on_page = pages.first().map_or(0, |page| page.rank);
        let was_asleep = std::mem::replace(&mut self.health.is_asleep, pages.iter().any(|page| page.asleep));
        for (rank, page) in self.ranks.iter_mut().zip(pages) {
            if rank.has_restarted(&page) || (was_asleep && !self.health.is_asleep) {
                rank.cache.forget(now);
                self.health.start_afresh();
            }
            rank.scraped(page, estimates, now, staleness);
        }
    }

    /// A port that opens again belongs to a new process.
    pub(super) fn set_refusing(&mut self, is_refusing: bool, now: Moment) {
        if std::mem::replace(&mut self.health.is_refusing, is_refusing) && !is_refusing {
            self.ranks.iter_mut().for_each(|rank| rank.cache.forget(now));
            self.numbering = Numbering::default();
            self.health.start_afresh();
        }
    }
}
