//! The flags that describe a simulated server.

use std::time::Duration;

use clap::value_parser;
use usher_sim::{
    Server,
    engine::{Engine, Hardware, Limits, Profile},
};

use super::faults::Faults;
use crate::{
    base::flags,
    cli::simulate::{
        engine::parse_profile,
        numbers::{KV_TOKENS, parse_share, parse_speed},
    },
};

const MODEL: &str = "sim";
const ADAPTER_SLOTS: u16 = 4;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The name of the model. A request for another gets 404
    #[arg(long, value_name = "NAME", default_value = MODEL)]
    pub model: String,
    /// Its step times: a shipped profile, or a file from `usher profile`
    #[arg(long, value_name = "NAME|FILE", default_value = Profile::REFERENCE_NAME, value_parser = parse_profile)]
    engine: &'static Profile,
    /// How fast prompts are read, as a multiple of the profile's speed
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = parse_speed)]
    pub prefill_speed: f64,
    /// How fast responses are written, likewise
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = parse_speed)]
    pub decode_speed: f64,
    /// The size of the KV cache [default: the profile's]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(KV_TOKENS))]
    kv_tokens: Option<u64>,
    /// The share by which each step is longer or shorter at random
    #[arg(long, value_name = "SHARE", default_value_t = Hardware::USUAL_JITTER, value_parser = parse_share)]
    jitter: f64,
    /// The bearer token that requests under /v1 must carry
    #[arg(long, value_name = "KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// A LoRA adapter to serve. Repeat the flag for more
    #[arg(long = "adapter", value_name = "NAME", value_delimiter = ',')]
    pub adapters: Vec<String>,
    /// How many adapters can run at once
    #[arg(long, value_name = "N", default_value_t = ADAPTER_SLOTS, value_parser = value_parser!(u16).range(1..))]
    pub adapter_slots: u16,
    #[command(flatten)]
    pub quirks: Quirks,
    #[command(flatten)]
    pub faults: Faults,
}

#[derive(Clone, Copy, Debug, Default, clap::Args)]
#[command(next_help_heading = "How real servers differ")]
pub struct Quirks {
    /// How many data-parallel engines share the port, each with its own cache [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=256))]
    pub ranks: Option<u16>,
    /// How many requests an engine runs at once [default: 256]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    slots: Option<u32>,
    /// How many tokens one step computes [default: 8192]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    batch_tokens: Option<u32>,
    /// The longest prompt and response together [default: the size of the KV cache]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..))]
    context_tokens: Option<u32>,
    /// The size of a second cache, in CPU memory
    #[arg(long, value_name = "N", default_value_t = 0)]
    offload_tokens: u64,
    /// Publish KV events as vLLM does, on free ports that /kv_event_sources names
    #[arg(long)]
    pub kv_events: bool,
    /// How fast it receives a cache from a prefill pod, in gigabytes a second [default: 12]
    #[arg(long, value_name = "X", value_parser = parse_speed)]
    link_speed: Option<f64>,
    /// Compute every prompt afresh
    #[arg(long)]
    pub no_prefix_caching: bool,
    /// What a request takes before it reaches an engine, at any load
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    pub delay: Option<Duration>,
    /// Begin each stream with a comment, before its prefill
    #[arg(long)]
    pub opens_early: bool,
    /// What /metrics shows
    #[arg(long, value_name = "MODE", default_value = "full")]
    pub page: PageMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum PageMode {
    #[default]
    Full,
    /// Only the waiting and running requests
    Counts,
    /// 404
    Absent,
    /// What it showed ten seconds ago
    Stale,
    /// Always five requests waiting and two running
    Stuck,
    /// A KV cache that is always full
    StuckKv,
}

impl Options {
    pub fn engine(&self) -> Engine {
        let Self { engine: profile, prefill_speed, decode_speed, jitter, quirks, .. } = *self;
        let mut limits = Limits::default();
        limits.slots = quirks.slots.unwrap_or(limits.slots);
        limits.batch_tokens = quirks.batch_tokens.unwrap_or(limits.batch_tokens);
        limits.prefix_caching = !quirks.no_prefix_caching;
        limits.offload_tokens = quirks.offload_tokens;
        limits.publishes_events = quirks.kv_events;
        let hardware = Hardware { profile, prefill_speed, decode_speed, kv_tokens: self.kv_tokens(), jitter };
        Engine::new(hardware, limits, fastrand::u64(..))
    }

    pub fn kv_tokens(&self) -> u64 {
        self.kv_tokens.unwrap_or(self.engine.kv_tokens)
    }

    pub fn time_on_link(&self, tokens: u32) -> Duration {
        let mut server = Server::default();
        server.link_speed = self.quirks.link_speed.unwrap_or(server.link_speed);
        server.time_on_link(tokens)
    }

    /// The most tokens that a prompt and its response may have.
    pub fn context_tokens(&self) -> u64 {
        self.kv_tokens().min(self.quirks.context_tokens.map_or(u64::MAX, u64::from))
    }
}

impl Default for Options {
    fn default() -> Self {
        let Hardware { profile, prefill_speed, decode_speed, jitter, .. } = Hardware::default();
        let model = MODEL.into();
        let adapter_slots = ADAPTER_SLOTS;
        Self {
            model,
            prefill_speed,
            decode_speed,
            engine: profile,
            kv_tokens: None,
            jitter,
            api_key: None,
            adapters: Vec::new(),
            adapter_slots,
            quirks: Default::default(),
            faults: Default::default(),
        }
    }
}
