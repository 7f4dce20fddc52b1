//! Follows a server's KV events for as long as it has any.

mod follow;
mod subscriber;
#[cfg(test)]
mod tests;

pub use self::follow::{Follower, NO_EVENTS};
