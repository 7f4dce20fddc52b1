//! Starts real components on loopback for usher's tests and benchmarks, and stops them when they are dropped.

pub mod bodies;
pub mod browser;
pub mod client;
pub mod control_plane;
pub mod engines;
pub mod extproc;
pub mod filter;
pub mod gateway;
pub mod go_picker;
pub mod isolation;
pub mod mock;
pub mod pages;
pub mod peers;
pub mod process;
pub mod publisher;
pub mod sglang;
mod sim;
pub mod tls;
pub mod valkey;
pub mod vllm;
pub mod wait;

pub use client::{Reply, Stream, chat, get};
pub use gateway::Gateway;
pub use mock::MockPod;
pub use process::{Process, free_address, root, tool, usher, usher_path};
pub use sim::SimServer;
pub use wait::{eventually, until};
