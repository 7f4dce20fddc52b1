//! usher's proxy-wasm filter. It holds a request, asks the sidecar, sets one header, and reports how the request went.
//!
//! [`Worker`] is a plain state machine that reaches Envoy through [`Host`]; only `abi` knows proxy-wasm. A trap would
//! hang the requests that the VM holds, so nothing here may panic.

#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

#[cfg(target_arch = "wasm32")]
mod abi;
mod alone;
mod annotations;
mod closers;
mod config;
mod deadline;
mod excerpt;
mod finals;
mod gate;
mod host;
mod link;
mod memory;
mod prefill;
mod request;
mod stream;
#[cfg(test)]
mod tests;
mod worker;

pub use config::Config;
pub use gate::Gate;
pub use host::{ContextId, Counter, Flow, Host, Level, Sum};
pub use worker::Worker;
