//! `usher simulate`, `usher sim-server` and `--record-trace`, as a user runs them.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod command;
mod server;
mod sizing;
