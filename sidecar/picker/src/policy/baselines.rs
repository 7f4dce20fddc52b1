//! Other routers' published rules, with their own default constants, as costs.

use super::{
    context::{Context, Prospect},
    name::Policy,
    term::Term,
};
use crate::{base::Part, server::Rank};

/// llm-d keeps to the ranks with this share of the prompt, unless they are 18 s of prefill behind the others.
const LLM_D_AFFINITY: f64 = 0.8;
const LLM_D_MAX_LAG_TOKENS: f64 = 18.0 * 15_928.0;

/// SGLang follows a match above this share, unless the pool is out of balance by both measures.
const SGLANG_MATCH: f64 = 0.3;
const SGLANG_IMBALANCE: f64 = 64.0;
const SGLANG_IMBALANCE_RATIO: f64 = 1.5;

/// Puts a rank behind all that passed a filter.
const FILTERED_OUT: f64 = 1e9;

/// A rule, with what it needs to know of the candidates as a whole.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Baseline {
    RoundRobin { among: usize },
    LeastRequest,
    Epp { fewest: f64, most: f64 },
    LlmD { sticky: bool },
    LongestMatch,
    Lmetric,
    Dynamo,
}

impl Baseline {
    /// None for the default policy.
    pub fn new(policy: Policy, context: &Context, prospects: &[Prospect]) -> Option<Self> {
        let all = || prospects.iter().map(|prospect| (prospect, prospect.rank));
        Some(match policy {
            Policy::Usher => return None,
            Policy::RoundRobin => Self::RoundRobin { among: prospects.len() },
            Policy::LeastRequest => Self::LeastRequest,
            Policy::LlmD if context.part == Part::Decode => Self::LeastRequest,
            Policy::Epp => {
                let (fewest, most) = range(all().filter_map(|(_, rank)| waiting(context, rank)));
                Self::Epp { fewest, most }
            }
            Policy::LlmD => {
                let holders = all().filter(|(prospect, _)| share(context, prospect) >= LLM_D_AFFINITY);
                let best_holder = range(holders.map(|(_, rank)| unanswered(context, rank))).0;
                let best = range(all().map(|(_, rank)| unanswered(context, rank))).0;
                Self::LlmD { sticky: best_holder - best <= LLM_D_MAX_LAG_TOKENS }
            }
            Policy::Sglang => {
                let (least, most) = range(all().map(|(_, rank)| f64::from(rank.load.requests)));
                let imbalanced = most - least > SGLANG_IMBALANCE && most > least * SGLANG_IMBALANCE_RATIO;
                let matched = prospects.iter().any(|prospect| share(context, prospect) > SGLANG_MATCH);
                if matched && !imbalanced { Self::LongestMatch } else { Self::LeastRequest }
            }
            Policy::Lmetric => Self::Lmetric,
            Policy::Dynamo => Self::Dynamo,
        })
    }

    pub fn terms(self) -> &'static [Term] {
        match self {
            Self::RoundRobin { .. } => &[Term::Turn],
            Self::LeastRequest => &[Term::InFlight],
            Self::Epp { .. } => &[Term::Queue, Term::KvUsage, Term::Prefix],
            Self::LlmD { .. } => &[Term::QueuedTokens, Term::FilteredOut],
            Self::LongestMatch => &[Term::UncachedTokens],
            Self::Lmetric => &[Term::TokensTimesRequests],
            Self::Dynamo => &[Term::QueuedTokens, Term::UncachedTokens, Term::ActiveTokens],
        }
    }

    /// In the order of [`Self::terms`], each in the unit of its own rule. `at` is the prospect's place among all.
    pub fn costs(self, context: &Context, prospect: &Prospect, at: usize) -> [f64; 3] {
        let rank = prospect.rank;
        let requests = f64::from(rank.load.requests);
        let queued = unanswered(context, rank);
        let uncached = context.uncached(prospect).0;
        match self {
            Self::RoundRobin { among } => [((at + among - context.turn as usize % among) % among) as f64, 0.0, 0.0],
            Self::LeastRequest => [requests, 0.0, 0.0],
            Self::Epp { fewest, most } => {
                // The original takes the highest score. These are the points lost, and half for what is unknown.
                let queue = waiting(context, rank).map_or(0.5, |waiting| (waiting - fewest) / (most - fewest).max(1.0));
                let usage = rank.gauges.page(context.now).and_then(|scrape| scrape.kv_usage).unwrap_or(0.5);
                [2.0 * queue, 2.0 * usage, 3.0 * (1.0 - share(context, prospect))]
            }
            Self::LlmD { sticky } => {
                [queued, if sticky && share(context, prospect) < LLM_D_AFFINITY { FILTERED_OUT } else { 0.0 }, 0.0]
            }
            Self::LongestMatch => [uncached, 0.0, 0.0],
            Self::Lmetric => [(queued + uncached).max(1.0) * (requests + 1.0), 0.0, 0.0],
            Self::Dynamo => {
                let added = context.size.tokens - context.tokens(prospect.overlap.pinned);
                let active = (rank.in_flight_kv_tokens(context.estimates) + added).0;
                match context.part {
                    Part::Whole => [queued, uncached, active],
                    Part::Prefill => [queued, uncached, 0.0],
                    Part::Decode => [0.0, 0.0, active],
                }
            }
        }
    }
}

fn share(context: &Context, prospect: &Prospect) -> f64 {
    prospect.overlap.cached.share_of(context.size.bytes)
}

fn unanswered(context: &Context, rank: &Rank) -> f64 {
    context.tokens(rank.load.unanswered_bytes).0
}

fn waiting(context: &Context, rank: &Rank) -> Option<f64> {
    rank.gauges.page(context.now)?.waiting.map(f64::from)
}

fn range(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, f64::NEG_INFINITY), |(least, most), value| (least.min(value), most.max(value)))
}
