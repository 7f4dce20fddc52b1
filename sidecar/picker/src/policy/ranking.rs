//! One look at a pool on behalf of one request. It changes nothing.

use std::{cmp::Ordering, net::SocketAddr, sync::Arc};

use super::{
    admission::Outlook,
    baselines::Baseline,
    context::{Context, Prospect, mix},
    delay::{Costs, Delay},
    eligibility,
    name::Policy,
    room::SLACK,
    shortlist,
    term::Term,
};
use crate::{
    base::{Abilities, Endpoint, Millis, Moment, Part, WaitReason},
    cache::{Match, Tagging},
    server::{Kind, Server},
};

/// A waiter whose time has nearly run out is looked at no more often than this.
const MIN_RECHECK: Millis = Millis(5.0);

/// An endpoint that could have served a request, and what the policy made of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub name: Arc<str>,
    pub address: SocketAddr,
    /// The part of the prompt that is believed to be in its cache.
    pub cached_tokens: u32,
    /// Lower is better. Milliseconds for the default policy.
    pub cost: f64,
    pub terms: Vec<(Term, f64)>,
}

/// What a request must carry to its endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Directions {
    /// The data-parallel rank that is to serve it. Every candidate of its pick has that rank.
    pub rank: Option<u16>,
    /// What the server adds to the index of a rank to get its number.
    pub first_rank: u16,
    /// Where to put its [`Tag`](crate::cache::Tag).
    pub tagging: Option<Tagging>,
    pub abilities: Abilities,
}

impl Directions {
    /// The number by which the request names its rank.
    pub fn rank_number(&self) -> Option<u16> {
        self.rank.map(|index| index.saturating_add(self.first_rank))
    }
}

/// Ranks are ordered by tier first, and by cost only within a tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Probe,
    Usual,
    LastResort,
    /// The request would be late there, or make others late.
    Closed,
}

/// What the policy makes of one rank.
#[derive(Clone, Copy, Debug)]
struct Score {
    /// Its place among the prospects.
    at: usize,
    obstacle: Option<WaitReason>,
    outlook: Outlook,
    defers: bool,
    tier: Tier,
    cost: f64,
    /// A random number, which breaks ties.
    lot: u64,
}

impl Score {
    fn order(&self, other: &Self) -> Ordering {
        self.tier.cmp(&other.tier).then(self.cost.total_cmp(&other.cost)).then(self.lot.cmp(&other.lot))
    }
}

enum Rule {
    Delay(Delay),
    Baseline(Baseline),
}

pub(crate) struct Ranking<'a> {
    pub context: Context<'a>,
    /// The best rank, unless none is awake. It may be one that the request must wait for.
    pub best: Option<Prospect<'a>>,
    /// `None` if the request can go now.
    pub wait: Option<WaitReason>,
    /// That of the best rank.
    outlook: Outlook,
    prospects: Vec<Prospect<'a>>,
    scores: Vec<Score>,
    rule: Rule,
}

impl<'a> Ranking<'a> {
    /// Of a shortlist if the request can go at once to a sound rank on it, and else of the whole pool.
    pub fn new(policy: Policy, context: Context<'a>) -> Self {
        let of_shortlist = (policy == Policy::Usher).then(|| shortlist::of(&context)).flatten().map(|servers| {
            let queued = context.queued * servers.len() / context.fleet.members().len();
            Self::among(policy, Context { queued, ..context }, servers.into_iter())
        });
        let will_do = |ranking: &Self| {
            ranking.wait.is_none()
                && ranking.merit().is_some_and(|(is_bad, _)| !is_bad)
                && matches!(&ranking.rule, Rule::Delay(delay) if !delay.has_home())
        };
        of_shortlist.filter(will_do).unwrap_or_else(|| Self::of_all(policy, context))
    }

    pub fn of_all(policy: Policy, context: Context<'a>) -> Self {
        Self::among(policy, context, context.servers())
    }

    fn among(policy: Policy, context: Context<'a>, servers: impl Iterator<Item = &'a Server>) -> Self {
        let prospects = eligibility::prospects(&context, servers);
        let rule = Baseline::new(policy, &context, &prospects)
            .map_or_else(|| Rule::Delay(Delay::new(&context, &prospects)), Rule::Baseline);
        let mut this = Self {
            context,
            best: None,
            wait: Some(WaitReason::Endpoint),
            outlook: Outlook::without_rank(&context),
            prospects,
            scores: Vec::new(),
            rule,
        };
        this.scores = (0..this.prospects.len()).map(|at| this.score(at)).collect();
        let Some(best) = this.scores.iter().min_by(|a, b| a.order(b)) else { return this };
        let prospect = this.prospects[best.at];
        let is_asleep = prospect.server.health.is_asleep && context.kind != Kind::Auxiliary;
        this.best = (!is_asleep).then_some(prospect);
        this.outlook = if is_asleep { this.outlook } else { best.outlook };
        this.wait = if is_asleep {
            Some(WaitReason::Waking)
        } else if best.tier == Tier::Usual && this.scores.iter().all(|it| it.defers || it.tier > Tier::Usual) {
            Some(WaitReason::CacheRoom)
        } else {
            best.obstacle
        };
        this
    }

    #[inline]
    fn score(&self, at: usize) -> Score {
        let context = &self.context;
        let prospect = &self.prospects[at];
        let (cost, obstacle, outlook, defers) = match &self.rule {
            Rule::Delay(delay) => {
                let it = delay.assess(context, prospect);
                (it.costs.into_iter().map(|(_, cost)| cost.0).sum(), it.obstacle, it.outlook, it.defers)
            }
            Rule::Baseline(baseline) => {
                (baseline.costs(context, prospect, at).iter().sum(), None, Outlook::OPEN, false)
            }
        };
        let may_linger = if context.slo().is_some() { outlook.spare > SLACK } else { context.is_patient };
        // A rank that has nothing of ours takes any request, so no prediction can stop all traffic.
        let is_closed = outlook.is_closed() && prospect.rank.load.requests > 0;
        let is_spared = self.spared_until(prospect).is_some();
        let obstacle = match obstacle {
            _ if context.kind != Kind::Inference => None,
            _ if is_spared => Some(WaitReason::Capacity),
            _ if is_closed || outlook.pause > Millis::ZERO => Some(WaitReason::Targets),
            Some(WaitReason::Prefills) if !may_linger => None,
            other => other,
        };
        let is_full = obstacle == Some(WaitReason::Capacity) && (is_spared || !context.is_patient);
        let tier = if context.is_probe(prospect) && obstacle.is_none() {
            Tier::Probe
        } else if is_closed {
            Tier::Closed
        } else if prospect.server.health.is_ejected() || is_full || outlook.is_closed() {
            Tier::LastResort
        } else {
            Tier::Usual
        };
        Score { at, obstacle, outlook, defers, tier, cost, lot: mix(context.salt, prospect.rank.key) }
    }

    #[inline]
    fn spared_until(&self, prospect: &Prospect) -> Option<Moment> {
        let Context { now, waited, .. } = self.context;
        prospect.server.health.run.spares_until(|| now - waited).filter(|&until| now < until)
    }

    /// Whether its best rank is one to avoid, and what that costs. `None` if it has no rank.
    pub(super) fn merit(&self) -> Option<(bool, f64)> {
        let best = self.scores.iter().min_by(|a, b| a.order(b)).filter(|_| self.best.is_some())?;
        Some((best.tier > Tier::Usual, if best.tier == Tier::Probe { 0.0 } else { best.cost }))
    }

    /// Whether no rank can take the request without somebody's being late.
    pub fn is_closed(&self) -> bool {
        self.outlook.is_closed()
    }

    /// When time alone may next change what the targets, or a failing server, allow.
    pub fn next_change(&self) -> Moment {
        let Outlook { pause, spare } = self.outlook;
        if self.is_closed() {
            return Moment::END;
        }
        if let Some(until) = self.best.and_then(|best| self.spared_until(&best)) {
            return until;
        }
        let now = self.context.now;
        let resumes =
            self.best.filter(|_| pause > Millis::ZERO).map(|best| now.max(best.rank.backlog.clear_at) + pause);
        let runs_out = if spare > SLACK { spare - SLACK } else { spare };
        (now + runs_out).min(resumes.unwrap_or(Moment::END)).max(now + MIN_RECHECK)
    }

    /// Whether some rank has less of the prompt cached than the best.
    pub fn is_drawn_by_cache(&self) -> bool {
        self.best.is_some_and(|best| self.prospects.iter().any(|other| other.overlap.cached < best.overlap.cached))
    }

    /// The best `count` servers, with their reasons. A retry keeps the rank of the first, so the others have that rank too.
    pub fn candidates(&mut self, count: usize) -> Vec<Candidate> {
        let mut scores = std::mem::take(&mut self.scores);
        if scores.iter().any(|score| self.number(score) != (0, 0)) {
            let first = scores.iter().min_by(|a, b| a.order(b)).map(|score| self.number(score));
            scores.retain(|score| Some(self.number(score)) == first);
        }
        if scores.len() > count {
            scores.select_nth_unstable_by(count, Score::order);
            scores.truncate(count);
        }
        scores.sort_unstable_by(Score::order);
        self.scores = scores;
        self.scores.iter().map(|score| self.candidate(score)).collect()
    }

    /// The best rank that [`Self::candidates`] will leave out for its number, with its index.
    pub fn other_rank(&self) -> Option<(u16, Candidate)> {
        let chosen = self.best.filter(|best| best.server.ranks.len() > 1)?.rank.id.index;
        let other = self.scores.iter().filter(|score| self.number(score).1 != chosen).min_by(|a, b| a.order(b))?;
        Some((self.number(other).1, self.candidate(other)))
    }

    /// The number of its server's first rank, and its index among that server's.
    fn number(&self, &Score { at, .. }: &Score) -> (u16, u16) {
        (self.prospects[at].server.numbering.first(), self.prospects[at].rank.id.index)
    }

    fn candidate(&self, &Score { at, cost, .. }: &Score) -> Candidate {
        let prospect = &self.prospects[at];
        let terms = match &self.rule {
            Rule::Delay(delay) => delay.assess(&self.context, prospect).costs.map(|(term, cost)| (term, cost.0)).into(),
            Rule::Baseline(rule) => rule.terms().iter().copied().zip(rule.costs(&self.context, prospect, at)).collect(),
        };
        let Endpoint { name, address, .. } = &prospect.server.endpoint;
        Candidate { name: name.clone(), address: *address, cached_tokens: self.tokens(prospect).0, cost, terms }
    }

    /// The prompt's tokens that a rank has cached, and all of them. Events may have shown the engine's own counts.
    pub fn tokens(&self, &Prospect { overlap, known, .. }: &Prospect) -> (u32, u32) {
        Match { overlap, known, ..Match::default() }.tokens(self.context.size.bytes, &self.context.estimates.reuse)
    }

    /// A client's own session id leaves no place for a tag, and its own choice of a rank is left as it is.
    pub fn directions(&self, Prospect { server, rank, .. }: &Prospect) -> Directions {
        let Context { request, kind, part, .. } = self.context;
        let client_chose_rank = request.rank.is_some() && part != Part::Prefill;
        Directions {
            rank: (server.ranks.len() > 1 && !client_chose_rank && kind != Kind::Auxiliary).then_some(rank.id.index),
            first_rank: server.numbering.first(),
            abilities: server.abilities,
            tagging: rank.cache.feed.tagging.filter(|_| request.session.is_none() && kind != Kind::Auxiliary),
        }
    }

    /// The default policy's terms for the best rank. Any other policy has none.
    pub(super) fn best_costs(&self) -> Option<Costs> {
        let Rule::Delay(delay) = &self.rule else { return None };
        Some(delay.assess(&self.context, &self.best?).costs)
    }
}
