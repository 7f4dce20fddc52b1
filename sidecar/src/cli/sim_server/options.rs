//! The flags that describe a simulated server.

use clap::value_parser;
use usher_sim::engine::Hardware;

use crate::cli::simulate::{KV_TOKENS, parse_speed};

const MODEL: &str = "sim";
const ADAPTER_SLOTS: u16 = 4;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The name of the model. A request for another gets 404
    #[arg(long, value_name = "NAME", default_value = MODEL)]
    pub model: String,
    /// How fast prompts are read, where 1 is an 8B model on an H100
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = parse_speed)]
    pub prefill_speed: f64,
    /// How fast responses are written, where 1 is an 8B model on an H100
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = parse_speed)]
    pub decode_speed: f64,
    /// The size of the KV cache
    #[arg(long, value_name = "N", default_value_t = Hardware::default().kv_tokens)]
    #[arg(value_parser = value_parser!(u64).range(KV_TOKENS))]
    pub kv_tokens: u64,
    /// The bearer token that requests under /v1 must carry
    #[arg(long, value_name = "KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// A LoRA adapter to serve. Repeat the flag for more
    #[arg(long = "adapter", value_name = "NAME", value_delimiter = ',')]
    pub adapters: Vec<String>,
    /// How many adapters can run at once
    #[arg(long, value_name = "N", default_value_t = ADAPTER_SLOTS, value_parser = value_parser!(u16).range(1..))]
    pub adapter_slots: u16,
}

impl Default for Options {
    fn default() -> Self {
        let Hardware { prefill_speed, decode_speed, kv_tokens } = Hardware::default();
        let (model, adapter_slots) = (MODEL.into(), ADAPTER_SLOTS);
        Self { model, prefill_speed, decode_speed, kv_tokens, api_key: None, adapters: vec![], adapter_slots }
    }
}
