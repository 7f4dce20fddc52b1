//! What one tenant has taken of its limits through all replicas, and whether a request fits.

use std::{collections::VecDeque, time::Instant};

use foldhash::HashMap;
use usher_api::Refusal;
use usher_picker::RequestId;

use super::{
    estimate::{Estimator, Size},
    limits::{Limit, Limits},
    spending::{DAY_S, MINUTE_S, Spending},
};

pub(crate) const REFUSAL_CODE: &str = "rate_limit_exceeded";

#[derive(Debug, Default)]
pub(super) struct Account {
    pub own: Spending,
    /// The same, as the other replicas have it.
    pub announced: Spending,
    /// By sidecar, those that are gone too.
    pub others: HashMap<u64, Spending>,
    pub estimator: Estimator,
    /// The requests that have no ruling yet, oldest first.
    pub claims: VecDeque<Claim>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    pub id: RequestId,
    pub size: Size,
    pub tokens: u64,
    pub deadline: Instant,
    /// The announcement in which the other replicas were first told of it.
    pub announced_in: Option<u64>,
}

/// A way to read an account.
#[derive(Clone, Copy, Debug)]
pub(super) struct View {
    pub limits: Limits,
    pub now: u64,
    /// What the other replicas have not been told counts so many times, since each of them may have as much.
    pub multiple: u64,
    /// Whether what they last said of their open requests is out of date.
    pub is_cut_off: bool,
}

impl Account {
    pub fn used(&self, limit: Limit, View { now, multiple, is_cut_off, .. }: View) -> u64 {
        let own = self.own.used(limit, now);
        if is_cut_off && limit == Limit::Concurrent {
            return own.saturating_mul(multiple);
        }
        let untold = own.saturating_sub(self.announced.used(limit, now)).saturating_mul(multiple - 1);
        self.others.values().map(|other| other.used(limit, now)).fold(own.saturating_add(untold), u64::saturating_add)
    }

    /// The tokens that there must be room for. A client may ask for more output than is left and want little of it, which
    /// only a response can show. So until one has, a request that is alone needs room only for its prompt.
    pub fn needs(&self, claim: &Claim, view: View) -> u64 {
        let is_trial = !self.estimator.has_seen_output && self.used(Limit::Concurrent, view) == 0;
        if is_trial { self.estimator.tokens(Size { choices: 0, ..claim.size }) } else { claim.tokens }
    }

    /// The limit that keeps out a request of so many tokens. One that is larger than a limit gets in when none of that is used.
    pub fn obstacle(&self, tokens: u64, view: View) -> Option<(Limit, u64)> {
        view.limits.iter().find(|&(limit, size)| !self.fits(limit, size, limit.cost(tokens), view))
    }

    /// Whether the request is so small a part of what is left that the other replicas need not be asked.
    pub fn has_room_to_spare(&self, tokens: u64, view: View) -> bool {
        view.limits.iter().all(|(limit, size)| {
            limit.cost(tokens).saturating_mul(view.multiple).saturating_add(self.used(limit, view)) <= size
        })
    }

    fn fits(&self, limit: Limit, size: u64, cost: u64, view: View) -> bool {
        size > 0 && self.used(limit, view) <= size.saturating_sub(cost.saturating_mul(view.multiple))
    }

    /// The seconds until there is room for this `cost`, if nothing else is admitted.
    fn wait_for(&self, limit: Limit, size: u64, cost: u64, view: View) -> u64 {
        let longest = match limit {
            Limit::TokensPerDay => return DAY_S - view.now % DAY_S,
            Limit::TokensPerMinute | Limit::RequestsPerMinute => MINUTE_S,
            Limit::Concurrent => 1,
        };
        Vec::from_iter(0..longest)
            .partition_point(|wait| !self.fits(limit, size, cost, View { now: view.now + wait, ..view })) as u64
    }

    /// With the headers of OpenAI, which have room for one limit on tokens and one on requests.
    pub fn refusal(&self, (limit, size): (Limit, u64), tokens: u64, view: View) -> Refusal {
        let ended_today =
            self.others.values().chain([&self.own]).map(|it| it.today(view.now)).fold(0, u64::saturating_add);
        // Open requests may give back some of what they have reserved.
        let may_be_soon = limit == Limit::TokensPerDay && ended_today.saturating_add(tokens) <= size;
        let wait = if may_be_soon { MINUTE_S } else { self.wait_for(limit, size, limit.cost(tokens), view).max(1) };

        let mut headers = Vec::new();
        for (unit, kinds) in [
            ("tokens", [Limit::TokensPerMinute, Limit::TokensPerDay]),
            ("requests", [Limit::RequestsPerMinute, Limit::Concurrent]),
        ] {
            let set = kinds.into_iter().filter_map(|kind| view.limits.iter().find(|&(own, _)| own == kind));
            let Some((shown, size)) = set.min_by_key(|&(own, _)| own != limit) else { continue };
            let left = size.saturating_sub(self.used(shown, view));
            let reset = format!("{}s", self.wait_for(shown, size, size, view));
            let values = [("limit", size.to_string()), ("remaining", left.to_string()), ("reset", reset)];
            headers.extend(values.map(|(name, value)| (format!("x-ratelimit-{name}-{unit}"), value)));
        }
        // The SDKs would not wait that long, and would try again at once.
        headers.extend((wait > MINUTE_S).then(|| ("x-should-retry".into(), "false".into())));

        let message = format!("You have reached your limit of {size} {}. Try again in {wait} s.", limit.unit());
        Refusal { retry_after_s: Some(wait as u32), headers, ..Refusal::new(429, REFUSAL_CODE, &message) }
    }
}
