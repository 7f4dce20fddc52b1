//! `usher simulate`, `usher sim-server`, `usher profile` and `--record-trace`, as a user runs them.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod command;
mod profiles;
mod report;
mod server;
mod sizing;
