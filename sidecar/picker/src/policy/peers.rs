//! Other routers' published rules, with their own default constants, as costs.

use crate::{
    Policy,
    choice::{Offer, Question},
    pod::Pod,
};

/// llm-d keeps to the pods with this share of the prompt, unless they are 18 s of prefill behind the others.
const LLM_D_AFFINITY: f64 = 0.8;
const LLM_D_MAX_LAG_TOKENS: f64 = 18.0 * 15_928.0;

/// SGLang follows a match above this share, unless the pool is out of balance by both measures.
const SGLANG_MATCH: f64 = 0.3;
const SGLANG_IMBALANCE: f64 = 64.0;
const SGLANG_IMBALANCE_RATIO: f64 = 1.5;

/// Puts a pod behind all that passed a filter.
const FILTERED_OUT: f64 = 1e9;

/// A rule, with what it needs to know of the candidates as a whole.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Peer {
    RoundRobin { next: usize },
    LeastRequest,
    Epp { fewest: f64, most: f64 },
    LlmD { sticky: bool },
    LongestMatch,
    Lmetric,
    Dynamo,
}

impl Peer {
    /// None for the default policy.
    pub fn new(policy: Policy, question: &Question, offers: &[Offer]) -> Option<Self> {
        let all = || offers.iter().map(|offer| (offer, question.pod(offer)));
        Some(match policy {
            Policy::Usher => return None,
            Policy::RoundRobin => {
                let next = offers.get((question.turn % offers.len().max(1) as u64) as usize);
                Self::RoundRobin { next: next.map_or(0, |offer| offer.pod) }
            }
            Policy::LeastRequest => Self::LeastRequest,
            Policy::Epp => {
                let (fewest, most) = range(all().filter_map(|(_, pod)| waiting(question, pod)));
                Self::Epp { fewest, most }
            }
            Policy::LlmD => {
                let holders = all().filter(|(offer, _)| share(question, offer) >= LLM_D_AFFINITY);
                let best_holder = range(holders.map(|(_, pod)| unanswered(question, pod))).0;
                let best = range(all().map(|(_, pod)| unanswered(question, pod))).0;
                Self::LlmD { sticky: best_holder - best <= LLM_D_MAX_LAG_TOKENS }
            }
            Policy::Sglang => {
                let (least, most) = range(all().map(|(_, pod)| f64::from(pod.load.requests)));
                let imbalanced = most - least > SGLANG_IMBALANCE && most > least * SGLANG_IMBALANCE_RATIO;
                let matched = offers.iter().any(|offer| share(question, offer) > SGLANG_MATCH);
                if matched && !imbalanced { Self::LongestMatch } else { Self::LeastRequest }
            }
            Policy::Lmetric => Self::Lmetric,
            Policy::Dynamo => Self::Dynamo,
        })
    }

    pub fn names(self) -> &'static [&'static str] {
        match self {
            Self::RoundRobin { .. } => &["turn"],
            Self::LeastRequest => &["in_flight"],
            Self::Epp { .. } => &["queue", "kv_usage", "prefix"],
            Self::LlmD { .. } => &["queued_tokens", "filtered_out"],
            Self::LongestMatch => &["uncached_tokens"],
            Self::Lmetric => &["tokens_times_requests"],
            Self::Dynamo => &["queued_tokens", "uncached_tokens", "active_tokens"],
        }
    }

    pub fn terms(self, question: &Question, offer: &Offer) -> [f64; 3] {
        let pod = question.pod(offer);
        let requests = f64::from(pod.load.requests);
        let queued = unanswered(question, pod);
        let uncached = question.size.tokens - question.tokens(offer.overlap.cached);
        match self {
            Self::RoundRobin { next } => {
                let pods = question.pool.members().len();
                [((offer.pod + pods - next) % pods) as f64, 0.0, 0.0]
            }
            Self::LeastRequest => [requests, 0.0, 0.0],
            Self::Epp { fewest, most } => {
                // The original takes the highest score. These are the points lost, and half for what is unknown.
                let queue = waiting(question, pod).map_or(0.5, |waiting| (waiting - fewest) / (most - fewest).max(1.0));
                let usage = pod.gauges.page(question.now).and_then(|page| page.kv_usage).unwrap_or(0.5);
                [2.0 * queue, 2.0 * usage, 3.0 * (1.0 - share(question, offer))]
            }
            Self::LlmD { sticky } => {
                [queued, if sticky && share(question, offer) < LLM_D_AFFINITY { FILTERED_OUT } else { 0.0 }, 0.0]
            }
            Self::LongestMatch => [uncached, 0.0, 0.0],
            Self::Lmetric => [(queued + uncached).max(1.0) * (requests + 1.0), 0.0, 0.0],
            Self::Dynamo => {
                let added = question.size.tokens - question.tokens(offer.overlap.pinned);
                [queued, uncached, pod.booked_kv_tokens(&question.pool.norms) + added]
            }
        }
    }
}

fn share(question: &Question, offer: &Offer) -> f64 {
    f64::from(offer.overlap.cached) / f64::from(question.size.bytes.max(1))
}

fn unanswered(question: &Question, pod: &Pod) -> f64 {
    pod.load.unanswered_bytes as f64 * question.pool.norms.tokens_per_byte.get()
}

fn waiting(question: &Question, pod: &Pod) -> Option<f64> {
    pod.gauges.page(question.now)?.waiting.map(f64::from)
}

fn range(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, f64::NEG_INFINITY), |(least, most), value| (least.min(value), most.max(value)))
}
