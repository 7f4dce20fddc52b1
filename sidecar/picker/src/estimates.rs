//! What is learnt of the endpoints that serve one base model, and of their traffic, as a whole.

use std::ops::{AddAssign, Mul, Sub};

use crate::{
    clock::Moment,
    habits::Habits,
    speed::SpeedFit,
    stats::{Mean, Ratio},
    transfer::TransferCost,
    units::{Bytes, Millis, Tokens},
};

#[derive(Debug)]
pub(crate) struct PoolEstimates {
    pub speed: SpeedFit<32>,
    /// The time that requests take beyond what is predicted, for each request that they find on their endpoint. It is in
    /// milliseconds, like the other times here.
    pub crowding: Ratio<128>,
    /// How long a served request takes, and how long it takes to its first byte if it is not streamed and if it is.
    pub duration: Mean<64>,
    pub time_to_answer: [Mean<64>; 2],
    pub tokens_per_byte: Mean<64>,
    pub output_tokens: Mean<256>,
    /// The share of prompt tokens that are found in a cache.
    pub hit_ratio: Ratio<256>,
    /// How long a prefix lies idle before it is used again.
    pub reuse_gap: Ratio<256>,
    /// The share of a stored response that the next turn finds cached. Templates may drop or reword a response.
    pub response_reuse: Ratio<32>,
    /// What it takes to restore a prefix from the CPU, and from disk, as a share of computing it.
    pub restore_prices: [Mean<16>; 2],
    pub transfer: TransferCost,
    pub habits: Habits,
    /// A larger prompt may be more than the engines take.
    pub largest_served: Bytes,
    /// Of all requests so far.
    pub outcomes: Outcomes,
    /// A clock that runs with the traffic: it gains 1 when there has been a pick for each endpoint.
    pub rounds: f64,
    pub members: usize,
    /// The highest priority seen lately, and when that lapses.
    pub top_priority: (i32, Moment),
}

impl Default for PoolEstimates {
    fn default() -> Self {
        Self {
            speed: SpeedFit::default(),
            crowding: Ratio::default(),
            duration: Mean::assuming(1000.0),
            time_to_answer: [Mean::assuming(0.0); 2],
            tokens_per_byte: Mean::assuming(0.25),
            output_tokens: Mean::assuming(256.0),
            hit_ratio: Ratio::default(),
            reuse_gap: Ratio::default(),
            response_reuse: Ratio::default(),
            restore_prices: [0.25, 0.75].map(Mean::assuming),
            transfer: TransferCost::default(),
            habits: Habits::default(),
            largest_served: Bytes::ZERO,
            outcomes: Outcomes::default(),
            rounds: 0.0,
            members: 0,
            top_priority: (i32::MIN, Moment::default()),
        }
    }
}

impl PoolEstimates {
    pub fn tokens(&self, bytes: Bytes) -> Tokens {
        bytes.to_tokens(self.tokens_per_byte.get())
    }

    pub fn usual_time_to_answer(&self, streamed: bool) -> Option<Millis> {
        self.time_to_answer[usize::from(streamed)].known().map(Millis)
    }
}

/// Counts of requests. They may be fractions, where old ones count for less.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Outcomes {
    pub served: f64,
    pub failed: f64,
}

impl Outcomes {
    pub const SERVED: Self = Self { served: 1.0, failed: 0.0 };
    pub const FAILED: Self = Self { served: 0.0, failed: 1.0 };

    pub fn total(self) -> f64 {
        self.served + self.failed
    }
}

impl AddAssign for Outcomes {
    fn add_assign(&mut self, other: Self) {
        self.served += other.served;
        self.failed += other.failed;
    }
}

/// No count falls below zero.
impl Sub for Outcomes {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { served: (self.served - other.served).max(0.0), failed: (self.failed - other.failed).max(0.0) }
    }
}

impl Mul<f64> for Outcomes {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self { served: self.served * factor, failed: self.failed * factor }
    }
}
