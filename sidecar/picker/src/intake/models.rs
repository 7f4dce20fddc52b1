//! What an operator says of one model.

use std::time::Duration;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelRule {
    pub name: String,
    /// The model that takes a request when this one has no sound pod, or the request has waited `fallback_after`.
    pub fallback: Option<String>,
    pub fallback_after: Option<Duration>,
}
