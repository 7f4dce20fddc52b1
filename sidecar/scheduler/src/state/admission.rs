//! A request meets its tenant's limits before the picker sees it, and is charged when it ends.

use std::{sync::Arc, time::Instant};

use usher_picker::{Event, RequestId};
use usher_wire::Verdict;

use super::{Action, State};
use crate::{
    budgets::{Budgets, Ruling},
    ledger::Charge,
    request::Finish,
};

impl State {
    pub fn budgets(&mut self) -> &mut Budgets {
        &mut self.budgets
    }

    /// Carries out the rulings that the budgets have made.
    pub(super) fn obey_budgets(&mut self) {
        while let Some((id, ruling)) = self.budgets.next_ruling(self.now) {
            self.obey(id, ruling);
        }
    }

    pub(super) fn obey(&mut self, id: RequestId, ruling: Ruling) {
        let Some(tracked) = self.requests.get_mut(&id).filter(|_| self.undecided.contains_key(&id)) else { return };
        match ruling {
            Ok(reservation) => {
                let tracked = Arc::make_mut(tracked);
                tracked.reservation = reservation;
                let request = tracked.request.clone();
                self.tell(Event::Arrive { id, request }, self.now);
            }
            Err(refusal) => {
                self.undecided.remove(&id);
                let finish = Finish::from(&refusal);
                self.actions.push(Action::Deliver(id, Verdict::Refuse(refusal).into()));
                self.close(id, finish);
            }
        }
    }

    pub(super) fn charge(&mut self, charge: Charge, now: Instant) {
        self.budgets.spend(&charge.tenant, charge.reservation, charge.counts, charge.is_whole, now);
        self.actions.push(Action::Charged(charge));
    }
}
