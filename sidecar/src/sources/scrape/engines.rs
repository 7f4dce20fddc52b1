//! What each model server calls the things that usher reads.

use super::spec::{Config, Spec};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Waiting,
    Running,
    KvUsage,
    KvTokens,
    BlockSize,
    Blocks,
    UsedBlocks,
    LoraInfo,
    /// 0 for an engine that sleeps.
    Awake,
    /// 1 if it is on.
    PrefixCaching,
    Started,
    GeneratedTokens,
    PrefilledTokens,
    PrefillSeconds,
}

/// How the values of several engines on one page become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    Sum,
    Mean,
    Max,
}

/// One place where a field may be found.
#[derive(Clone, Debug)]
pub struct Source {
    pub field: Field,
    pub spec: Spec,
    /// The label that holds the number, if the sample's value does not.
    pub label: Option<&'static str>,
    pub combine: Combine,
}

/// Every source, best first. A field comes from the first one that a page has, so two names never add up.
pub fn sources(config: &Config) -> Vec<Source> {
    let configured = [
        (Field::Waiting, &config.waiting),
        (Field::Running, &config.running),
        (Field::KvUsage, &config.kv_usage),
        (Field::KvTokens, &config.kv_tokens),
        (Field::BlockSize, &config.kv_block_size),
        (Field::Blocks, &config.kv_blocks),
        (Field::LoraInfo, &config.lora_info),
    ];
    let mut sources: Vec<_> =
        configured.into_iter().filter_map(|(field, spec)| Some(Source::of(field, spec.clone()?))).collect();
    let mut disabled: Vec<_> = sources.iter().filter(|source| source.spec.name.is_empty()).map(|s| s.field).collect();
    sources.extend(built_in().into_iter().flat_map(Source::spellings));
    // A value that is left unknown is not worked out from others, and the operator's own blocks beat a built-in size.
    disabled.extend(disabled.contains(&Field::KvUsage).then_some(Field::UsedBlocks));
    if config.kv_blocks.is_some() || config.kv_block_size.is_some() {
        sources.retain(|source| source.field != Field::KvTokens || source.label.is_none());
    }
    sources.retain(|source| !disabled.contains(&source.field));
    sources
}

fn built_in() -> Vec<Source> {
    use Field::*;
    let gauge = |field, name: &str| Source::of(field, Spec { name: name.into(), labels: Vec::new() });
    let info = |field, name, label| Source { label: Some(label), ..gauge(field, name) };
    let series = |field, name: &str, label: &str, value: &str| {
        Source::of(field, Spec { name: name.into(), labels: vec![(label.into(), value.into())] })
    };
    let triton_requests = |field, kind| series(field, "nv_trt_llm_request_metrics", "request_type", kind);
    let triton_blocks = |field, kind| series(field, "nv_trt_llm_kv_cache_block_metrics", "kv_cache_block_type", kind);
    vec![
        gauge(Waiting, "vllm:num_requests_waiting"),
        gauge(Running, "vllm:num_requests_running"),
        gauge(KvUsage, "vllm:kv_cache_usage_perc"),
        gauge(KvUsage, "vllm:gpu_cache_usage_perc"),
        // Blocks times their size is wrong for a hybrid model.
        info(KvTokens, "vllm:cache_config_info", "kv_cache_size_tokens"),
        info(BlockSize, "vllm:cache_config_info", "block_size"),
        // Each engine's series carries the total over all engines.
        Source { combine: Combine::Max, ..info(Blocks, "vllm:cache_config_info", "num_gpu_blocks") },
        info(PrefixCaching, "vllm:cache_config_info", "enable_prefix_caching"),
        gauge(LoraInfo, "vllm:lora_requests_info"),
        series(Awake, "vllm:engine_sleep_state", "sleep_state", "awake"),
        gauge(GeneratedTokens, "vllm:generation_tokens_total"),
        gauge(PrefilledTokens, "vllm:request_prefill_kv_computed_tokens_sum"),
        gauge(PrefillSeconds, "vllm:request_prefill_time_seconds_sum"),
        gauge(Waiting, "sglang:num_queue_reqs"),
        gauge(Running, "sglang:num_running_reqs"),
        gauge(KvUsage, "sglang:token_usage"),
        gauge(KvTokens, "sglang:max_total_num_tokens"),
        gauge(BlockSize, "sglang:page_size"),
        gauge(Blocks, "sglang:num_pages"),
        info(BlockSize, "sglang:cache_config_info", "page_size"),
        info(Blocks, "sglang:cache_config_info", "num_pages"),
        series(GeneratedTokens, "sglang:realtime_tokens_total", "mode", "decode"),
        gauge(GeneratedTokens, "sglang:generation_tokens_total"),
        gauge(Waiting, "lmdeploy:num_requests_waiting"),
        gauge(Running, "lmdeploy:num_requests_running"),
        gauge(KvUsage, "lmdeploy:gpu_cache_usage_perc"),
        gauge(Waiting, "llamacpp:requests_deferred"),
        gauge(Running, "llamacpp:requests_processing"),
        gauge(GeneratedTokens, "llamacpp:tokens_predicted_total"),
        gauge(PrefilledTokens, "llamacpp:prompt_tokens_total"),
        gauge(PrefillSeconds, "llamacpp:prompt_seconds_total"),
        gauge(Waiting, "tgi_queue_size"),
        gauge(Running, "tgi_batch_current_size"),
        gauge(Waiting, "trtllm_num_requests_waiting"),
        gauge(Running, "trtllm_num_requests_running"),
        gauge(KvUsage, "trtllm_kv_cache_utilization"),
        gauge(BlockSize, "trtllm_kv_cache_tokens_per_block"),
        gauge(Blocks, "trtllm_kv_cache_max_blocks"),
        triton_requests(Waiting, "waiting"),
        triton_requests(Running, "scheduled"),
        triton_blocks(KvUsage, "fraction"),
        triton_blocks(BlockSize, "tokens_per"),
        triton_blocks(Blocks, "max"),
        triton_blocks(UsedBlocks, "used"),
        gauge(Waiting, "nv_inference_pending_request_count"),
        gauge(Started, "process_start_time_seconds"),
    ]
}

impl Source {
    fn of(field: Field, spec: Spec) -> Self {
        let combine = match field {
            Field::Waiting | Field::Running | Field::KvTokens | Field::Blocks | Field::UsedBlocks => Combine::Sum,
            Field::GeneratedTokens | Field::PrefilledTokens | Field::PrefillSeconds => Combine::Sum,
            Field::KvUsage | Field::Awake => Combine::Mean,
            Field::BlockSize | Field::LoraInfo | Field::Started | Field::PrefixCaching => Combine::Max,
        };
        Self { field, spec, label: None, combine }
    }

    /// Aggregators and some client libraries turn the colon into an underscore.
    fn spellings(self) -> impl Iterator<Item = Self> {
        let spec = Spec { name: self.spec.name.replace(':', "_"), ..self.spec.clone() };
        let underscored = (spec != self.spec).then_some(Self { spec, ..self });
        std::iter::once(self).chain(underscored)
    }
}

impl Field {
    /// Whether a real server could mean this value. NaN, a negative count and a percentage are all unknown.
    pub fn is_plausible(self, value: f64) -> bool {
        let range = match self {
            Self::Waiting | Self::Running => 0.0..=1e7,
            Self::UsedBlocks => 0.0..=1e12,
            Self::KvUsage | Self::Awake | Self::PrefixCaching => 0.0..=1.01,
            Self::KvTokens | Self::BlockSize | Self::Blocks => 1.0..=1e12,
            Self::Started | Self::GeneratedTokens | Self::PrefilledTokens | Self::PrefillSeconds => 0.0..=1e18,
            Self::LoraInfo => 0.0..=f64::MAX,
        };
        range.contains(&value)
    }
}
