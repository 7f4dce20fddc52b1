//! Requests for a model that no server lists. It may be an adapter that was loaded a moment ago, so they wait briefly
//! while the servers are asked again.

use std::{collections::VecDeque, time::Duration};

use crate::base::{Moment, Request, RequestId};

/// How long a request waits for a server to list its model.
pub const MODEL_WAIT: Duration = Duration::from_millis(500);
/// The least time between two [`RefreshModels`](crate::Effect::RefreshModels). Readers of the lists keep this pace.
pub const MODEL_REFRESH_GAP: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(crate) struct Parked {
    pub id: RequestId,
    pub request: Request,
    pub arrived: Moment,
}

#[derive(Debug, Default)]
pub(crate) struct Lookup {
    /// Oldest first.
    pub parked: VecDeque<Parked>,
    /// When the servers may be asked again, and whether they are to be asked then.
    next_refresh: Moment,
    pub wants_refresh: bool,
}

impl Lookup {
    pub fn deadline(&self) -> Option<Moment> {
        let first = self.parked.front().map(|parked| parked.arrived + MODEL_WAIT);
        first.into_iter().chain(self.wants_refresh.then_some(self.next_refresh)).min()
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Request> {
        let position = self.parked.iter().position(|parked| parked.id == id)?;
        self.parked.remove(position).map(|parked| parked.request)
    }

    /// Whether the servers are to be asked now.
    pub fn take_refresh(&mut self, now: Moment) -> bool {
        let is_due = self.wants_refresh && self.next_refresh <= now;
        if is_due {
            self.wants_refresh = false;
            self.next_refresh = now + MODEL_REFRESH_GAP;
        }
        is_due
    }
}
