//! Whose fault a failure is.

use std::{net::SocketAddr, time::Duration};

use super::Picker;
use crate::{
    Ending, Outcome,
    clock::Moment,
    endpoint::{EndpointId, EndpointState, Failure, Health},
    estimates::PoolEstimates,
    in_flight::{InFlight, Source, Tie},
};

const SWEEP_PERIOD: Duration = Duration::from_millis(250);

impl Picker {
    /// Counts the end of a request for its endpoint or against it.
    pub(super) fn judge(&mut self, in_flight: &InFlight, outcome: &Outcome, now: Moment) {
        let Some(id) = in_flight.endpoint(&mut self.pool).map(|(endpoint, _)| endpoint.id()) else { return };
        match (in_flight.failure(outcome, &mut self.pool, now), outcome.ending) {
            _ if matches!(in_flight.source, Source::Remote) => {}
            (Some(failure), _) => self.blame(in_flight, id, failure, now),
            (None, Ending::Served) if in_flight.is_inference() => self.credit(in_flight, id, now),
            // The request was at fault, and so not the endpoint that Envoy tried first.
            (None, Ending::Rejected) => {
                if let [(first, _)] = self.retries.take(&in_flight.prompt)[..] {
                    self.update_health(first, now, |health, estimates| health.forgive(1, estimates));
                }
            }
            (None, _) => {}
        }
    }

    /// A prompt that fails on a second endpoint is at fault itself, and the first is cleared.
    pub(super) fn blame(&mut self, in_flight: &InFlight, id: EndpointId, failure: Failure, now: Moment) {
        let id = self.pool.server_of(id);
        let is_counted = in_flight.is_lost(&mut self.pool);
        let mut elsewhere = Vec::new();
        if failure != Failure::NoConnection {
            let earlier = self.retries.failures_of(&in_flight.prompt);
            let is_first_repeat = earlier.len() == 1;
            elsewhere.extend(earlier.iter().map(|attempt| attempt.0).filter(|&other| other != id));
            self.retries.note_failure(&in_flight.prompt, (id, failure), now);
            if let (true, &[first]) = (is_first_repeat, elsewhere.as_slice()) {
                self.update_health(first, now, |health, estimates| health.forgive(1, estimates));
            }
        }
        self.update_health(id, now, |health, estimates| {
            health.forgive(is_counted.into(), estimates);
            if elsewhere.is_empty() {
                health.fail(failure, in_flight.tie() == Tie::Cache, estimates, now);
            } else {
                health.note_excused(failure, now);
            }
        });
    }

    /// A prompt that is served was not at fault after all.
    fn credit(&mut self, in_flight: &InFlight, id: EndpointId, now: Moment) {
        let id = self.pool.server_of(id);
        self.update_health(id, now, |health, estimates| health.succeed(in_flight.sent, estimates));
        let failures = self.retries.take(&in_flight.prompt);
        for &(other, failure) in failures.iter().filter(|attempt| failures.len() > 1 && attempt.0 != id) {
            self.update_health(other, now, |health, estimates| health.fail(failure, true, estimates, now));
        }
    }

    pub(super) fn set_refusing(&mut self, address: SocketAddr, refusing: bool, now: Moment) {
        self.update_ranks(address, now, |_, endpoint, _| endpoint.set_refusing(refusing, now));
    }

    /// It needs no timer, since what it finds matters only to the next event, and scrapes keep those coming.
    pub(super) fn sweep(&mut self, now: Moment) {
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_PERIOD;
            self.pool.sweep(now, &mut self.effects);
            self.retries.expire(now);
            self.end_detached(now);
            self.end_unseen_prefills(now);
        }
    }

    /// Updates each rank at an address, and only then reviews the health that they share.
    pub(super) fn update_ranks(
        &mut self,
        address: SocketAddr,
        now: Moment,
        mut update: impl FnMut(usize, &mut EndpointState, &mut PoolEstimates),
    ) {
        let mut first = None;
        for (rank, position) in self.pool.positions(address).enumerate() {
            let Some((endpoint, estimates)) = self.pool.with_estimates(position) else { continue };
            update(rank, endpoint, estimates);
            first.get_or_insert(endpoint.id());
        }
        first.into_iter().for_each(|id| self.pool.review(id, now, &mut self.effects));
    }

    pub(super) fn update_health(
        &mut self,
        id: EndpointId,
        now: Moment,
        update: impl FnOnce(&mut Health, &mut PoolEstimates),
    ) {
        let Some((endpoint, estimates)) = self.pool.by_id(id) else { return };
        update(endpoint.health_mut(), estimates);
        self.pool.review(id, now, &mut self.effects);
    }
}
