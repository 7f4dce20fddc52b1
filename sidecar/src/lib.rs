//! The `usher` program: everything that touches a socket, a file or a clock.

pub mod base;
pub mod cli;
pub mod envoy;
pub mod frontend;
pub mod observe;
pub mod scheduler;
pub mod serve;
pub mod sources;
