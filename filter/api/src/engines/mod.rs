//! What sets each model server apart: its gauges, its own routes, how it takes a rank, and the words of its errors.
//!
//! A server that is not listed works too. Its gauges are read if they are vLLM's under another prefix.

mod gauge;

pub use self::gauge::{Gauge, Quantity};
use self::{Quantity::*, gauge::gauge};
use crate::Api::{self, *};

#[derive(Debug)]
pub struct Engine {
    /// The `owned_by` of the entries in its list of models.
    pub owner: Option<&'static str>,
    /// What the names of its gauges begin with.
    pub prefix: &'static str,
    /// Of two for the same quantity, the first that a page has counts. None if it has no page of metrics.
    pub gauges: &'static [Gauge],
    /// The label that numbers its data-parallel ranks, if a request can choose among them.
    pub rank_label: Option<&'static str>,
    /// The member of a body that names a rank on its own route for generating, where the header is ignored.
    pub rank_member: Option<&'static str>,
    /// Where it tells of its own settings.
    pub settings: Option<SettingsPage>,
    /// Its routes beyond those of OpenAI and Anthropic. One that several engines have stands with the first.
    pub routes: &'static [(&'static str, Api)],
    /// Whether it answers 404 for a model that it lacks and cannot load, and so never serves another in its place.
    pub checks_model: bool,
    /// The end of a model's name that clients may leave out.
    pub implied_tag: Option<&'static str>,
    /// Whether Claude Code's billing line stays in its prompts.
    pub keeps_billing_line: bool,
    /// Whether its event for a cleared cache is about every tier, and not the GPU alone.
    pub clears_all_tiers: bool,
    /// The words in which it refuses a prompt for its length.
    pub too_long: &'static [&'static str],
    /// How its message begins when it refuses a request for a rank that it lacks.
    pub no_such_rank: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettingsPage {
    /// The sockets of each rank's KV events.
    EventSources,
    /// All of the server's flags.
    ServerInfo,
}

impl SettingsPage {
    pub fn path(self) -> &'static str {
        match self {
            Self::EventSources => "/kv_event_sources",
            Self::ServerInfo => "/server_info",
        }
    }
}

impl Engine {
    pub fn owning(owner: &str) -> Option<&'static Self> {
        ENGINES.into_iter().find(|engine| engine.owner == Some(owner))
    }
}

/// Each is described once.
impl PartialEq for Engine {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

pub static ENGINES: [&Engine; 8] = [&VLLM, &SGLANG, &LMDEPLOY, &LLAMA_CPP, &TGI, &TRTLLM_SERVE, &TRITON, &OLLAMA];

const PLAIN: Engine = Engine {
    owner: None,
    prefix: "",
    gauges: &[],
    rank_label: None,
    rank_member: None,
    settings: None,
    routes: &[],
    checks_model: false,
    implied_tag: None,
    keeps_billing_line: false,
    clears_all_tiers: false,
    too_long: &[],
    no_such_rank: None,
};

pub static VLLM: Engine = Engine {
    owner: Some("vllm"),
    prefix: "vllm:",
    gauges: &[
        gauge(Waiting, "num_requests_waiting"),
        gauge(Running, "num_requests_running"),
        gauge(KvUsage, "kv_cache_usage_perc"),
        gauge(KvUsage, "gpu_cache_usage_perc"),
        // Blocks times their size is wrong for a hybrid model.
        gauge(KvTokens, "cache_config_info").in_label("kv_cache_size_tokens"),
        gauge(BlockSize, "cache_config_info").in_label("block_size"),
        gauge(Blocks, "cache_config_info").in_label("num_gpu_blocks").over_all_ranks(),
        gauge(PrefixCaching, "cache_config_info").in_label("enable_prefix_caching"),
        gauge(LoraInfo, "lora_requests_info"),
        gauge(Awake, "engine_sleep_state").with("sleep_state", "awake"),
        gauge(GeneratedTokens, "generation_tokens_total"),
        gauge(PrefilledTokens, "request_prefill_kv_computed_tokens_sum"),
        gauge(PrefillSeconds, "request_prefill_time_seconds_sum"),
    ],
    rank_label: Some("engine"),
    settings: Some(SettingsPage::EventSources),
    routes: &[
        ("/inference/v1/generate", Tokens),
        ("/invocations", GenerateChoices),
        ("/v1/chat/completions/batch", Prompt),
        ("/cohere/v2/chat", Prompt),
        ("/classify", Prompt),
        ("/pooling", Prompt),
        ("/v2/embed", Opaque),
        ("/v1/rerank", Opaque),
        ("/v2/rerank", Opaque),
        ("/rerank", Opaque),
        ("/v1/score", Opaque),
        ("/score", Opaque),
        ("/generative_scoring", Opaque),
        ("/v1/decisions", Opaque),
        ("/v1/systemone", Opaque),
        ("/tokenize", Auxiliary),
        ("/detokenize", Auxiliary),
        ("/v1/chat/completions/render", Auxiliary),
        ("/v1/chat/completions/derender", Auxiliary),
        ("/v1/completions/render", Auxiliary),
        ("/v1/completions/derender", Auxiliary),
        ("/v1/messages/render", Auxiliary),
    ],
    checks_model: true,
    too_long: &["maximum context length", "longer than the maximum model length"],
    no_such_rank: Some("data_parallel_rank "),
    ..PLAIN
};

pub static SGLANG: Engine = Engine {
    owner: Some("sglang"),
    prefix: "sglang:",
    gauges: &[
        gauge(Waiting, "num_queue_reqs"),
        // In `/v1/loads`.
        gauge(Waiting, "num_waiting_reqs"),
        // On a decode server: the requests that have no room yet, and those that have and wait for their prefill.
        gauge(AlsoWaiting, "num_decode_prealloc_queue_reqs"),
        gauge(AlsoRunning, "num_decode_transfer_queue_reqs"),
        gauge(Running, "num_running_reqs"),
        gauge(KvUsage, "token_usage"),
        gauge(KvTokens, "max_total_num_tokens"),
        gauge(BlockSize, "page_size"),
        gauge(Blocks, "num_pages"),
        gauge(BlockSize, "cache_config_info").in_label("page_size"),
        gauge(Blocks, "cache_config_info").in_label("num_pages"),
        gauge(GeneratedTokens, "realtime_tokens_total").with("mode", "decode"),
        gauge(GeneratedTokens, "generation_tokens_total"),
    ],
    rank_label: Some("dp_rank"),
    rank_member: Some("routed_dp_rank"),
    settings: Some(SettingsPage::ServerInfo),
    routes: &[
        ("/generate", Generate),
        ("/encode", Prompt),
        ("/v1/classify", Prompt),
        ("/v1/meshes", Media),
        ("/v1/meshes/*", Auxiliary),
        ("/v1/images/*/content", Auxiliary),
        ("/v1/tokenize", Auxiliary),
        ("/v1/detokenize", Auxiliary),
    ],
    keeps_billing_line: true,
    clears_all_tiers: true,
    too_long: &["longer than the model's context length", "exceeds the maximum allowed length"],
    ..PLAIN
};

static LMDEPLOY: Engine = Engine {
    prefix: "lmdeploy:",
    gauges: &[
        gauge(Waiting, "num_requests_waiting"),
        // It lets only one batch into its engine.
        gauge(AlsoWaiting, "num_api_requests_waiting"),
        gauge(Running, "num_requests_running"),
        gauge(KvUsage, "gpu_cache_usage_perc"),
    ],
    ..PLAIN
};

pub static LLAMA_CPP: Engine = Engine {
    prefix: "llamacpp:",
    gauges: &[
        gauge(Waiting, "requests_deferred"),
        gauge(Running, "requests_processing"),
        gauge(GeneratedTokens, "tokens_predicted_total"),
        gauge(PrefilledTokens, "prompt_tokens_total"),
        gauge(PrefillSeconds, "prompt_seconds_total"),
    ],
    routes: &[
        ("/chat/completions", Chat),
        ("/completions", Completions),
        ("/responses", Responses),
        ("/completion", Prompt),
        ("/embeddings", Prompt),
        ("/embedding", Prompt),
        ("/infill", Opaque),
        ("/v1/reranking", Opaque),
        ("/reranking", Opaque),
        ("/apply-template", Auxiliary),
        ("/models", Auxiliary),
    ],
    too_long: &["exceeds the available context size"],
    ..PLAIN
};

static TGI: Engine = Engine {
    prefix: "tgi_",
    gauges: &[gauge(Waiting, "queue_size"), gauge(Running, "batch_current_size")],
    routes: &[("/generate_stream", Prompt), ("/chat_tokenize", Auxiliary)],
    ..PLAIN
};

static TRTLLM_SERVE: Engine = Engine {
    prefix: "trtllm_",
    gauges: &[
        gauge(Waiting, "num_requests_waiting"),
        gauge(Running, "num_requests_running"),
        gauge(KvUsage, "kv_cache_utilization"),
        gauge(BlockSize, "kv_cache_tokens_per_block"),
        gauge(Blocks, "kv_cache_max_blocks"),
    ],
    ..PLAIN
};

static TRITON: Engine = Engine {
    prefix: "nv_",
    gauges: &[
        gauge(Waiting, "trt_llm_request_metrics").with("request_type", "waiting"),
        gauge(Running, "trt_llm_request_metrics").with("request_type", "scheduled"),
        gauge(KvUsage, "trt_llm_kv_cache_block_metrics").with("kv_cache_block_type", "fraction"),
        gauge(BlockSize, "trt_llm_kv_cache_block_metrics").with("kv_cache_block_type", "tokens_per"),
        gauge(Blocks, "trt_llm_kv_cache_block_metrics").with("kv_cache_block_type", "max"),
        gauge(UsedBlocks, "trt_llm_kv_cache_block_metrics").with("kv_cache_block_type", "used"),
        gauge(Waiting, "inference_pending_request_count"),
    ],
    routes: &[
        ("/v2/models/*/generate", Generate),
        ("/v2/models/*/generate_stream", Prompt),
        ("/v2/models/*/infer", Opaque),
        ("/v2/models/*/versions/*/generate", Generate),
        ("/v2/models/*/versions/*/generate_stream", Prompt),
        ("/v2/models/*/versions/*/infer", Opaque),
    ],
    ..PLAIN
};

pub static OLLAMA: Engine = Engine {
    owner: Some("library"),
    routes: &[("/api/generate", Generate), ("/api/chat", Prompt), ("/api/embed", Opaque), (OLLAMA_LIST, Auxiliary)],
    implied_tag: Some(":latest"),
    ..PLAIN
};

/// Where Ollama lists its models in a form of its own.
pub const OLLAMA_LIST: &str = "/api/tags";
/// Its routes that stream unless a request says not to.
pub(crate) const OLLAMA_STREAMS: [&str; 2] = ["/api/chat", "/api/generate"];
