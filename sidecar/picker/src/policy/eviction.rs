//! What a prompt costs by pushing others out of a cache.

use super::{
    context::{Context, Prospect},
    residence::{Displacement, Residence},
};
use crate::base::{Millis, Tokens};

/// Evicting a live conversation makes it evict another when it returns, and so on: the charge must be heavy to keep a
/// rank out of that spiral. It falls steeply with the hit ratio, and halves for prefixes that have been idle
/// for so many times the usual gap between turns.
const FACTOR: f64 = 250.0;
const STALE_AFTER_GAPS: f64 = 5.0;

#[derive(Clone, Copy, Debug)]
pub(super) enum Eviction {
    /// Caches hold few conversations, and the live ones are counted.
    Counted(Residence),
    /// Otherwise the age of what a cache will evict next says how likely that is to be missed.
    ByAge { factor: f64, stale_after: Millis },
}

impl Eviction {
    /// `others_share` of the requests come from other senders, whose prompts the index lacks.
    pub fn new(context: &Context, prospects: &[Prospect], others_share: f64) -> Self {
        let reuse = &context.estimates.reuse;
        let by_age = || Self::ByAge {
            factor: FACTOR * reuse.hit_ratio.known().unwrap_or(0.0).powi(4) * (1.0 - others_share).powi(2),
            stale_after: Millis(reuse.gap.known().unwrap_or(0.0).max(1.0)) * STALE_AFTER_GAPS,
        };
        Residence::new(context, prospects).map_or_else(by_age, Self::Counted)
    }

    /// What a decoder evicts may come back by a transfer, which takes so long for each token.
    #[inline]
    pub fn of(&self, context: &Context, prospect: &Prospect, transfer: Option<Millis>) -> Displacement {
        match (*self, prospect.rank.cache.eviction_edge) {
            (Self::Counted(residence), _) => residence.displacement(context, prospect),
            (Self::ByAge { .. }, None) => Displacement::default(),
            (Self::ByAge { factor, stale_after }, Some(used)) => {
                let evicted = context.uncached(prospect);
                let prefill = prospect.rank.timing(context.estimates).prefill(evicted, Tokens::ZERO);
                let refill = transfer.map_or(prefill, |per_token| prefill.min(per_token * evicted.0));
                let staleness = context.now.ms_since(used) / stale_after;
                Displacement { cost: refill * (factor / (1.0 + staleness * staleness)), defers: false }
            }
        }
    }
}
