//! What becomes of requests once they have left.

use std::{net::SocketAddr, time::Duration};

use super::Picker;
use crate::{
    Ending, Handover, Outcome, Request, RequestId,
    clock::Moment,
    endpoint::Failure,
    in_flight::{InFlight, Source},
    size::Size,
};

impl Picker {
    pub(super) fn adopt(&mut self, id: RequestId, address: SocketAddr, load: Request, is_remote: bool, now: Moment) {
        if self.requests.contains_key(&id) {
            return self.reassign(id, address, now);
        }
        // A request that failed open while it waited here is better known here than by whoever reports it.
        let prompt = match self.withdraw(id, now) {
            Some(request) if load.prompt.blocks().is_empty() => request.prompt,
            _ => load.prompt,
        };
        let first_rank =
            self.pool.position_of(address, Some(0)).and_then(|position| self.pool.with_estimates(position));
        let family = first_rank.map(|(endpoint, _)| endpoint.family()).unwrap_or_default();
        let size = Size::new(&prompt, load.body_bytes, None, self.pool.estimates(family));
        let source = if is_remote { Source::Remote } else { Source::Adopted };
        let mut in_flight = InFlight::new(address, source, prompt, size, now);
        (in_flight.rank, in_flight.lineage) =
            (load.rank, crate::pool::Lineage { session: load.conversation, priority: load.priority });
        in_flight.place(&mut self.pool, now);
        self.requests.insert(id, in_flight);
    }

    /// `first` is why the first choice did not serve the request, if it did not.
    pub(super) fn served(&mut self, id: RequestId, address: SocketAddr, first: Failure, now: Moment) {
        if self.requests.get(&id).is_none_or(|in_flight| in_flight.address == address) {
            return;
        }
        let Some(in_flight) = self.requests.remove(&id) else { return };
        if let (Source::Picked { .. }, Some((endpoint, _))) = (&in_flight.source, in_flight.endpoint(&mut self.pool)) {
            let passed_over = endpoint.id();
            self.blame(&in_flight, passed_over, first, now);
        }
        self.requests.insert(id, in_flight);
        self.reassign(id, address, now);
    }

    fn reassign(&mut self, id: RequestId, address: SocketAddr, now: Moment) {
        let Some(in_flight) = self.requests.get_mut(&id).filter(|in_flight| in_flight.address != address) else {
            return;
        };
        in_flight.release(&mut self.pool, false, now);
        let left = std::mem::replace(&mut in_flight.address, address);
        in_flight.place(&mut self.pool, now);
        self.mark_dirty(left, now);
    }

    pub(super) fn first_byte(&mut self, id: RequestId, after: Option<Duration>, now: Moment) {
        self.prefill_showed(id, now);
        let Some(in_flight) = self.requests.get_mut(&id) else { return };
        in_flight.answer(&mut self.pool, after, now);
        let address = in_flight.address;
        if let Some(id) = in_flight.endpoint(&mut self.pool).map(|(endpoint, _)| endpoint.id()) {
            self.pool.review(id, now, &mut self.effects);
        }
        self.mark_dirty(address, now);
    }

    pub(super) fn end(&mut self, id: RequestId, outcome: &Outcome, now: Moment) {
        let Some(in_flight) = self.requests.remove(&id) else {
            if let Some(waited) = self.queue.get(id).map(|waiter| now.ms_since(waiter.arrived)) {
                self.impatience.note_left(waited, waited, now);
            }
            self.withdraw(id, now);
            return;
        };
        if outcome.called_tool {
            in_flight.note_tool_call(&mut self.pool);
        }
        let address = in_flight.address;
        // A decoder that was never called has not fallen silent.
        if outcome.ending != Ending::Abandoned
            || !self.prefills.contains_key(&id)
            || self.has_handover(Handover::Delegated)
        {
            self.judge(&in_flight, outcome, now);
        }
        self.drop_prefill(id, outcome, now);
        if let Source::Picked { flow, model, waited, .. } = &in_flight.source {
            match outcome.ending {
                Ending::Served => self.impatience.note_served(),
                Ending::Abandoned => self.impatience.note_left(*waited, *waited + now.ms_since(in_flight.sent), now),
                _ => {}
            }
            if let Some(tokens) = in_flight.output_tokens(outcome) {
                self.queue.charge(*flow, i64::from(tokens) - in_flight.size.output.0 as i64);
            }
            if let Some(model) = model.as_ref().filter(|_| in_flight.is_inference()) {
                self.learn_model(&in_flight, model, outcome.ending, now);
            }
        }
        if in_flight.background && outcome.ending == Ending::Served {
            return self.detach(in_flight, now);
        }
        in_flight.close(&mut self.pool, outcome, now);
        self.mark_dirty(address, now);
    }
}
