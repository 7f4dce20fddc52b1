//! The scheduler's state with a clock and a lock around it. Every front end, the scrapers and other replicas meet here.

mod handle;
mod inflater;
mod notice;
mod observer;
pub mod overflow;

pub use self::{handle::Scheduler, observer::Observer};
