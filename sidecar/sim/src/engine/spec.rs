//! What an engine runs on, and how it is configured.

use super::{Profile, table::Table};

/// A profile, and how an engine differs from it. The default is the reference profile as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hardware {
    pub profile: &'static Profile,
    /// At 2, prompts are read twice as fast.
    pub prefill_speed: f64,
    /// At 2, a step without prefill takes half as long.
    pub decode_speed: f64,
    pub kv_tokens: u64,
    /// Each step is longer or shorter at random, by up to this share.
    pub jitter: f64,
}

/// The members of one step that do the same kind of work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch {
    /// Prompt tokens, or decoding requests.
    pub size: u64,
    /// The sum of the contexts that each of them comes after. It can be negative if several prompts share the step.
    pub context: i64,
}

impl Batch {
    /// A profile times one prompt, whose tokens attend to all before them in the step. Those of another prompt do not,
    /// and so come after that much less context.
    pub(super) fn add_chunk(&mut self, tokens: u32, computed: u32) {
        self.context += i64::from(tokens) * (i64::from(computed) - self.size as i64);
        self.size += u64::from(tokens);
    }
}

impl Hardware {
    pub const USUAL_JITTER: f64 = 0.05;

    /// The milliseconds of a step, before jitter. The weights are read once for both kinds of work, which saves the
    /// smaller of their floors.
    pub fn step_ms(&self, prefill: Batch, decode: Batch) -> f64 {
        let time = |table: &Table, Batch { size, context }, speed: f64| match size as f64 {
            0.0 => (0.0, 0.0),
            size => (table.at(size, context as f64 / size) / speed, table.floor() / speed),
        };
        let (prefill, prefill_floor) = time(&self.profile.prefill, prefill, self.prefill_speed);
        let (decode, decode_floor) = time(&self.profile.decode, decode, self.decode_speed);
        (prefill + decode - prefill_floor.min(decode_floor)).max(prefill).max(decode)
    }
}

impl From<&'static Profile> for Hardware {
    fn from(profile: &'static Profile) -> Self {
        Self {
            profile,
            prefill_speed: 1.0,
            decode_speed: 1.0,
            kv_tokens: profile.kv_tokens,
            jitter: Self::USUAL_JITTER,
        }
    }
}

impl Default for Hardware {
    fn default() -> Self {
        Profile::reference().into()
    }
}

/// How an engine is configured. The default is vLLM's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// How many requests run at once.
    pub slots: u32,
    /// How many tokens one step computes.
    pub batch_tokens: u32,
    /// The longest prompt and response together.
    pub context_tokens: u32,
    pub prefix_caching: bool,
    /// The size of a second cache in CPU memory, which gets a copy of every prompt.
    pub offload_tokens: u64,
    pub publishes_events: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            slots: 256,
            batch_tokens: 8192,
            context_tokens: u32::MAX,
            prefix_caching: true,
            offload_tokens: 0,
            publishes_events: false,
        }
    }
}
