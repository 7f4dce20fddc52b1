//! What all the other modules speak in: requests, endpoints, units, time and statistics.

pub mod disaggregation;
pub mod endpoint;
pub mod prompt;
pub mod request;
mod stats;
mod time;
mod units;

pub(crate) use self::{disaggregation::*, endpoint::*, prompt::*, request::*, stats::*, time::*, units::*};
