//! What becomes of requests once they have left.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use usher_api::{Work, response::End, stored::ResponseKey};
use usher_picker::{Ending, Event, Outcome, Request, RequestId};
use usher_wire::{Phase, Report, Unpicked};

use super::State;
use crate::{
    request::{Finish, RequestState},
    stored::StoredResponse,
};

impl State {
    /// Takes all that a front end knows of a request. It may repeat itself, but says nothing after the request's end.
    pub fn report(&mut self, id: RequestId, report: &Report, now: Instant) {
        let address = report.endpoint.as_ref().and_then(|address| address.parse().ok());
        let first_byte = report.first_byte_us.map(Duration::from_micros);
        let known = self.requests.get(&id).map(|tracked| tracked.unpicked);
        match (report.phase, known) {
            (Phase::Unrouted(why), None | Some(None)) => self.follow(id, report, Some(why), now),
            (Phase::Routed, None) => self.follow(id, report, None, now),
            (_, None) => return,
            _ => {}
        }
        if let Some(tracked) = self.requests.get_mut(&id).filter(|_| known.is_none() && report.end.is_some()) {
            // It may have ended long ago, so the picker has nothing to learn from it.
            let tracked = Arc::make_mut(tracked);
            tracked.endpoint = address;
            tracked.first_byte = first_byte;
        }
        address.into_iter().for_each(|address| self.locate(id, address, now));
        report.prefill.into_iter().for_each(|end| self.prefilled(id, end.into(), now));
        first_byte.into_iter().for_each(|after| self.first_byte(id, after, now));
        report.stored_as.into_iter().for_each(|key| self.stored_as(id, key, report));
        report.end.into_iter().for_each(|end| self.end(id, end, report, now));
    }

    /// The front end has lost sight of the request.
    pub fn forget(&mut self, id: RequestId, now: Instant) {
        self.finish(id, &Finish::default(), now);
    }

    /// The request has left without this sidecar's verdict: it fell back, or an earlier sidecar routed it.
    fn follow(&mut self, id: RequestId, report: &Report, unpicked: Option<Unpicked>, now: Instant) {
        let unseen = || RequestState::new(Request { body_bytes: report.body_bytes, ..Request::default() }, now).into();
        let tracked = Arc::make_mut(self.requests.entry(id).or_insert_with(unseen));
        tracked.unpicked = unpicked;
        // The filter may know other keys than the sidecar, and so another tenant.
        self.budgets.withdraw(id, &tracked.tenant);
        tracked.reservation.take().into_iter().for_each(|held| self.budgets.release(&tracked.tenant, held));
        report.account.iter().for_each(|account| tracked.adopt(account));
        if let Some(account) =
            report.account.as_ref().filter(|it| matches!(it.work, Work::Inference | Work::Background))
        {
            tracked.reservation = self.budgets.reserve(&tracked.tenant, tracked.size(account, 1), now);
        }
        // A verdict that came too late does not count, and nobody is to blame that the request went elsewhere.
        let assigned = tracked.endpoint.take().is_some();
        if self.undecided.remove(&id).is_some() || assigned {
            self.outbox.iter_mut().for_each(|outbox| outbox.unassigned(id));
            self.tell(Event::End { id, outcome: Outcome::default() }, now);
        }
    }

    fn locate(&mut self, id: RequestId, address: SocketAddr, now: Instant) {
        let Some(tracked) = self.requests.get_mut(&id).filter(|tracked| tracked.endpoint != Some(address)) else {
            return;
        };
        Arc::make_mut(tracked).endpoint = Some(address);
        let event = if tracked.pick.is_some() && tracked.unpicked.is_none() && !tracked.searches {
            Event::Served { id, address, may_have_failed: tracked.retries_failures }
        } else {
            Event::Adopt {
                id,
                address,
                request: Request { rank: tracked.rank, ..tracked.request.clone() },
                is_remote: false,
            }
        };
        self.outbox.iter_mut().for_each(|outbox| outbox.assigned(id, tracked));
        self.tell(event, now);
    }

    pub(super) fn prefilled(&mut self, id: RequestId, finish: Finish, now: Instant) {
        let outcome = finish.evidence();
        self.end_prefill(id, outcome);
        self.tell(Event::Prefilled { id, outcome }, now);
    }

    fn end_prefill(&mut self, id: RequestId, outcome: Outcome) {
        let is_open =
            |tracked: &&mut Arc<RequestState>| tracked.prefill.as_ref().is_some_and(|it| it.outcome.is_none());
        let Some(tracked) = self.requests.get_mut(&id).filter(is_open) else { return };
        Arc::make_mut(tracked).prefill.iter_mut().for_each(|prefill| prefill.outcome = Some(outcome));
        self.outbox.iter_mut().for_each(|outbox| outbox.prefilled(id, tracked));
    }

    fn first_byte(&mut self, id: RequestId, after: Duration, now: Instant) {
        let Some(tracked) = self.requests.get_mut(&id).filter(|tracked| tracked.first_byte.is_none()) else { return };
        Arc::make_mut(tracked).first_byte = Some(after);
        self.outbox.iter_mut().for_each(|outbox| outbox.first_byte(id, tracked));
        if tracked.prefill.as_ref().is_some_and(|prefill| !prefill.is_reported) {
            self.end_prefill(id, Ending::Served.into());
        }
        self.tell(Event::FirstByte { id, after: Some(after) }, now);
    }

    fn stored_as(&mut self, id: RequestId, key: ResponseKey, report: &Report) {
        let is_news = |tracked: &&mut Arc<RequestState>| tracked.stored_as.is_none() && read_by(report).is_none();
        if let Some(tracked) = self.requests.get_mut(&id).filter(is_news) {
            Arc::make_mut(tracked).stored_as = Some(key);
            let tracked = tracked.clone();
            self.note_made(&tracked, 0);
        }
    }

    fn end(&mut self, id: RequestId, mut end: End, report: &Report, now: Instant) {
        let Some(tracked) = self.requests.get_mut(&id).map(Arc::make_mut) else { return };
        if let Some(account) = &report.account {
            tracked.adopt(account);
            end.usage = account.usage(&end, report.prefill.as_ref());
        }
        let mut finish = Finish::from(end);
        if report.phase == Phase::Refused {
            // Whatever the client was told, no endpoint had a part in it.
            finish.outcome = Outcome::default();
        }
        let Some(mut tracked) = self.finish(id, &finish, now) else { return };
        if end.status < 400 && report.account.as_ref().is_some_and(|account| account.work == Work::Background) {
            let RequestState { tenant, reservation, .. } = Arc::make_mut(&mut tracked);
            reservation.iter_mut().for_each(|reservation| self.budgets.prepay(tenant, reservation, now));
        }

        let was_counted = |key| self.stored.get(key).is_some_and(|stored| stored.output_tokens > 0);
        self.ledger.close(&tracked, report, was_counted, now).into_iter().for_each(|charge| self.charge(charge, now));
        let output_tokens = end.usage.output_tokens.unwrap_or(0);
        self.note_made(&tracked, output_tokens);
        let found = tracked.reference.filter(|_| tracked.searches).map(|reference| (reference.key, 0));
        let shown = read_by(report).map(|key| (key, output_tokens)).or(found);
        if let Some(((key, output_tokens), address)) =
            shown.zip(tracked.endpoint).filter(|_| finish.outcome.ending == Ending::Served)
        {
            self.note_found(key, address, output_tokens);
        }
    }

    /// Returns the request if it was known.
    fn finish(&mut self, id: RequestId, finish: &Finish, now: Instant) -> Option<Arc<RequestState>> {
        self.undecided.remove(&id);
        self.end_prefill(id, Outcome::default());
        let tracked = self.close(id, *finish)?;
        let mut outcome = finish.evidence();
        // That a response is not stored says nothing against an endpoint.
        outcome.status.take_if(|status| *status == 404 && tracked.reference.is_some());
        self.tell(Event::End { id, outcome }, now);
        Some(tracked)
    }

    fn note_made(&mut self, tracked: &RequestState, output_tokens: u32) {
        if let Some((key, address)) = tracked.stored_as.zip(tracked.endpoint) {
            let Request { prompt, model, .. } = &tracked.request;
            self.share(StoredResponse { key, address, prompt: prompt.clone(), output_tokens, model: model.clone() });
        }
    }

    fn note_found(&mut self, key: ResponseKey, address: SocketAddr, output_tokens: u32) {
        let known = self.stored.get(key);
        let blank = || StoredResponse { key, address, prompt: Arc::default(), output_tokens, model: None };
        let mut found = StoredResponse { address, ..known.cloned().unwrap_or_else(blank) };
        found.output_tokens = found.output_tokens.max(output_tokens);
        if known != Some(&found) {
            self.share(found);
        }
    }

    fn share(&mut self, response: StoredResponse) {
        self.outbox.iter_mut().for_each(|outbox| outbox.stored(&response));
        self.stored.insert(response);
    }
}

/// The stored response that a request reads, cancels or deletes.
fn read_by(report: &Report) -> Option<ResponseKey> {
    if let Work::Read { key, .. } = report.account.as_ref()?.work { Some(key) } else { None }
}
