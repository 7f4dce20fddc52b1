//! A request whose body is being collected, and the memory that all such bodies may take.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use usher_api::Head;
use usher_wire::{BUFFER_BUDGET_BYTES, INSPECT_LIMIT_BYTES, SMALL_BODY_BYTES};

/// The bytes of bodies that are on their way in or out. Those that wait for a verdict are bounded by the queue.
#[derive(Clone, Debug, Default)]
pub struct Budget(Arc<AtomicUsize>);

/// A part of the budget, which is given back when this is dropped.
#[derive(Debug)]
pub struct Share {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub fn take(&self, bytes: usize) -> Share {
        self.0.fetch_add(bytes, Ordering::Relaxed);
        Share { budget: self.clone(), bytes }
    }

    fn is_spent(&self) -> bool {
        self.0.load(Ordering::Relaxed) > BUFFER_BUDGET_BYTES
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

#[derive(Debug)]
pub struct Upload {
    pub head: Head,
    pub subset: Option<Vec<SocketAddr>>,
    /// The request's `content-length`.
    pub declared: Option<u64>,
    pub body: Vec<u8>,
    pub share: Share,
}

impl Upload {
    pub fn push(&mut self, mut chunk: Vec<u8>) {
        if self.body.is_empty() {
            self.body = chunk;
        } else {
            self.body.append(&mut chunk);
        }
        self.share = self.share.budget.take(self.body.len());
    }

    /// The size of the whole body, as far as is known.
    pub fn size(&self) -> u64 {
        self.declared.unwrap_or(0).max(self.body.len() as u64)
    }

    /// Whether to wait for more of the body.
    pub fn has_room(&self) -> bool {
        self.body.len() <= INSPECT_LIMIT_BYTES && (self.body.len() <= SMALL_BODY_BYTES || !self.share.budget.is_spent())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn upload(budget: &Budget, bytes: usize) -> Upload {
        let mut upload =
            Upload { head: Head::default(), subset: None, declared: None, body: Vec::new(), share: budget.take(0) };
        upload.push(vec![0; bytes]);
        upload
    }

    #[test]
    fn a_body_is_collected_up_to_the_limit() {
        let mut upload = upload(&Budget::default(), INSPECT_LIMIT_BYTES);
        assert!(upload.has_room());
        upload.push(vec![0]);
        assert!(!upload.has_room());
    }

    #[test]
    fn a_spent_budget_stops_only_large_bodies_and_comes_back() {
        let budget = Budget::default();
        let others = budget.take(BUFFER_BUDGET_BYTES);
        let [small, large] = [SMALL_BODY_BYTES, SMALL_BODY_BYTES + 1].map(|bytes| upload(&budget, bytes));
        assert!(small.has_room() && !large.has_room());
        drop(others);
        assert!(large.has_room());
        drop((small, large));
        assert_eq!(budget.0.load(Ordering::Relaxed), 0);
    }
}
