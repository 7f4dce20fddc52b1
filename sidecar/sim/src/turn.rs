//! The unit that traces and workloads are made of.

use std::time::Duration;

use crate::Content;

/// One request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Turn<P = Content> {
    /// How long after the client's previous response this turn is sent. For a client's first turn: after the start of
    /// the run.
    pub pause: Duration,
    pub prompt: P,
    pub output_tokens: u32,
}
