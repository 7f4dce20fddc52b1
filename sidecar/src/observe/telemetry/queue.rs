//! What waits in the picker, and what has left it.

use serde::{Deserialize, Serialize};
use usher_picker::QueueView;

use crate::scheduler::Scheduler;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Queue {
    pub requests: usize,
    pub bytes: u64,
    pub longest_wait_ms: u64,
    /// This gateway's requests that have left the queue and not ended.
    pub in_flight: usize,
    pub saturation: Option<f64>,
}

impl Queue {
    pub(super) fn read(scheduler: &Scheduler) -> Self {
        let (queue, open_requests) = scheduler.queue();
        Self::new(&queue, open_requests)
    }

    pub(super) fn new(queue: &QueueView, open_requests: usize) -> Self {
        Self {
            requests: queue.requests,
            bytes: queue.bytes,
            longest_wait_ms: queue.longest_wait.as_millis() as u64,
            in_flight: open_requests.saturating_sub(queue.requests),
            saturation: queue.saturation,
        }
    }
}
