//! The part of vLLM's metrics page that routers read.

use std::{collections::BTreeSet, time::UNIX_EPOCH};

use prometheus::{Counter, Gauge, Opts, Registry, TextEncoder};

use super::{Options, request::BLOCK_TOKENS};

#[derive(Clone, Debug, Default)]
pub struct Readings {
    pub running: u32,
    pub waiting: u32,
    pub kv_usage: f64,
    /// The adapters of running and waiting requests. vLLM gives this one list under both names.
    pub adapters: BTreeSet<String>,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub finished: u64,
}

struct Page(Registry);

impl Page {
    /// Adds a family of one sample, whose name says whether it is a counter.
    fn add(&self, name: &str, help: &str, labels: &[(&str, &str)], value: f64) -> prometheus::Result<()> {
        let opts = Opts::new(format!("vllm:{name}"), help);
        let opts = labels.iter().fold(opts, |opts, &(name, value)| opts.const_label(name, value));
        if name.ends_with("_total") {
            self.0.register(Box::new(Counter::with_opts(opts).inspect(|counter| counter.inc_by(value))?))
        } else {
            self.0.register(Box::new(Gauge::with_opts(opts).inspect(|gauge| gauge.set(value))?))
        }
    }
}

pub fn render(now: &Readings, options: &Options, has_adapters: bool) -> prometheus::Result<String> {
    let page = Page(Registry::new());
    for (name, help, value) in [
        ("num_requests_running", "Requests in the batch.", now.running.into()),
        ("num_requests_waiting", "Requests that wait to join the batch.", now.waiting.into()),
        ("kv_cache_usage_perc", "The share of the KV cache that running requests hold.", now.kv_usage),
        ("prefix_cache_queries_total", "Tokens looked up in the prefix cache.", now.prompt_tokens as f64),
        ("prefix_cache_hits_total", "Tokens found in the prefix cache.", now.cached_tokens as f64),
        ("prompt_tokens_total", "Tokens read.", now.prompt_tokens as f64),
        ("generation_tokens_total", "Tokens written.", now.output_tokens as f64),
        ("request_success_total", "Requests that were served to their end.", now.finished as f64),
    ] {
        page.add(name, help, &[("engine", "0"), ("model_name", &options.model)], value)?;
    }

    let (size, count) = (BLOCK_TOKENS.to_string(), (options.kv_tokens / u64::from(BLOCK_TOKENS)).to_string());
    let cache = [("engine", "0"), ("block_size", &size), ("num_gpu_blocks", &count), ("enable_prefix_caching", "True")];
    page.add("cache_config_info", "The size of the KV cache.", &cache, 1.0)?;

    if has_adapters {
        let (slots, names) = (options.adapter_slots.to_string(), Vec::from_iter(now.adapters.clone()).join(","));
        let labels = [("max_lora", &*slots), ("running_lora_adapters", &names), ("waiting_lora_adapters", &names)];
        let time = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        page.add("lora_requests_info", "The adapters in use, at the time that is the value.", &labels, time)?;
    }
    TextEncoder::new().encode_to_string(&page.0.gather())
}
