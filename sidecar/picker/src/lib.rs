//! usher's routing decisions.
//!
//! [`Picker`] is one state machine with no IO: [`Event`]s go in, [`Effect`]s come out, and time and the random seed are
//! arguments. The filter's socket, ext_proc, other replicas and the simulator all speak in those events, so a simulated
//! result is a result of the shipped code.

mod effect;
mod event;
pub mod intake;
pub mod prompt;
mod view;

pub use effect::*;
pub use event::*;
pub use prompt::Prompt;
pub use view::*;
