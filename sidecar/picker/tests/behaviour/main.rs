//! The picker's behaviour, seen through its events and effects on a virtual clock.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod accounting;
mod baselines;
mod blame;
mod conversations;
mod events;
mod evidence;
mod flow_control;
mod health;
mod learning;
mod models;
mod pairs;
mod properties;
mod ranks;
mod rig;
mod scheduling;
mod targets;
