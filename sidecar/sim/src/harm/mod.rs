//! A search for scenarios in which usher does worse than a plain load balancer.
//!
//! A [`Scenario`] is drawn from a seed: a pool, what happens to it, and its traffic. A [`Contest`] runs it under two
//! balancers, which gives a [`Trial`]. One run cannot tell harm from chance, so a [`Search`] judges those that look bad
//! on new runs.

mod describe;
mod draw;
mod scenario;
mod search;
mod shrink;
mod traffic;
mod trial;

pub use self::{
    scenario::{Contest, Scenario},
    search::Search,
    trial::{Harm, Trial},
};
