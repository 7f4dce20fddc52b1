//! The `usher` program: everything that touches a socket, a file or a clock.
//! docs/contributing/architecture.md maps its folders.
//!
//! This library is not an interface. It exports what the binary and the tests need, and may change in any release.
#![cfg_attr(not(feature = "simulator"), allow(dead_code))]

mod base;
mod cli;
mod envoy;
mod frontend;
mod observe;
mod scheduler;
mod serve;
mod sources;

pub use cli::main;

#[doc(hidden)]
pub use self::{
    base::client::{Client, Trust},
    observe::telemetry::{Args as TelemetryArgs, Pool, Telemetry},
    scheduler::Scheduler,
};
