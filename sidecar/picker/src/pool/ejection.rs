//! Acts on what is found against the endpoints.
//!
//! One that is down is always ejected. Outliers are ejected up to half of their family, since a finding can be wrong. An
//! endpoint that fails and stays in is marked as failing.

use super::Pool;
use crate::{
    Effect, ServerChange,
    clock::Moment,
    endpoint::{EndpointId, EndpointState, Finding},
};

impl Pool {
    /// Call this when the health of an endpoint may have changed.
    pub fn review(&mut self, id: EndpointId, now: Moment, effects: &mut Vec<Effect>) {
        match self.by_id.get(&id) {
            Some(&position) if position < self.members => self.review_at(position, now, effects),
            Some(&position) => self.share_health(position),
            None => {}
        }
    }

    /// The endpoint is being sent a request.
    pub fn note_request(&mut self, id: EndpointId, now: Moment) {
        let Some(&position) = self.by_id.get(&id) else { return };
        let (endpoint, families) = (&mut self.endpoints[position], &mut self.families);
        let estimates = families.get_mut(endpoint.family());
        estimates.rounds += (estimates.members.max(1) as f64).recip();
        endpoint.health_mut().note_request(estimates, now);
        self.share_health(position);
    }

    /// Call this when the members have changed.
    pub fn review_all(&mut self, now: Moment, effects: &mut Vec<Effect>) {
        (0..self.members).for_each(|position| self.review_at(position, now, effects));
    }

    /// Finds what only time shows: requests without an answer, and failures that peers turn out not to share.
    pub fn sweep(&mut self, now: Moment, effects: &mut Vec<Effect>) {
        self.prune_marks(now);
        self.settle_habits(now);
        for position in 0..self.members {
            let endpoint = &mut self.endpoints[position];
            endpoint.count_lost_requests(self.families.get_mut(endpoint.family()), now);
            if endpoint.forget_stale_sleep(now) || (endpoint.health().is_in_doubt() && !endpoint.health().is_ejected())
            {
                self.review_at(position, now, effects);
            } else if self.endpoints[position].health().is_in_doubt() {
                self.share_health(position);
            }
        }
    }

    fn review_at(&mut self, position: usize, now: Moment, effects: &mut Vec<Effect>) {
        self.act_on_finding(position, now, effects);
        self.share_health(position);
    }

    fn act_on_finding(&mut self, position: usize, now: Moment, effects: &mut Vec<Effect>) {
        let finding = self.endpoints[position].health().finding(self.estimates(self.endpoints[position].family()), now);
        let eject = finding == Some(Finding::Down) || (finding == Some(Finding::Outlier) && self.can_spare(position));
        let endpoint = &mut self.endpoints[position];
        let (address, name) = (endpoint.address(), endpoint.identity().name.clone());
        let health = endpoint.health_mut();
        if eject {
            return effects.extend(health.eject(now).map(|reason| Effect::Changed {
                name,
                address,
                change: ServerChange::Ejected(reason),
            }));
        }
        if let Some(after) = health.restore(now) {
            effects.push(Effect::Changed { name: name.clone(), address, change: ServerChange::Restored(after) });
        }
        effects.extend(match finding {
            Some(_) => health.mark_failing(now).map(|reason| Effect::Changed {
                name,
                address,
                change: ServerChange::Failing(reason),
            }),
            None => health.mark_recovered(now).map(|after| Effect::Changed {
                name,
                address,
                change: ServerChange::Recovered(after),
            }),
        });
    }

    fn can_spare(&self, position: usize) -> bool {
        let family = self.endpoints[position].family();
        let is_outlier =
            |peer: &EndpointState| peer.family() == family && peer.health().is_ejected() && !peer.health().is_down();
        let own = self.positions(self.endpoints[position].address());
        let others =
            self.members().iter().enumerate().filter(|(at, endpoint)| !own.contains(at) && is_outlier(endpoint));
        others.count() + own.len() <= self.estimates(family).members / 2
    }
}
