//! Keeps reading each model server's metrics and list of models.

mod args;
mod kv_events;
mod models;
pub mod parser;
mod profile;
mod scrapers;
mod server;
mod settings;
mod shared;
mod spec;

pub use self::{
    args::{Args, Location, Overrides, path},
    kv_events::NO_EVENTS,
    models::ModelList,
    scrapers::{Scrapers, Status},
    server::{explain, jittered},
    shared::Access,
    spec::{Config, Spec},
};
