//! A search for scenarios in which usher does worse than a plain load balancer.
//!
//! A [`Scenario`] is drawn from a seed: a pool, what happens to it, and its traffic. It is run once under usher and
//! once under Envoy's least request among two random pods, which gives a [`Trial`].

mod describe;
mod draw;
mod scenario;
mod shrink;
mod traffic;
mod trial;

pub use self::{
    scenario::Scenario,
    trial::{MAX_EXTRA_FAILURES, MAX_RATIO, Trial, USUAL_RATIO},
};
