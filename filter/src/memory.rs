//! The memory that the bodies of requests take in Envoy, on all its workers, and what gives way as that grows.
//!
//! The bodies of requests that wait in the sidecar's queue are not counted here. The queue has a quarter of the limit.

use usher_wire::SMALL_BODY_BYTES;

use crate::{Host, Sum};

/// A worker tells the others when its part has changed by this much.
const STEP_BYTES: u64 = 1 << 20;

/// Large bodies lose each thing when bodies take so many sixteenths of the limit. Small ones lose only their retry.
const LARGE_LOSE_RETRY: u64 = 2;
const SMALL_LOSE_RETRY: u64 = 4;
const LARGE_GO_UNREAD: u64 = 4;
const LARGE_ARE_REFUSED: u64 = 6;

#[derive(Debug)]
pub struct Memory {
    sixteenth: u64,
    own: u64,
    /// What this worker has last added to the sum, and what the other workers had added then.
    shared: u64,
    others: u64,
    workers: u64,
}

impl Memory {
    pub fn new(limit: u64) -> Self {
        Self { sixteenth: limit / 16, own: 0, shared: 0, others: 0, workers: 1 }
    }

    /// A request that took `before` bytes now takes `after`.
    pub fn change(&mut self, host: &mut impl Host, before: u64, after: u64) {
        self.own = self.own + after - before;
        if self.own.abs_diff(self.shared) >= STEP_BYTES {
            self.share(host);
        }
    }

    pub fn share(&mut self, host: &mut impl Host) {
        let sum = host.add_to(Sum::BodyBytes, self.own.wrapping_sub(self.shared));
        self.shared = self.own;
        self.others = sum.saturating_sub(self.own);
    }

    pub fn set_workers(&mut self, workers: u64) {
        self.workers = workers.max(1);
    }

    /// A VM's memory never shrinks, so each keeps room for the largest body that it has read.
    pub fn largest_readable(&self) -> u64 {
        (self.sixteenth / self.workers).max(SMALL_BODY_BYTES as u64)
    }

    /// Whether Envoy may keep a copy of a body of this size, with which to try another endpoint.
    pub fn allows_retry(&self, bytes: usize) -> bool {
        self.is_below(if bytes > SMALL_BODY_BYTES { LARGE_LOSE_RETRY } else { SMALL_LOSE_RETRY })
    }

    pub fn holds_large_bodies(&self) -> bool {
        self.is_below(LARGE_GO_UNREAD)
    }

    pub fn passes_large_bodies(&self) -> bool {
        self.is_below(LARGE_ARE_REFUSED)
    }

    fn is_below(&self, sixteenths: u64) -> bool {
        self.own + self.others < sixteenths * self.sixteenth
    }
}
