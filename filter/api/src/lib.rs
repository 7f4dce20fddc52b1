//! What usher knows of the APIs that model servers speak: their routes, what must be changed in a request, and how to
//! read a response.
//!
//! The filter and the sidecar both use this crate, so a request is treated alike on either front end, and whether or not
//! the sidecar is up. It does no IO. It runs inside Envoy, where nothing may panic.

mod account;
mod api;
pub mod apis;
pub mod engines;
mod head;
mod json;
pub mod pairing;
mod refusal;
pub mod request;
pub mod response;
pub mod stored;
pub mod tenants;
pub mod text;

pub use self::{
    account::{Account, Count, Counts, Pace, Work},
    api::Api,
    apis::default_paths,
    head::*,
    refusal::{Form, Refusal, Reply},
};
