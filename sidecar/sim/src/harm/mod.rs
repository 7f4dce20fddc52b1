//! A search for scenarios in which usher does worse than a plain load balancer.
//!
//! A [`Scenario`] is drawn from a seed: a pool, what happens to it, and its traffic. A [`Contest`] runs it under two
//! balancers, which gives a [`Trial`]. One run cannot tell harm from chance, so a [`Search`] judges those that look bad
//! on new runs. An [`Incident`] is drawn likewise, to test a diagnosis.

mod describe;
mod draw;
mod incident;
mod scenario;
mod search;
mod shrink;
mod traffic;
mod trial;

pub use self::{
    incident::{Cause, Incident},
    scenario::{Contest, Scenario},
    search::Search,
    trial::{Harm, Trial},
};
