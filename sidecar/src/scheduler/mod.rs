//! The picker with a clock and a lock around it. Every front end, the scrapers and other replicas meet it here.

mod annotations;
mod directions;
mod handle;
mod inflate;
mod model_field;
mod model_list;
mod notice;
mod observer;
mod reader;
mod reason;
mod request;
mod settings;
mod state;
mod stored;

pub use self::{
    handle::Scheduler,
    observer::Observer,
    reason::why_first,
    request::{Arrival, Decision, Finish, RequestState},
    stored::StoredResponse,
};
