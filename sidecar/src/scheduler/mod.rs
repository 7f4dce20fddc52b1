//! The picker with a clock and a lock around it. Every front end, the scrapers and other replicas meet it here.

mod handle;
mod notice;
mod observer;
mod request;
mod settings;
mod state;

pub use self::{
    handle::Scheduler,
    observer::Observer,
    request::{Arrival, Finish, RequestState},
};
