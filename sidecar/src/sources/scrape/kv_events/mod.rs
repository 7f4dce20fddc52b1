//! Finds a server's KV events, and follows them for as long as it has any.

mod follow;
mod sources;
mod subscriber;
#[cfg(test)]
mod tests;

pub use self::{
    follow::{NO_EVENTS, Server, follow},
    sources::Engine,
};
