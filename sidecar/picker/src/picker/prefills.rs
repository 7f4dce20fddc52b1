//! The ends of the prefills that servers do for other servers' requests.

use super::Picker;
use crate::base::{Ending, Handover, Millis, Moment, Outcome, Part, RequestId};

/// A prefill whose end nothing reports is taken to be over after so many times what it should take.
const UNSEEN_LIFE: f64 = 1.5;

impl Picker {
    pub(super) fn has_handover(&self, handover: Handover) -> bool {
        self.config.disaggregation.is_some_and(|mode| mode.handover == handover)
    }

    pub(super) fn prefilled(&mut self, id: RequestId, outcome: &Outcome, now: Moment) {
        let Some(prefill) = self.prefills.remove(&id) else { return };
        let decoder_can_prefill = !self.has_handover(Handover::AtOnce);
        let pool = self.pools.at(prefill.address);
        pool.mark_dirty(prefill.address, now);
        pool.fleet.judge(&prefill, outcome, now);
        prefill.close(&mut pool.fleet, outcome, self.config.lessons(), now);

        let Some(request) = self.requests.get_mut(&id) else { return };
        let fleet = self.pools.fleet(request.address);
        request.handed_over = outcome.duration.map_or(now.ms_since(request.sent), Millis::from);
        if outcome.ending == Ending::Served {
            return request.expect_transfer(fleet, now);
        }
        request.release(fleet, false, now);
        if decoder_can_prefill {
            request.part = Part::Whole;
            request.place(fleet, now);
        }
    }

    /// With no word of its prefill, a request has had its first token or has ended so.
    pub(super) fn prefilled_unseen(&mut self, id: RequestId, outcome: &Outcome, now: Moment) {
        let Some(mut prefill) = self.prefills.remove(&id) else { return };
        let is_delegated = self.has_handover(Handover::Delegated);
        let pool = self.pools.at(prefill.address);
        let fleet = &mut pool.fleet;
        if outcome.ending == Ending::Served {
            fleet.judge(&prefill, outcome, now);
            prefill.answer(fleet, None, now);
        } else if outcome.ending == Ending::Failed
            && is_delegated
            && let Some((rank, failure)) = prefill.rank_id.zip(fleet.failure(&prefill, outcome, now))
        {
            // Either of the pair may be at fault. Each is judged against its own peers, which tells in time.
            fleet.update_health(rank, now, |health, peers| health.fail(failure, false, peers, now));
        }
        prefill.release(fleet, outcome.ending == Ending::Served, now);
        pool.mark_dirty(prefill.address, now);
    }

    /// Takes off the load of the prefills that must be over by now. They stay listed, for the verdict on their servers.
    pub(super) fn end_unseen_prefills(&mut self, now: Moment) {
        let is_delegated = self.has_handover(Handover::Delegated);
        for prefill in self.prefills.values_mut().filter(|prefill| is_delegated && prefill.is_placed()) {
            if now >= prefill.sent + prefill.time_to_first_token() * UNSEEN_LIFE {
                prefill.release(self.pools.fleet(prefill.address), true, now);
            }
        }
    }
}
