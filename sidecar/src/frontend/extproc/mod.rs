//! The front end for a gateway that calls an endpoint picker: Envoy's ext_proc, by the Endpoint Picker protocol of the
//! Gateway API Inference Extension. It only translates; the scheduler decides.

mod args;
mod attributes;
mod exchange;
mod frontend;
mod grpc;
mod guard;
mod health;
mod messages;
mod outgoing;
mod overflow;
mod server;
mod tls;
mod upload;

pub use self::{args::Args, server::open};
