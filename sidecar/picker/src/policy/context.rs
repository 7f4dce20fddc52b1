//! What a policy is given to score endpoints with.

use crate::{
    Request,
    clock::Moment,
    disaggregation::Part,
    endpoint::EndpointState,
    estimates::PoolEstimates,
    in_flight::Kind,
    index::Overlap,
    pool::{Pool, Wanted},
    retries::Attempt,
    size::Size,
    units::{Bytes, Millis, Tokens},
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct ScoringContext<'a> {
    pub pool: &'a Pool,
    /// Those of the request's family.
    pub estimates: &'a PoolEstimates,
    pub request: &'a Request,
    /// The rank that its client has chosen.
    pub rank: Option<u16>,
    /// See [`Request::conversation`](crate::Request::conversation).
    pub conversation: Option<u64>,
    pub kind: Kind,
    pub part: Part,
    /// Where the same prompt has just failed.
    pub failed: &'a [Attempt],
    /// How many requests wait in the picker.
    pub queued: usize,
    /// Whether the request competes with another priority or tenant.
    pub contended: bool,
    pub size: Size,
    pub now: Moment,
    pub waited: Millis,
    /// Whether the request may still wait for the best endpoint, rather than take the best that has room.
    pub patient: bool,
    /// The longest that it may be put back for the sake of others.
    pub may_defer: Millis,
    /// Whether a higher priority has been seen lately.
    pub outranked: bool,
    /// Whether a lower priority is waiting.
    pub outranks: bool,
    /// How many requests have been routed, and a random number that changes with that count.
    pub turn: u64,
    pub salt: u64,
}

/// An endpoint that may serve the request, before it is scored.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prospect {
    /// The endpoint's position in the pool.
    pub position: usize,
    pub overlap: Overlap,
}

impl ScoringContext<'_> {
    pub fn endpoint(&self, prospect: &Prospect) -> &EndpointState {
        &self.pool.members()[prospect.position]
    }

    /// Only a request that will show whether an engine works is a probe, and none that has failed already.
    pub fn may_probe(&self) -> bool {
        self.kind == Kind::Inference && self.failed.is_empty()
    }

    pub fn wanted(&self) -> Wanted<'_> {
        Wanted {
            request: self.request,
            part: self.part,
            failed: self.failed,
            may_probe: self.may_probe(),
            rank: self.rank,
        }
    }

    /// The same request, as far as one endpoint of a pair does it.
    pub fn for_part(self, part: Part) -> Self {
        if part != Part::Prefill {
            return Self { part, ..self };
        }
        let prefillers = self.pool.estimates(self.pool.family_of(self.request.model.as_deref()).prefillers());
        let estimates = if prefillers.members > 0 { prefillers } else { self.estimates };
        let size = Size { tokens: estimates.tokens(self.size.bytes), output: Tokens(1.0), ..self.size };
        Self { part, estimates, size, rank: None, ..self }
    }

    pub fn tokens(&self, bytes: Bytes) -> Tokens {
        self.estimates.tokens(bytes)
    }

    /// The part of the prompt that the endpoint would have to prefill.
    pub fn uncached(&self, prospect: &Prospect) -> Tokens {
        self.size.tokens - self.tokens(prospect.overlap.cached)
    }
}

/// Hashes two hashes. Replicas must agree on it, so it has no random state.
pub(crate) fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a ^ b) * 0x9e37_79b9_7f4a_7c15;
    (product as u64 ^ (product >> 64) as u64).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}
