mod backlog;
mod fit;
mod forecast;
mod own_timing;
mod prediction;
mod promises;
mod timing;
mod transfer;

pub use self::prediction::Prediction;
pub(crate) use self::{
    backlog::{Backlog, Expectation, Ticket},
    fit::{Fit, Sample},
    forecast::{Forecast, Waits},
    own_timing::OwnTiming,
    promises::{Decoding, PromiseId, Promises},
    timing::{Start, Timing, Work},
    transfer::TransferCost,
};
