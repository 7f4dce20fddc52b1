//! What an engine runs on, and how it is configured.

/// How an engine differs from the reference one, which is the default.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hardware {
    /// At 2, prompts are read twice as fast.
    pub prefill_speed: f64,
    /// At 2, a step without prefill takes half as long.
    pub decode_speed: f64,
    pub kv_tokens: u64,
}

impl Default for Hardware {
    fn default() -> Self {
        Self { prefill_speed: 1.0, decode_speed: 1.0, kv_tokens: 467_280 }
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
