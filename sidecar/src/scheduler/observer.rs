//! How the metrics, the trace recorder and other replicas follow requests.

use std::time::Duration;

use usher_picker::RequestId;

use super::{
    ledger::Charge,
    request::{Finish, RequestState},
    stored::StoredResponse,
};

/// An observer is called under the scheduler's lock. It may update numbers or add to a queue, but must not wait, log,
/// or call the scheduler.
pub trait Observer: Send + Sync {
    /// The picker took this long over a request that has just arrived.
    fn decided(&self, _took: Duration) {}
    /// The request is now assigned to its `endpoint`.
    fn assigned(&self, _id: RequestId, _tracked: &RequestState) {}
    /// The request did not follow its pick, and is on no known endpoint.
    fn unassigned(&self, _id: RequestId) {}
    /// The prefill that another endpoint did for the request has ended.
    fn prefilled(&self, _id: RequestId, _tracked: &RequestState) {}
    fn first_byte(&self, _id: RequestId, _tracked: &RequestState) {}
    /// An endpoint has stored a response, or more is known of it.
    fn stored(&self, _response: &StoredResponse) {}
    fn finished(&self, id: RequestId, tracked: &RequestState, finish: &Finish);
    /// Tokens have been used. For most requests this follows at once on their end.
    fn charged(&self, _charge: &Charge) {}
}
