//! Giving a request to another model when its own has no sound endpoint, or keeps it waiting.

use super::Picker;
use crate::{Effect, Request, RequestId, clock::Moment, queue::FlowId};

impl Picker {
    /// Changes the request's model if it is time to, and the fallback has a sound endpoint.
    pub(super) fn fall_back(&mut self, id: RequestId, request: &mut Request, arrived: Moment, now: Moment) {
        let is_unserved = request.model.as_ref().is_some_and(|model| !self.pool.has_sound_endpoint_for(model));
        let fallback = request.fallback.take_if(|fallback| {
            let is_late = fallback.after.is_some_and(|after| arrived + after <= now);
            (is_unserved || is_late) && self.pool.has_sound_endpoint_for(&fallback.model)
        });
        if let Some(to) = fallback {
            (request.model, request.prompt) = (Some(to.model.clone()), to.prompt.clone());
            self.effects.push(Effect::FellBack { id, to });
        }
    }

    pub(super) fn fall_back_in_queue(&mut self, id: RequestId, now: Moment) {
        if self.queue.get(id).is_some_and(|waiter| waiter.request.fallback.is_some())
            && let Some(mut waiter) = self.queue.remove(id)
        {
            self.fall_back(id, &mut waiter.request, waiter.arrived, now);
            waiter.flow = FlowId::new(&waiter.request, self.pool.family_of(waiter.request.model.as_deref()));
            self.queue.insert(id, waiter);
        }
    }

    /// When a waiter will have waited long enough for its own model.
    pub(super) fn fallback_due(&self, id: RequestId) -> Option<Moment> {
        Some(self.queue.get(id)?.arrived + self.queue.get(id)?.request.fallback.as_ref()?.after?)
    }
}
