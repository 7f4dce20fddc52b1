//! Starts real components on loopback for usher's tests and benchmarks, and stops them when they are dropped.

pub mod control_plane;
pub mod peers;
pub mod process;
pub mod wait;

pub use process::{Process, free_address, root, tool, usher};
pub use wait::{eventually, until};
