//! Whose fault a failure is, and what follows from that for a server.

use super::{
    fleet::{Fleet, peer_set},
    in_flight::{InFlight, Kind, Source, Tie},
    state::Server,
};
use crate::{
    base::{Bytes, Ending, MIN_PATIENCE, Millis, Moment, Outcome, RankId},
    health::{Failure, Health, Peers},
};

impl Fleet {
    /// Counts the end of a request for its server or against it.
    pub fn judge(&mut self, in_flight: &InFlight, outcome: &Outcome, now: Moment) {
        let Some(id) = self.server_of(in_flight).filter(|_| in_flight.source != Source::Remote) else { return };
        self.learn_numbering(in_flight, outcome, now);
        match (self.failure(in_flight, outcome, now), outcome.ending) {
            (Some(failure), _) => self.blame(in_flight, failure, now),
            (None, Ending::Served) if in_flight.is_inference() => {
                self.update_health(id, now, |health, peers| health.succeed(in_flight.sent, peers));
                // The prompt was not at fault after all.
                let failures = self.retries.take(&in_flight.request.prompt);
                for &(other, failure) in failures.iter().filter(|attempt| failures.len() > 1 && attempt.0 != id) {
                    self.update_health(other, now, |health, peers| health.fail(failure, true, peers, now));
                }
            }
            // The request was at fault, and so not the server that Envoy tried first.
            (None, Ending::Rejected) => {
                if let [(first, _)] = self.retries.take(&in_flight.request.prompt)[..] {
                    self.update_health(first, now, |health, peers| health.forgive(1, peers));
                }
            }
            (None, _) => {}
        }
    }

    /// Only a request whose rank the picker has named shows anything.
    fn learn_numbering(&mut self, in_flight: &InFlight, outcome: &Outcome, now: Moment) {
        let is_named = in_flight.source == Source::Picked(Kind::Inference) && in_flight.tie != Tie::Pinned;
        let Some(id) = in_flight.rank_id.filter(|_| is_named) else { return };
        let Some((Server { numbering, .. }, _)) = self.server(id) else { return };
        if outcome.ending == Ending::Served {
            numbering.note_served(in_flight.sent);
        } else if outcome.lacks_rank || outcome.status == Some(400) {
            numbering.note_refused(id.index, outcome.lacks_rank, in_flight.sent, now);
        }
    }

    /// A prompt that fails on a second server is at fault itself, and the first is cleared.
    pub fn blame(&mut self, in_flight: &InFlight, failure: Failure, now: Moment) {
        let Some(id) = self.server_of(in_flight) else { return };
        let is_counted = in_flight.is_lost(self);
        let mut failed_elsewhere = false;
        if failure != Failure::NoConnection {
            let earlier = self.retries.failures_of(&in_flight.request.prompt);
            failed_elsewhere = earlier.iter().any(|attempt| attempt.0 != id);
            if let (true, &[(first, _)]) = (failed_elsewhere, earlier) {
                self.update_health(first, now, |health, peers| health.forgive(1, peers));
            }
            self.retries.note_failure(&in_flight.request.prompt, (id, failure), now);
        }
        self.update_health(id, now, |health, peers| {
            health.forgive(is_counted.into(), peers);
            if failed_elsewhere {
                health.note_excused(failure, now);
            } else {
                health.fail(failure, in_flight.tie == Tie::Cache, peers, now);
            }
        });
    }

    /// The failure that this outcome is, if it is one. Whose fault that was, only the server's peers can show.
    pub fn failure(&mut self, in_flight: &InFlight, outcome: &Outcome, now: Moment) -> Option<Failure> {
        let (rank, estimates) = in_flight.rank(self)?;
        let request = &in_flight.request;
        let began = in_flight.sent + in_flight.handed_over;
        let failure = match outcome.ending {
            Ending::Unreachable => Failure::NoConnection,
            Ending::Failed => outcome.status.filter(|&status| status >= 500).map_or(Failure::Broken, Failure::Status),
            Ending::Rejected if in_flight.is_inference() => {
                let is_largest = (Bytes(1)..request.prompt.bytes().into()).contains(&estimates.largest_served);
                Failure::Status(outcome.status.filter(|status| !(is_largest && matches!(status, 400 | 413 | 422)))?)
            }
            Ending::Abandoned if in_flight.is_inference() => {
                // How long a sound server would take over what the client was waiting for when it left.
                let usual = if in_flight.is_answered || !in_flight.is_placed() {
                    Millis(2.0 * estimates.duration.known()?)
                        * estimates.length_factor(Some(outcome.estimated_output_tokens))
                } else {
                    let factor = estimates.length_factor(request.max_output_tokens.filter(|_| !request.streamed));
                    let usual = estimates.usual_time_to_answer(request.streamed).unwrap_or_default();
                    (usual * factor).max(in_flight.time_to_first_token())
                };
                let was_at_work = rank.alive_at > began && !in_flight.is_answered;
                (now > began + usual.max(MIN_PATIENCE)).then_some(if was_at_work {
                    Failure::Late
                } else {
                    Failure::Silence
                })?
            }
            _ => return None,
        };
        Some(failure).filter(|failure| !(in_flight.tie == Tie::Pinned && failure.may_be_clients_own()))
    }

    fn server_of(&mut self, in_flight: &InFlight) -> Option<RankId> {
        self.server(in_flight.rank_id?).map(|(server, _)| server.id())
    }

    pub fn update_health(&mut self, id: RankId, now: Moment, update: impl FnOnce(&mut Health, &mut Peers)) {
        let Some((server, estimates)) = self.server(id) else { return };
        update(&mut server.health, &mut estimates.peers);
        self.review(id, now);
    }

    /// The server that has this rank is being sent a request.
    pub fn note_request(&mut self, id: RankId, now: Moment) {
        if let Some((server, estimates)) = self.server(id) {
            server.timing.note_use(estimates.peers.rounds);
            server.health.note_request(&mut estimates.peers, now);
        }
    }

    /// Ejects or restores a member if it is time to. Call this when its health may have changed.
    pub fn review(&mut self, id: RankId, now: Moment) {
        let Some(&position) = self.by_id.get(&id).filter(|&&position| position < self.members) else { return };
        let server = &self.servers[position];
        let peers = &self.estimates(server.endpoint.role).peers;
        // A diagnosis can be wrong, so no more than half of a set of peers are ejected as outliers.
        let can_spare = || {
            let is_out = |peer: &&Server| peer.health.is_ejected() && !peer.health.is_down();
            let is_peer = |peer: &&Server| peer.endpoint.role.decodes() == server.endpoint.role.decodes();
            let others = self.members().iter().filter(is_peer).filter(is_out).filter(|peer| peer.id() != server.id());
            others.chain([server]).map(|out| out.ranks.len()).sum::<usize>() <= peers.ranks / 2
        };
        let diagnosis = server.health.diagnosis(peers, can_spare, now);
        let server = &mut self.servers[position];
        let changes = server.health.act_on(diagnosis, now).into_iter().flatten();
        self.changes.extend(changes.map(|change| (server.endpoint.clone(), change)));
    }

    pub fn review_all(&mut self, now: Moment) {
        (0..self.members).for_each(|position| self.review(self.servers[position].id(), now));
    }

    /// Counts as failed the requests that an engine has been silent on for too long. An answer takes that back.
    pub(super) fn count_lost_requests(&mut self, now: Moment) {
        for position in 0..self.members {
            let Server { endpoint, ranks, health, .. } = &mut self.servers[position];
            let estimates = &mut self.by_role[peer_set(endpoint.role)];
            for rank in ranks.iter_mut() {
                while rank.backlog.lose_one(rank.alive_at, now) {
                    health.fail(Failure::Silence, false, &mut estimates.peers, now);
                }
            }
            // Only the page says that an engine sleeps, so that is not believed once the page is stale.
            let sleep_is_stale = health.is_asleep && now >= ranks[0].gauges.fresh_until;
            health.is_asleep &= !sleep_is_stale;
            if sleep_is_stale || (health.is_in_doubt() && !health.is_ejected()) {
                let id = ranks[0].id;
                self.review(id, now);
            }
        }
    }
}
