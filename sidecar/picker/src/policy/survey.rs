//! What the default rule needs to know of the candidates as a whole, to judge one of them against the others.

use super::context::{Context, Prospect};
use crate::{base::Tokens, capacity::ExternalLoad};

/// A rank may hold this many times the requests of its peers, and one more, and a standard deviation more.
const BOUNDED_LOAD: f64 = 1.25;

#[derive(Clone, Copy, Debug)]
pub(super) struct Survey {
    /// The mean external load. It stands in for the metrics of a rank that has none.
    pub typical: ExternalLoad,
    /// The mean share of requests that others sent.
    pub others_share: f64,
    /// The largest limit on running requests. It stands in for that of a rank which has shown none.
    pub slots: Option<u32>,
    /// The requests on all candidates and in the queue, and their engines.
    requests: f64,
    engines: f64,
}

impl Survey {
    pub fn new(context: &Context, prospects: &[Prospect]) -> Self {
        let estimates = context.estimates;
        let now = context.now;
        let mut sum = ExternalLoad::default();
        let mut shares = 0.0;
        let mut count = 0.0_f64;
        let mut slots = None;
        let mut requests = 0.0;
        let mut engines = 0.0;
        for Prospect { rank, .. } in prospects {
            requests += f64::from(rank.load.requests);
            engines += rank.engines();
            let Some(external) = rank.external_load(estimates, now) else { continue };
            slots = slots.max(rank.gauges.slots.confirmed());
            if external.requests > 0.0 {
                sum.requests += external.requests;
                shares += external.requests / (external.requests + f64::from(rank.load.requests));
            }
            sum.kv_tokens += external.kv_tokens.max(Tokens::ZERO);
            count += 1.0;
        }
        let count = count.max(1.0);
        Self {
            typical: ExternalLoad { requests: sum.requests / count, kv_tokens: sum.kv_tokens * count.recip() },
            others_share: shares / count,
            slots,
            requests: requests + context.queued as f64 + sum.requests / count * prospects.len() as f64,
            engines,
        }
    }

    pub fn requests_per_engine(&self) -> f64 {
        self.requests / self.engines
    }

    /// How far a rank with so many `requests` and `engines` is beyond its bound, as a multiple of its peers' requests.
    /// No model has a say in this.
    #[inline]
    pub fn surplus(&self, requests: f64, engines: f64) -> f64 {
        if engines >= self.engines {
            return 0.0;
        }
        let fair = (self.requests - requests).max(0.0) / (self.engines - engines) * engines;
        (requests - fair * BOUNDED_LOAD - fair.sqrt() - 1.0).max(0.0) / (fair + 1.0)
    }
}
