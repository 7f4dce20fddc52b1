//! What a policy is given to score ranks with.

use super::mechanism::Mechanism;
use crate::{
    base::{Bytes, Millis, Moment, Part, Request, Role, Slo, Tokens},
    cache::Overlap,
    health::Attempt,
    latency::Start,
    models::Serving,
    queue::Pressure,
    server::{Estimates, Fleet, Kind, Rank, Server, Size},
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Context<'a> {
    pub fleet: &'a Fleet,
    pub estimates: &'a Estimates,
    pub request: &'a Request,
    pub serving: Serving<'a>,
    /// Whether the request's model is an adapter, or may be one.
    pub is_adapter: bool,
    pub kind: Kind,
    pub part: Part,
    /// If set, servers of other revisions are left out.
    pub revision: Option<&'a str>,
    pub size: Size,
    /// Where the same prompt has just failed.
    pub failed: &'a [Attempt],
    /// How many requests wait for this pool.
    pub queued: usize,
    /// Whether the request competes with another priority or tenant.
    pub is_contended: bool,
    /// Whether it must leave room for others: it is late, or a higher priority may come.
    pub is_outranked: bool,
    /// Whether a lower priority is waiting.
    pub outranks: bool,
    /// Whether a tenant that has been served less than its own is missing its targets.
    pub deprives: bool,
    /// Whether other replicas send requests to the pool, and tell of them.
    pub has_replicas: bool,
    pub pressure: Pressure,
    pub now: Moment,
    pub waited: Millis,
    /// Whether the request may still wait for the best rank, rather than take the best that has room.
    pub is_patient: bool,
    /// The longest that it may be put back for the sake of others.
    pub may_defer: Millis,
    /// How many requests the pool has routed, and a random number that changes with that count.
    pub turn: u64,
    pub salt: u64,
    pub without: Option<Mechanism>,
}

/// A rank that may serve the request, before it is scored.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prospect<'a> {
    pub server: &'a Server,
    pub rank: &'a Rank,
    pub overlap: Overlap,
    /// See [`Match::known`](crate::cache::Match::known).
    pub known: Option<(u32, u32)>,
}

impl<'a> Context<'a> {
    /// The servers that have the request's model and the role for its part.
    pub fn servers(&self) -> impl Iterator<Item = &'a Server> {
        let model = self.request.model.as_deref().unwrap_or_default();
        self.fleet.serving(self.serving, model).filter(|server| self.has_part_for(server))
    }

    pub fn has_part_for(&self, Server { endpoint, .. }: &Server) -> bool {
        self.part.suits(endpoint.role) && self.revision.zip(endpoint.revision.as_deref()).is_none_or(|(a, b)| a == b)
    }

    /// Only a request that will show whether an engine works is a probe, and none that has failed already.
    #[inline]
    pub fn is_probe(&self, Prospect { server, rank, .. }: &Prospect) -> bool {
        let peers = &self.fleet.estimates(server.endpoint.role).peers;
        server.wants_probe(rank, peers, self.now) && self.kind == Kind::Inference && self.failed.is_empty()
    }

    pub fn uses(&self, mechanism: Mechanism) -> bool {
        self.without != Some(mechanism)
    }

    pub fn has_failed_on(&self, server: &Server) -> bool {
        self.failed.iter().any(|&(id, _)| id == server.id())
    }

    /// The same request, as far as one server of a pair does it.
    pub fn for_part(self, part: Part) -> Self {
        if part != Part::Prefill {
            return Self { part, ..self };
        }
        let estimates = if self.fleet.has_prefillers() { self.fleet.estimates(Role::Prefill) } else { self.estimates };
        let size = Size { tokens: estimates.tokens(self.size.bytes), output: Tokens(1.0), ..self.size };
        Self { part, estimates, size, ..self }
    }

    pub fn tokens(&self, bytes: Bytes) -> Tokens {
        self.estimates.tokens(bytes)
    }

    #[inline]
    pub fn prefill(&self, Prospect { rank, overlap, .. }: &Prospect) -> Millis {
        rank.timing(self.estimates).prefill(self.size.tokens, self.tokens(overlap.cached))
    }

    /// The request's targets, if it is to be judged by them.
    #[inline]
    pub fn slo(&self) -> Option<&'a Slo> {
        self.request.open_slo().filter(|_| self.kind == Kind::Inference)
    }

    /// Once the prefills ahead of the request are done. On a decoder, it counts from the end of the request's own.
    pub fn time_to_first_token(&self, prospect @ Prospect { rank, .. }: &Prospect) -> Millis {
        let start = Start {
            tokens: self.size.tokens,
            cached: self.tokens(prospect.overlap.cached),
            computes: self.part != Part::Decode,
            step: rank.step(self.estimates),
            is_mid_step: rank.load.requests > 0,
        };
        let link = &self.fleet.estimates(Role::Decode).transfer;
        let transfer = if self.part == Part::Whole { Millis::ZERO } else { link.of(start.uncached(), self.now) };
        rank.timing(self.estimates).of(start.work()) + transfer
    }

    /// Whether the rank has most of the prompt.
    pub fn is_at_home(&self, prospect: &Prospect) -> bool {
        prospect.overlap.cached + prospect.overlap.cached > self.size.bytes
    }

    /// The part of the prompt that the rank would have to prefill.
    pub fn uncached(&self, prospect: &Prospect) -> Tokens {
        self.size.tokens - self.tokens(prospect.overlap.cached)
    }
}

/// Hashes two hashes. Replicas must agree on it, so it has no random state.
pub(crate) fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a ^ b) * 0x9e37_79b9_7f4a_7c15;
    (product as u64 ^ (product >> 64) as u64).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

/// A hash as a number from 0 to 1.
pub(super) fn share_of(hash: u64) -> f64 {
    (hash >> 11) as f64 / (1u64 << 53) as f64
}
