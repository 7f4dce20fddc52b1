//! usher's routing decisions.
//!
//! [`Picker`] is one state machine with no IO: [`Event`]s go in, [`Effect`]s come out, and time and the random seed are
//! arguments. The filter's socket, ext_proc, other replicas and the simulator all speak in those events, so a simulated
//! result is a result of the shipped code.

mod catalog;
mod choice;
mod clock;
mod config;
mod demand;
mod effect;
mod engine;
mod event;
mod index;
pub mod intake;
mod ledger;
mod picker;
mod pod;
mod policy;
mod pool;
pub mod prompt;
mod queue;
mod view;

pub use config::*;
pub use effect::*;
pub use event::*;
pub use picker::{MODEL_REFRESH_GAP, MODEL_WAIT, Picker};
pub use policy::{Policy, UnknownPolicy};
pub use prompt::Prompt;
pub use view::*;
