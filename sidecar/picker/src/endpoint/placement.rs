//! One request's stay on one endpoint, and what that teaches of speeds and sizes.

use std::{sync::Arc, time::Duration};

use super::{backlog::QueuedPrefill, id::EndpointId, load::Load};
use crate::{
    Prompt, Usage,
    clock::Moment,
    index::Hit,
    units::{Millis, Work},
};

/// In a prefill shorter than this, the network and the engine's step hide the speed.
const MIN_TELLING_WORK: Work = Work(10.0);
/// A prefill or a prompt of this size is a full sample.
const FULL_SAMPLE_WORK: Work = Work(200.0);
const FULL_SAMPLE_BYTES: f64 = 8192.0;

/// The receipt for a request that an endpoint has admitted. Releasing it takes off exactly what admitting put on.
#[derive(Debug)]
pub(crate) struct Placement {
    pub(super) endpoint: EndpointId,
    pub(super) prompt: Arc<Prompt>,
    pub(super) load: Load,
    pub(super) hit: Hit,
    pub(super) prefill: QueuedPrefill,
    /// The request's own prefill, and all that stood between it and its first token.
    pub(super) work: Work,
    pub(super) work_to_first_token: Work,
}

/// When a request's prefill ended.
#[derive(Clone, Copy, Debug)]
pub(crate) enum FirstToken {
    At(Moment),
    /// At this moment or before it.
    By(Moment),
}

/// A measurement, and how much it counts, up to 1.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub value: f64,
    pub weight: f64,
}

impl Placement {
    pub fn endpoint(&self) -> EndpointId {
        self.endpoint
    }

    pub fn work(&self) -> Work {
        self.work
    }

    /// The engine's slowness, if the first token took this long.
    pub(super) fn slowness(&self, taken: Duration) -> Option<Sample> {
        (self.work >= MIN_TELLING_WORK).then(|| Sample {
            value: Millis::from(taken) / self.work_to_first_token.at(1.0),
            weight: self.work * (self.work / FULL_SAMPLE_WORK).min(1.0) / self.work_to_first_token,
        })
    }

    pub(super) fn tokens_per_byte(&self, usage: Usage) -> Option<Sample> {
        let bytes = f64::from(self.prompt.bytes());
        // A chat template adds tokens of its own, which would swamp a short prompt.
        let tokens = usage.prompt_tokens.filter(|&tokens| tokens > 0 && bytes >= FULL_SAMPLE_BYTES / 8.0)?;
        Some(Sample {
            value: (f64::from(tokens) / bytes).clamp(0.1, 1.0),
            weight: (bytes / FULL_SAMPLE_BYTES).min(1.0),
        })
    }
}
