//! Finds a server's KV events, and follows them for as long as it has any.

mod follow;
mod sources;
mod subscriber;
#[cfg(test)]
mod tests;

pub use self::{
    follow::{Server, follow},
    sources::Engine,
};
