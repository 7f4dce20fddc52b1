//! Clients, which send their turns, give up, and try again.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use fastrand::Rng;
use usher_api::Refusal;
use usher_picker::Request;
use usher_wire::Verdict;

use super::{
    happening::Happening,
    run::{Call, Flight, Run},
};
use crate::{Fate, Sample, content::mix};

/// The pause before a first retry. It doubles for each further one.
const BACK_OFF: Duration = Duration::from_millis(500);
/// OpenAI's clients follow a `Retry-After` up to this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

impl Run<'_> {
    pub(super) fn plan_turn(&mut self, client: usize, turn: usize) {
        if let Some(next) = self.workload.clients[client].turns.get(turn) {
            self.sends.push(Reverse(self.agenda.now() + next.pause));
            self.agenda.plan(next.pause, Happening::Send { client, turn });
        }
    }

    pub(super) fn send(&mut self, client: usize, turn: usize) {
        self.sends.pop();
        let sender = &self.workload.clients[client];
        let sent = &sender.turns[turn];
        // The draws depend on the request alone, so that every policy faces the same ones.
        let mut rng = Rng::with_seed(mix(self.setup.seed, (client as u64) << 32 | turn as u64));
        let replica = rng.usize(..self.setup.replicas);
        let streamed = rng.f64() >= self.setup.non_streamed;
        let poison = rng.f64() < self.setup.habits.poison;

        let sample = Sample {
            arrived: self.agenda.now(),
            prompt_tokens: sent.prompt.tokens(),
            output_tokens: sent.output_tokens.max(1),
            priority: sender.priority,
            tenant: sender.tenant,
            fate: Fate::Refused,
            was_refused: false,
        };
        self.calls.push(Call { sample, client, turn, replica, streamed, poison, attempts: 0, waited: Duration::ZERO });
        self.attempt(self.calls.len() - 1);
    }

    pub(super) fn attempt(&mut self, call: usize) {
        let flight = self.flights.len();
        self.flights.push(Flight { call, left_gateway: self.agenda.now(), ..Flight::default() });
        self.calls[call].attempts += 1;
        self.open += 1;
        if self.setup.max_in_flight.is_some_and(|most| self.open > most) {
            return self.follow(flight, Verdict::Refuse(Refusal::new(429, "too_many", "")));
        }
        if let Some(timeout) = self.setup.habits.timeout {
            self.agenda.plan(timeout, Happening::Timeout { flight });
        }
        if !self.setup.has_filter() {
            return self
                .agenda
                .plan(Duration::ZERO, Happening::Verdict { flight, verdict: Verdict::Route(Box::default()) });
        }
        let Call { client, turn, replica, streamed, attempts, sample: Sample { priority, tenant, .. }, .. } =
            self.calls[call];
        let prompt = Arc::new(self.workload.clients[client].turns[turn].prompt.fingerprint(self.setup.seed));
        let model = Some(self.workload.clients[client].model.to_string().into());
        let request =
            Request { body_bytes: prompt.bytes().into(), model, prompt, streamed, priority, tenant, ..<_>::default() };
        let request = match self.setup.targets.filter(|_| priority >= 0) {
            Some((slo, when_late)) => Request { slo: Some(slo), when_late, is_late: attempts > 1, ..request },
            None => request,
        };
        self.gateways.ask(replica, flight, request, &mut self.agenda);
    }

    /// An attempt has failed with a status, or with none by a timeout.
    pub(super) fn retry_or_give_up(&mut self, call: usize, status: Option<u16>, retry_after: Option<u32>) {
        let attempts = self.calls[call].attempts;
        if attempts <= self.setup.habits.retries && matches!(status, None | Some(429 | 500..)) {
            let asked =
                retry_after.map(|seconds| Duration::from_secs(seconds.into())).filter(|&it| it <= MAX_RETRY_AFTER);
            self.agenda.plan(asked.unwrap_or(BACK_OFF * (1 << (attempts - 1))), Happening::Retry { call });
        } else {
            self.end_call(call, if status == Some(400) { Fate::TooLong } else { Fate::Refused });
        }
    }

    pub(super) fn end_call(&mut self, call: usize, fate: Fate) {
        self.calls[call].sample.fate = fate;
        self.ended += 1;
        self.plan_turn(self.calls[call].client, self.calls[call].turn + 1);
    }
}
