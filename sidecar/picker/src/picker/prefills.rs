//! The prefills that endpoints do for other endpoints' requests.

use std::time::Duration;

use super::Picker;
use crate::{
    Candidate, Directions, Ending, Handover, Outcome, Prefiller, RequestId,
    clock::Moment,
    disaggregation::Part,
    in_flight::{InFlight, Source},
    size::Size,
    units::{Millis, Tokens},
};

/// A prefill whose end nothing reports is taken to be over after so many times what it should take.
const UNSEEN_LIFE: f64 = 1.5;

impl Picker {
    pub(super) fn has_handover(&self, handover: Handover) -> bool {
        self.config.disaggregation.is_some_and(|mode| mode.handover == handover)
    }

    /// Places a `request`, and gives its prefill to the endpoint at `position`.
    pub(super) fn begin_prefill(
        &mut self,
        id: RequestId,
        request: &mut InFlight,
        (position, candidate): (usize, Candidate),
        directions: Directions,
        now: Moment,
    ) -> Box<Prefiller> {
        let mut source = request.source.clone();
        if let Source::Picked { streamed, .. } = &mut source {
            *streamed = false;
        }
        let size = Size { output: Tokens(1.0), ..request.size };
        let mut prefill = InFlight::new(candidate.address, source, request.prompt.clone(), size, now);
        let endpoint = &self.pool.members()[position];
        let (endpoint_id, ranks) = (endpoint.id(), endpoint.ranks());
        (prefill.part, prefill.rank, prefill.session) = (Part::Prefill, Some(endpoint.rank()), request.session);
        prefill.place(&mut self.pool, now);
        self.pool.note_request(endpoint_id, now);

        (request.part, request.handed_over) = (Part::Decode, prefill.expected_time_to_first_token());
        request.place(&mut self.pool, now);
        request.queue_transfer(&prefill, &mut self.pool, now);
        let expected = Duration::from_nanos(request.handed_over.nanos());
        self.prefills.insert(id, prefill);
        Prefiller { candidate, directions, ranks, expected }.into()
    }

    pub(super) fn prefilled(&mut self, id: RequestId, outcome: &Outcome, now: Moment) {
        let Some(prefill) = self.prefills.remove(&id) else { return };
        let (address, can_prefill) = (prefill.address, !self.has_handover(Handover::AtOnce));
        self.judge(&prefill, outcome, now);
        prefill.close(&mut self.pool, outcome, now);
        self.mark_dirty(address, now);

        let Some(request) = self.requests.get_mut(&id) else { return };
        request.handed_over = outcome.duration.map_or(now.ms_since(request.sent), Millis::from);
        if outcome.ending == Ending::Served {
            return request.expect_transfer(&mut self.pool, now);
        }
        request.release(&mut self.pool, false, now);
        if can_prefill {
            request.part = Part::Whole;
            request.place(&mut self.pool, now);
        }
    }

    /// The request has its first token, which shows that its prefill is done. If the gateway made that call, it reports it.
    pub(super) fn prefill_showed(&mut self, id: RequestId, now: Moment) {
        if self.has_handover(Handover::Delegated) {
            self.prefilled_unseen(id, Ending::Served, now);
        }
    }

    /// The request has ended with no word of its prefill.
    pub(super) fn drop_prefill(&mut self, id: RequestId, outcome: &Outcome, now: Moment) {
        let ending = outcome.ending;
        // Either of the pair may be at fault. Each is judged against its own peers, which tells in time.
        if ending == Ending::Failed
            && self.has_handover(Handover::Delegated)
            && let Some(prefill) = self.prefills.get(&id)
            && let Some(failure) = prefill.failure(outcome, &mut self.pool, now)
            && let Some((endpoint, _)) = prefill.endpoint(&mut self.pool)
        {
            let endpoint = endpoint.id();
            self.update_health(endpoint, now, |health, estimates| health.fail(failure, false, estimates, now));
        }
        self.prefilled_unseen(id, ending, now);
    }

    /// Takes off the load of the prefills that must be over by now. They stay listed, for the verdict on their endpoints.
    pub(super) fn end_unseen_prefills(&mut self, now: Moment) {
        if !self.has_handover(Handover::Delegated) {
            return;
        }
        for prefill in self.prefills.values_mut() {
            if prefill.is_placed() && now >= prefill.sent + prefill.expected_time_to_first_token() * UNSEEN_LIFE {
                prefill.release(&mut self.pool, true, now);
            }
        }
    }

    fn prefilled_unseen(&mut self, id: RequestId, ending: Ending, now: Moment) {
        let Some(mut prefill) = self.prefills.remove(&id) else { return };
        if ending == Ending::Served {
            self.judge(&prefill, &Outcome { ending, ..Outcome::default() }, now);
            prefill.answer(&mut self.pool, None, now);
        }
        prefill.release(&mut self.pool, ending == Ending::Served, now);
        self.mark_dirty(prefill.address, now);
    }
}
