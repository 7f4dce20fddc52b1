//! The part of vLLM's metrics page that routers read.

use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant, UNIX_EPOCH},
};

use prometheus::{Counter, Gauge, Opts, Registry, TextEncoder};
use usher_sim::engine::Totals;

use super::{Options, faults::Fault, options::PageMode, request::BLOCK_TOKENS};

const STALENESS: Duration = Duration::from_secs(10);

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
    pub totals: Totals,
}

/// The readings of each rank at recent scrapes, oldest first.
#[derive(Debug, Default)]
pub struct History(VecDeque<(Instant, Vec<Readings>)>);

impl History {
    /// What the page shows, if the truth is `now`.
    pub fn shown(&mut self, now: Vec<Readings>, options: &Options) -> Vec<Readings> {
        let mode = options.quirks.page;
        let time = Instant::now();
        if options.faults.current() != Some(Fault::Hang) || self.0.is_empty() {
            self.0.push_back((time, now));
        }
        let age = if mode == PageMode::Stale { STALENESS } else { Duration::ZERO };
        self.0.drain(..self.0.partition_point(|(at, _)| *at + age <= time).saturating_sub(1));
        let distort = |true_readings: &Readings| match mode {
            PageMode::Stuck => Readings { waiting: 5, running: 2, kv_usage: 0.1, ..Readings::default() },
            PageMode::StuckKv => Readings { kv_usage: 1.0, ..true_readings.clone() },
            _ => true_readings.clone(),
        };
        self.0.front().into_iter().flat_map(|(_, ranks)| ranks).map(distort).collect()
    }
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

pub fn render(ranks: &[Readings], options: &Options, has_adapters: bool) -> prometheus::Result<String> {
    let page = Page(Registry::new());
    let blocks = (ranks.len() as u64 * (options.kv_tokens() / u64::from(BLOCK_TOKENS))).to_string();
    for (rank, now) in ranks.iter().enumerate() {
        let rank = rank.to_string();
        let size = BLOCK_TOKENS.to_string();
        let totals = now.totals;
        let labels = [("engine", &*rank), ("model_name", &options.model)];
        page.add("num_requests_running", "Requests in the batch.", &labels, now.running.into())?;
        page.add("num_requests_waiting", "Requests that wait to join the batch.", &labels, now.waiting.into())?;
        if options.quirks.page == PageMode::Counts {
            continue;
        }
        for (name, help, value) in [
            ("kv_cache_usage_perc", "The share of the KV cache that running requests hold.", now.kv_usage),
            ("prefix_cache_queries_total", "Tokens looked up in the prefix cache.", now.prompt_tokens as f64),
            ("prefix_cache_hits_total", "Tokens found in the prefix cache.", now.cached_tokens as f64),
            ("prompt_tokens_total", "Tokens read.", now.prompt_tokens as f64),
            ("generation_tokens_total", "Tokens written.", now.output_tokens as f64),
            ("request_success_total", "Requests that were served to their end.", now.finished as f64),
            ("num_preemptions_total", "Times that a request had to give up its room.", totals.preemptions as f64),
            ("request_prefill_kv_computed_tokens_sum", "Prompt tokens computed.", totals.prefilled_tokens as f64),
            ("request_prefill_time_seconds_sum", "The time that those took.", totals.prefill_time.as_secs_f64()),
        ] {
            page.add(name, help, &labels, value)?;
        }
        let is_awake = options.faults.current() != Some(Fault::Sleep);
        let awake = [labels[0], labels[1], ("sleep_state", "awake")];
        page.add("engine_sleep_state", "1 if the engine is in this state.", &awake, is_awake.into())?;
        let caching = if options.quirks.no_prefix_caching { "False" } else { "True" };
        let cache = [labels[0], ("block_size", &size), ("num_gpu_blocks", &blocks), ("enable_prefix_caching", caching)];
        page.add("cache_config_info", "The size of the KV cache, over all engines.", &cache, 1.0)?;
    }

    if has_adapters {
        let in_use: BTreeSet<_> = ranks.iter().flat_map(|rank| &rank.adapters).map(String::as_str).collect();
        let slots = options.adapter_slots.to_string();
        let names = Vec::from_iter(in_use).join(",");
        let labels = [("max_lora", &*slots), ("running_lora_adapters", &names), ("waiting_lora_adapters", &names)];
        let time = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        page.add("lora_requests_info", "The adapters in use, at the time that is the value.", &labels, time)?;
    }
    TextEncoder::new().encode_to_string(&page.0.gather())
}
