//! What an engine's time goes on, and how long each kind of work takes it.
//!
//! The time of any work is a sum of products, so one regression learns every price from whatever was timed.

use derive_more::{Add, AddAssign, Mul, Sub};
use nalgebra::SVector;

use crate::base::{Millis, Tokens};

/// A number for each kind of work, in the order of [`Work`]'s constructors.
pub(super) type Kinds = SVector<f64, 8>;

/// vLLM computes so many tokens of prompts in one step.
const BATCH_TOKENS: Tokens = Tokens(8192.0);

#[derive(Clone, Copy, Debug, Default, Add, AddAssign, Sub, Mul)]
pub(crate) struct Work(pub(super) Kinds);

impl Work {
    /// Taking in a request with a prompt of so many `tokens`. This delays its first token, and holds up no other.
    #[inline]
    pub fn intake(tokens: Tokens) -> Self {
        Self([1.0, tokens.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0].into())
    }

    /// Computing a prompt of `tokens`, of which the first `cached` are there already. Each new token attends to all
    /// before it. Every response on the engine stands still meanwhile.
    #[inline]
    pub fn prefill(tokens: Tokens, cached: Tokens) -> Self {
        let new = (tokens - cached).0.max(0.0);
        Self([0.0, 0.0, 1.0, new, new * (tokens + cached).0 * 0.5, 0.0, 0.0, 0.0].into())
    }

    /// One step for so many `requests`, with this much `context` in all. A mixture of experts reads more of its
    /// weights for a larger batch, but ever fewer more, as the square root does.
    #[inline]
    pub fn step(requests: f64, context: Tokens) -> Self {
        Self([0.0, 0.0, 0.0, 0.0, 0.0, 1.0, requests.sqrt(), context.0].into())
    }

    pub(super) fn has_first_token(&self) -> bool {
        self.0[0] > 0.0
    }
}

/// All that a request needs of its server for a first token, once the prefills ahead of it are done.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Start {
    pub tokens: Tokens,
    pub cached: Tokens,
    /// False if another server computes the prompt, or none does.
    pub computes: bool,
    /// A step for the server's other requests, and whether the request must wait for one that is under way.
    pub step: Work,
    pub is_mid_step: bool,
}

impl Start {
    pub fn uncached(&self) -> Tokens {
        self.tokens - self.cached
    }

    pub fn prefill(&self) -> Work {
        Work::prefill(self.tokens, self.cached) * f64::from(self.computes)
    }

    /// The prefill, and the steps that it is spread over.
    pub fn engine_work(&self) -> Work {
        self.prefill() + self.step * (self.steps().ceil().max(1.0) + if self.is_mid_step { 0.5 } else { 0.0 })
    }

    /// How many of an engine's batches the prefill fills.
    pub fn steps(&self) -> f64 {
        f64::from(self.computes) * (self.uncached() / BATCH_TOKENS)
    }

    /// What the request adds to prefills that are queued. It shares their steps, and what each of those costs.
    pub fn joining_work(&self) -> Work {
        let fixed = Work::prefill(Tokens::ZERO, Tokens::ZERO);
        self.prefill() - fixed + (fixed + self.step) * self.steps()
    }

    pub fn work(&self) -> Work {
        Work::intake(self.tokens) + self.engine_work()
    }
}

/// The milliseconds for each unit of each kind of work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Timing(pub(super) Kinds);

/// An 8B model on one H100, which is assumed until an engine has been timed.
impl Default for Timing {
    fn default() -> Self {
        Self([3.0, 1e-4, 1.0, 0.0195, 8e-7, 5.8, 0.3, 4.2e-5].into())
    }
}

impl Timing {
    /// The test for zero lets the compiler drop the kinds that a constructor leaves out.
    #[inline]
    pub fn of(&self, work: Work) -> Millis {
        Millis((0..work.0.len()).filter(|&kind| work.0[kind] != 0.0).map(|kind| work.0[kind] * self.0[kind]).sum())
    }

    #[inline]
    pub fn prefill(&self, tokens: Tokens, cached: Tokens) -> Millis {
        self.of(Work::prefill(tokens, cached))
    }

    #[inline]
    pub fn step(&self, requests: f64, context: Tokens) -> Millis {
        self.of(Work::step(requests, context))
    }
}
