//! The priorities, tenants and replicas that a pool has seen lately. One that has nothing waiting just now will soon be back.

use std::time::Duration;

use super::FlowId;
use crate::base::Moment;

const MEMORY: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(crate) struct Rivals {
    last: Option<FlowId>,
    compete_until: Moment,
    /// The highest priority, and when that lapses.
    top: (i32, Moment),
    shared_until: Moment,
}

impl Rivals {
    /// A request of this flow has arrived.
    pub fn note(&mut self, flow: FlowId, now: Moment) {
        if self.last.replace(flow).is_some_and(|last| last != flow) {
            self.compete_until = now + MEMORY;
        }
        if flow.level.priority >= self.top.0 || now >= self.top.1 {
            self.top = (flow.level.priority, now + MEMORY);
        }
    }

    /// Another replica has sent the pool a request.
    pub fn note_replica(&mut self, now: Moment) {
        self.shared_until = now + MEMORY;
    }

    pub fn include_replicas(&self, now: Moment) -> bool {
        now < self.shared_until
    }

    /// Whether there is more than one flow.
    pub fn compete(&self, now: Moment) -> bool {
        now < self.compete_until
    }

    /// The default priority may come at any time.
    pub fn outrank(&self, priority: i32, now: Moment) -> bool {
        priority < 0 || (priority < self.top.0 && now < self.top.1)
    }
}
