//! What a request asks for, and what must be changed in it before a model server gets it.

mod abridge;
mod access;
mod classify;
mod compression;
mod edit;
mod fields;
pub mod multipart;
mod objective;
mod opening;
mod plan;
mod remainder;
mod rewrite;

pub use self::{
    abridge::{Abridger, LONG_STRING_BYTES, Omissions, Omitted},
    classify::{Classifier, Trusted},
    compression::{Compression, NotInflated},
    edit::{Edit, append, apply},
    fields::Fields,
    objective::{Objective, Slo, WhenLate},
    plan::{ModelRule, Occasion, Plan, Rules, Writer},
    remainder::Remainder,
    rewrite::{Match, ModelMatch, Rewrite, Rule, Target},
};
