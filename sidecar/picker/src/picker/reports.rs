//! What becomes of requests once they have left.

use std::{net::SocketAddr, time::Duration};

use super::Picker;
use crate::{
    Adopted, Ending, Outcome, RequestId,
    clock::Moment,
    demand::Size,
    ledger::{Booking, Source},
    pod::Health,
};

impl Picker {
    pub(super) fn adopt(&mut self, id: RequestId, address: SocketAddr, load: Adopted, now: Moment) {
        if self.ledger.contains_key(&id) {
            return self.rebook(id, address, now);
        }
        // A request that failed open while it waited here is better known here than by whoever reports it.
        let prompt = match self.withdraw(id, now) {
            Some(request) if load.prompt.blocks().is_empty() => request.prompt,
            _ => load.prompt,
        };
        let size = Size::new(&prompt, load.body_bytes, None, &self.pool.norms);
        let source = if load.remote { Source::Remote } else { Source::Adopted };
        let mut booking = Booking::new(address, source, prompt, size, now);
        booking.seat(&mut self.pool, now);
        self.ledger.insert(id, booking);
    }

    pub(super) fn served(&mut self, id: RequestId, address: SocketAddr, now: Moment) {
        let Some(booking) = self.ledger.get(&id).filter(|booking| booking.address != address) else { return };
        if matches!(booking.source, Source::Picked { .. }) && booking.pod(&mut self.pool).is_some() {
            self.judge(booking.address, now, Health::fail);
        }
        self.rebook(id, address, now);
    }

    fn rebook(&mut self, id: RequestId, address: SocketAddr, now: Moment) {
        let Some(booking) = self.ledger.get_mut(&id).filter(|booking| booking.address != address) else { return };
        booking.unseat(&mut self.pool, false, now);
        let left = std::mem::replace(&mut booking.address, address);
        booking.seat(&mut self.pool, now);
        self.stir(left, now);
    }

    pub(super) fn first_byte(&mut self, id: RequestId, after: Option<Duration>, now: Moment) {
        let Some(booking) = self.ledger.get_mut(&id) else { return };
        booking.answer(&mut self.pool, after, now);
        let address = booking.address;
        self.stir(address, now);
    }

    pub(super) fn end(&mut self, id: RequestId, outcome: &Outcome, now: Moment) {
        let Some(booking) = self.ledger.remove(&id) else {
            self.withdraw(id, now);
            return;
        };
        let (address, sent) = (booking.address, booking.sent);
        if !matches!(booking.source, Source::Remote) && booking.pod(&mut self.pool).is_some() {
            match outcome.ending {
                Ending::Served => self.judge(address, now, |health| health.succeed(sent)),
                Ending::Failed | Ending::Unreachable => self.judge(address, now, Health::fail),
                Ending::Rejected | Ending::ModelNotFound | Ending::Abandoned => {}
            }
        }
        if let Source::Picked { lane, model, .. } = &booking.source {
            if let Some(tokens) = booking.output_tokens(outcome) {
                self.queue.charge(*lane, i64::from(tokens) - i64::from(booking.size.output_tokens));
            }
            if let Some(model) = model {
                self.learn_model(&booking, model, outcome.ending, now);
            }
        }
        booking.close(&mut self.pool, outcome, now);
        self.stir(address, now);
    }

    pub(super) fn judge(&mut self, address: SocketAddr, now: Moment, verdict: impl FnOnce(&mut Health)) {
        let Some((pod, _)) = self.pool.at(address) else { return };
        verdict(&mut pod.health);
        self.pool.review(address, now, &mut self.effects);
    }
}
