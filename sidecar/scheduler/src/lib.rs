//! All that one gateway decides, from a request's arrival to its end. It does no IO and reads no clock.
//!
//! [`Rules`] read a request, which needs no lock. [`State`] then takes the request, the front end's reports on it, and
//! the other replicas' batches. It says what follows in [`Action`]s. The sidecar and the simulator both run it.

mod annotations;
mod arrival;
pub mod budgets;
mod ledger;
pub mod model_list;
mod pairing;
mod parcel;
mod reader;
mod reason;
pub mod replicas;
mod request;
pub mod settings;
mod state;
mod stored;

pub use self::{
    arrival::{Arrival, Decision, Inflated},
    ledger::Charge,
    pairing::{Connector, Pairing, Protocol},
    parcel::Parcel,
    reader::{Incoming, Rules},
    reason::why_first,
    request::{Finish, PredictionError, Prefill, RequestState},
    state::{Action, State},
};
