//! What a gateway tells its other replicas of its requests, and what it makes of theirs.

mod batch;
mod outbox;
mod peers;

pub use self::{
    batch::{Batch, Unreadable},
    peers::{Age, Incarnations},
};
pub(crate) use self::{outbox::Outbox, peers::Peers};
