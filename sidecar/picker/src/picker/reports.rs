//! What becomes of requests once they have left.

use std::{net::SocketAddr, time::Duration};

use super::Picker;
use crate::{
    Adopted, Ending, Outcome, RequestId,
    clock::Moment,
    endpoint::Health,
    in_flight::{InFlight, Source},
    size::Size,
};

impl Picker {
    pub(super) fn adopt(&mut self, id: RequestId, address: SocketAddr, load: Adopted, now: Moment) {
        if self.requests.contains_key(&id) {
            return self.reassign(id, address, now);
        }
        // A request that failed open while it waited here is better known here than by whoever reports it.
        let prompt = match self.withdraw(id, now) {
            Some(request) if load.prompt.blocks().is_empty() => request.prompt,
            _ => load.prompt,
        };
        let size = Size::new(&prompt, load.body_bytes, None, &self.pool.estimates);
        let source = if load.remote { Source::Remote } else { Source::Adopted };
        let mut in_flight = InFlight::new(address, source, prompt, size, now);
        in_flight.place(&mut self.pool, now);
        self.requests.insert(id, in_flight);
    }

    pub(super) fn served(&mut self, id: RequestId, address: SocketAddr, now: Moment) {
        let Some(in_flight) = self.requests.get(&id).filter(|in_flight| in_flight.address != address) else { return };
        if matches!(in_flight.source, Source::Picked { .. }) && in_flight.endpoint(&mut self.pool).is_some() {
            self.update_health(in_flight.address, now, Health::fail);
        }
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
        let Some(in_flight) = self.requests.get_mut(&id) else { return };
        in_flight.answer(&mut self.pool, after, now);
        let address = in_flight.address;
        self.mark_dirty(address, now);
    }

    pub(super) fn end(&mut self, id: RequestId, outcome: &Outcome, now: Moment) {
        let Some(in_flight) = self.requests.remove(&id) else {
            self.withdraw(id, now);
            return;
        };
        let (address, sent) = (in_flight.address, in_flight.sent);
        if !matches!(in_flight.source, Source::Remote) && in_flight.endpoint(&mut self.pool).is_some() {
            match outcome.ending {
                Ending::Served => self.update_health(address, now, |health| health.succeed(sent)),
                Ending::Failed | Ending::Unreachable => self.update_health(address, now, Health::fail),
                Ending::Rejected | Ending::ModelNotFound | Ending::Abandoned => {}
            }
        }
        if let Source::Picked { flow, model, .. } = &in_flight.source {
            if let Some(tokens) = in_flight.output_tokens(outcome) {
                self.queue.charge(*flow, i64::from(tokens) - in_flight.size.output.0 as i64);
            }
            if let Some(model) = model {
                self.learn_model(&in_flight, model, outcome.ending, now);
            }
        }
        in_flight.close(&mut self.pool, outcome, now);
        self.mark_dirty(address, now);
    }

    pub(super) fn update_health(&mut self, address: SocketAddr, now: Moment, update: impl FnOnce(&mut Health)) {
        let Some((endpoint, _)) = self.pool.at(address) else { return };
        update(endpoint.health_mut());
        self.pool.review(address, now, &mut self.effects);
    }
}
