//! All that the picker knows of one endpoint.

mod backlog;
mod cache;
mod gauges;
mod health;
mod id;
mod load;
mod models;
mod placement;
mod slots;
mod state;

pub(crate) use self::{
    health::Health,
    id::EndpointId,
    load::{ExternalLoad, Reservation},
    models::ServedModels,
    placement::{FirstToken, Placement},
    state::EndpointState,
};
