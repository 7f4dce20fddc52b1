//! The `usher` program: everything that touches a socket, a file or a clock.

pub mod client;
pub mod discovery;
pub mod drain;
pub mod fault;
pub mod kubernetes;
pub mod listener;
pub mod scrape;
pub mod sim_server;
pub mod simulate;
pub mod snapshot;
pub mod text;
pub mod usage;
