//! usher's routing decisions.
//!
//! [`Picker`] is one state machine with no IO: [`Event`]s go in, [`Effect`]s come out, and time and the random seed are
//! arguments. Ownership follows the hardware: a model's pool owns its queue and its servers, and a server its ranks.
//!
//! Each module answers one question, and imports only those that are listed after it.

/// Which pool takes this event, and what follows?
mod picker;

/// What does the request ask for?
pub mod intake;

/// Who goes next, and who is refused?
mod queue;

/// Which rank costs least?
mod policy;

/// What state is this server in, and each of its ranks?
mod server;

/// How long will it take?
mod latency;

/// Is there a slot, and room in the KV cache?
mod capacity;

/// How much of the prompt is there?
pub mod cache;

/// Does the server work?
mod health;

/// Who serves this name?
mod models;

mod base;

pub use usher_api::{
    request::{Slo, WhenLate},
    response::Usage,
};

pub use self::{
    base::{disaggregation::*, endpoint::*, prompt::*, request::*},
    health::ServerChange,
    latency::Prediction,
    models::{MODEL_REFRESH_GAP, MODEL_WAIT, ServedModels},
    picker::*,
    policy::{Candidate, Directions, Mechanism, Policy, Term, UnknownPolicy},
    server::{CacheView, EndpointView, EngineView},
};
