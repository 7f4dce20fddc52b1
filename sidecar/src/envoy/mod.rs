//! The files through which usher configures a stock Envoy, and the Envoy that `usher gateway` runs.

pub mod admission;
mod dir;
mod download;
pub mod endpoints;
mod extensions;
pub mod filter_config;
pub mod health;
pub mod init;
mod options;
mod paths;
pub mod process;
mod setup;
mod tls;
mod tracing;

pub use self::{
    dir::{Dir, replace},
    options::Options,
    setup::Setup,
};

/// The oldest Envoy that has every setting in the bootstrap, and the oldest that the tests run on.
pub const MIN_VERSION: Version = (1, 36);

/// The oldest Envoy that is known to apply a route's buffer limit to a filter that holds the body. 1.36 does not.
pub const ROUTE_BUFFER_VERSION: Version = (1, 40);

/// The oldest Envoy that is known to retry a response that an upstream filter has held. 1.36 garbles the reply.
pub const GATE_VERSION: Version = (1, 40);

/// Major and minor.
pub type Version = (u32, u32);
