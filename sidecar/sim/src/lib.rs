//! A model of a pool of inference engines, and the replay of traffic against it in virtual time.
//!
//! A [`Trace`] at some load makes a [`Workload`]. [`replay`] routes it with usher's own picker, which is told only what
//! it would be told live, and gives a [`Sample`] for each request. [`Summary`] turns those into figures.

mod content;
pub mod engine;
mod generate;
pub mod harm;
mod replay;
mod server;
mod stats;
mod summary;
pub mod trace;
mod turn;
mod workload;

pub use content::Content;
pub use replay::{Balancer, Change, ChangeKind, Delays, Habits, Interruption, Replay, Setup, interrupt, replay};
pub use server::{Fault, Page, Server};
pub use stats::{geometric_mean, quantile};
pub use summary::{Fate, Response, Sample, SizeClass, Summary};
pub use trace::Trace;
pub use turn::Turn;
pub use usher_picker::Slo;
pub use workload::{Client, Workload};
