//! The picker with a clock and a lock around it. Every front end, the scrapers and other replicas meet it here.

mod annotations;
mod arrival;
mod handle;
mod inflater;
mod ledger;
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
    arrival::{Arrival, Decision},
    handle::Scheduler,
    ledger::Charge,
    observer::Observer,
    pairing::{Connector, Pairing, Protocol},
    reader::Incoming,
    reason::why_first,
    request::{Finish, Prefill, RequestState},
    stored::StoredResponse,
};
