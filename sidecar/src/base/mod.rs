//! Sockets, files, processes and the log. Nothing here knows about routing.

pub mod child;
pub mod client;
pub mod counted;
pub mod fault;
pub mod flags;
pub mod kubernetes;
pub mod listener;
pub mod log;
pub mod offload;
pub mod outages;
pub mod panic;
pub mod readiness;
pub mod signals;
pub mod text;
pub mod token;
pub mod zeromq;
