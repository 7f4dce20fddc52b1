//! Finds the pool.

mod member;

pub use member::{Listing, Member};
