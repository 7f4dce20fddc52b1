mod backlog;
pub(crate) mod engine;
mod lanes;
mod own_speed;
mod speed;
mod transfer;

pub(crate) use self::{
    backlog::{Backlog, Expectation, Ticket},
    lanes::{Forecast, Lanes},
    own_speed::OwnSpeed,
    speed::{PoolSpeed, Speed},
    transfer::TransferCost,
};
