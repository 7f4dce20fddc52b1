//! The reference engine.
//!
//! Work is measured in the milliseconds that an 8B model on one H100 would take. Only the proportions matter: each
//! rank's real speed is learnt as a multiple, its slowness.

use crate::base::{Tokens, Work};

/// Prefill: the work for a token, and what each token of context before it adds.
const PREFILL_PER_TOKEN: Work = Work(0.025);
const ATTENTION_PER_TOKEN: Work = Work(1e-6);

/// A decoding step: its fixed work, and what each sequence and each token of context adds.
const STEP: Work = Work(7.0);
const STEP_PER_SEQUENCE: Work = Work(0.005);
const STEP_PER_TOKEN: Work = Work(6e-5);

/// The work of prefilling a prompt of `tokens`, of which the first `cached` are there already.
pub(crate) fn prefill(tokens: Tokens, cached: Tokens) -> Work {
    (PREFILL_PER_TOKEN + ATTENTION_PER_TOKEN * (tokens + cached).0 * 0.5) * (tokens - cached).0
}

/// The work of prefilling `tokens` that have little context before them.
pub(crate) fn short_prefill(tokens: Tokens) -> Work {
    PREFILL_PER_TOKEN * tokens.0
}

/// The work of one decoding step over `context`.
pub(crate) fn step(context: Tokens) -> Work {
    STEP + STEP_PER_TOKEN * context.0
}

/// What `sequences` that have this much `context` in all add to each decoding step.
pub(crate) fn step_share(context: Tokens, sequences: f64) -> Work {
    STEP_PER_TOKEN * context.0 + STEP_PER_SEQUENCE * sequences
}
