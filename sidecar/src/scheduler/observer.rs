//! How the metrics, the usage report and the trace recorder follow requests.

use std::time::Duration;

use usher_picker::RequestId;
use usher_scheduler::{Charge, Finish, RequestState};

/// An observer is called under the scheduler's lock. It may update numbers or add to a queue, but must not wait, log,
/// or call the scheduler.
pub trait Observer: Send + Sync {
    /// The picker took this long over a request that has just arrived.
    fn decided(&self, _took: Duration) {}
    fn finished(&self, _id: RequestId, _tracked: &RequestState, _finish: &Finish) {}
    /// Tokens have been used. For most requests this follows at once on their end.
    fn charged(&self, _charge: &Charge) {}
}
