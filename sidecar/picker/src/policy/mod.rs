//! A policy only scores ranks. Eligibility, health and the queue are common to all.

mod admission;
mod baselines;
mod context;
mod delay;
mod eligibility;
mod eviction;
mod mechanism;
mod name;
mod pairing;
mod ranking;
mod residence;
mod room;
mod shortlist;
mod survey;
mod term;

pub(crate) use self::{
    admission::is_attainable,
    context::{Context, mix},
    pairing::choose,
    ranking::Ranking,
    room::{SLACK, reservation},
};
pub use self::{
    mechanism::Mechanism,
    name::{Policy, UnknownPolicy},
    ranking::{Candidate, Directions},
    term::Term,
};
