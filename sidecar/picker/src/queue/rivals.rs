//! The priorities and tenants that a pool has seen lately. One that has nothing waiting just now will soon be back.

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
}

impl Rivals {
    /// A request of this flow has arrived.
    pub fn note(&mut self, flow: FlowId, now: Moment) {
        if self.last.replace(flow).is_some_and(|last| last != flow) {
            self.compete_until = now + MEMORY;
        }
        if flow.priority >= self.top.0 || now >= self.top.1 {
            self.top = (flow.priority, now + MEMORY);
        }
    }

    /// Whether there is more than one flow.
    pub fn compete(&self, now: Moment) -> bool {
        now < self.compete_until
    }

    pub fn outrank(&self, priority: i32, now: Moment) -> bool {
        priority < self.top.0 && now < self.top.1
    }
}
