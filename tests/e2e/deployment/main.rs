//! The chart, the drain and the release archive. No container engine runs here: see `kubelet`.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod archive;
mod chart;
mod drain;
mod install;
mod kubelet;
mod load;
mod picker;
mod release;
mod rollout;
mod upgrade;
mod values;
