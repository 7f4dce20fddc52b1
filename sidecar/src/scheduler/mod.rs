//! The picker with a clock and a lock around it. Every front end, the scrapers and other replicas meet it here.

mod annotations;
mod arrival;
mod directions;
mod handle;
mod inflate;
mod model_field;
mod model_list;
mod notice;
mod observer;
mod pairing;
mod reader;
mod reason;
mod request;
mod settings;
mod state;
mod stored;

pub use self::{
    arrival::Arrival,
    handle::Scheduler,
    observer::Observer,
    pairing::{Connector, Pairing, Protocol},
    reason::why_first,
    request::{Decision, Finish, Prefill, RequestState},
    stored::StoredResponse,
};
