//! usher's routing decisions.
//!
//! [`Picker`] is one state machine with no IO: [`Event`]s go in, [`Effect`]s come out, and time and the random seed are
//! arguments. The filter's socket, ext_proc, other replicas and the simulator all speak in those events, so a simulated
//! result is a result of the shipped code.

mod catalog;
mod clock;
mod config;
mod disaggregation;
mod effect;
mod endpoint;
mod engine;
mod estimates;
mod event;
mod habits;
mod impatience;
mod in_flight;
mod index;
pub mod intake;
pub mod kv;
mod lookup;
mod member;
mod picker;
mod policy;
mod pool;
pub mod prompt;
mod queue;
mod ranking;
mod request;
mod retries;
mod size;
mod snapshot;
mod speed;
mod stats;
mod transfer;
mod units;
mod view;

pub use config::*;
pub use disaggregation::{Disaggregation, Generation, Handover, RemotePrefill, Role};
pub use effect::*;
pub use endpoint::ServedModels;
pub use event::*;
pub use lookup::{MODEL_REFRESH_GAP, MODEL_WAIT};
pub use member::*;
pub use picker::Picker;
pub use policy::{Policy, Term, UnknownPolicy};
pub use prompt::Prompt;
pub use request::*;
pub use snapshot::Snapshot;
pub use usher_api::response::Usage;
pub use view::*;
