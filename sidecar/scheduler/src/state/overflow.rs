//! Requests that go to a service outside the pool.
//!
//! The caller asks that service while the request still waits for its verdict. So if the service fails, nothing is lost,
//! and the request waits for the pool again.

use std::{sync::Arc, time::Instant};

use usher_picker::{Event, Request, RequestId, WhenLate};

use super::{Action, State};

impl State {
    pub(super) fn overflow(&mut self, id: RequestId) {
        let parcel = self.undecided.get_mut(&id).and_then(|draft| draft.parcel.take());
        self.actions.extend(parcel.map(|parcel| Action::Overflow(id, parcel)));
    }

    /// The service has begun its response, which the front end can fetch with this `ticket`.
    pub fn overflowed(&mut self, id: RequestId, ticket: &str, now: Instant) {
        let Some((draft, tracked)) = self.undecided.remove(&id).zip(self.requests.get_mut(&id)) else { return };
        self.actions.push(Action::Deliver(id, draft.overflow(Arc::make_mut(tracked), ticket, now)));
    }

    pub fn overflow_failed(&mut self, id: RequestId, now: Instant) {
        let Some(tracked) = self.requests.get(&id).filter(|_| self.undecided.contains_key(&id)) else { return };
        let request =
            Request { may_overflow: false, is_late: true, when_late: WhenLate::Wait, ..tracked.request.clone() };
        self.tell(Event::Arrive { id, request }, now);
    }
}
