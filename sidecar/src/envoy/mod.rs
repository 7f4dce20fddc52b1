//! The files through which usher configures a stock Envoy, and the Envoy that `usher gateway` runs.

mod dir;
pub mod endpoints;
pub mod health;
pub mod init;
pub mod process;

pub use dir::Dir;

/// The oldest Envoy that has every setting in the bootstrap, and the oldest that the tests run on.
pub const MIN_VERSION: (u32, u32) = (1, 36);
