//! All that the picker knows of one endpoint.

mod backlog;
mod cache;
mod counters;
mod episode;
mod exact;
mod gauges;
mod health;
mod id;
mod lanes;
mod learning;
mod load;
mod models;
mod own_speed;
mod placement;
mod requests;
mod residents;
mod scrapes;
mod slots;
mod state;
mod views;

pub use self::models::ServedModels;
pub(crate) use self::{
    exact::Match,
    health::{Failure, Finding, Health},
    id::{EndpointId, FamilyId},
    load::{ExternalLoad, Reservation},
    placement::{Admission, FirstToken, Placement, Stage, Timing},
    residents::Resident,
    state::EndpointState,
};
