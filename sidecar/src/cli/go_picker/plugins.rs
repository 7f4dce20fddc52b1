//! What usher makes of each type of plugin.

/// The first ending that fits a type decides. A type that none fits may do anything, so it is refused.
const ENDINGS: &[(&[&str], Role)] = &[
    // These narrow the pool only to be faster, which is the policy's job.
    (&["prefix-cache-affinity-filter", "slo-headroom-tier-filter", "low-queue-filter"], Role::Replaced),
    (&["least-queue-filter", "least-kv-cache-filter", "lora-affinity-filter", "decision-tree-filter"], Role::Replaced),
    (
        &[
            "pd-profile-handler",
            "disagg-profile-handler",
            "decider",
            "prefill-header-handler",
            "disagg-headers-handler",
        ],
        Role::Lacking(DISAGGREGATION),
    ),
    (&["prefill-filter", "decode-filter", "encode-filter"], Role::Lacking(DISAGGREGATION)),
    (&["filter", "by-label", "by-label-selector", "screener"], Role::Lacking(POD_FILTER)),
    (&["data-parallel-profile-handler"], Role::Lacking("list each rank's port in the pool's targetPorts instead")),
    (&["file-discovery"], Role::Lacking("use --endpoints-file instead")),
    (&["single-profile-handler", "single-profile", "global-strict-fairness-policy"], Role::Replaced),
    (&["fairness-policy", "fairness"], Role::Fairness),
    (&["metrics-data-source"], Role::MetricsSource),
    (&["picker", "max-score"], Role::Picker),
    (&["scorer", "prefix-cache", "context-length-aware", "producer", "extractor", "source"], Role::Replaced),
    (&["detector", "admitter", "policy", "parser", "tokenizer"], Role::Replaced),
];

const DISAGGREGATION: &str = "usher has no prefill/decode disaggregation";
pub const POD_FILTER: &str = "usher has no pod filters, so give those pods a pool of their own";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// usher's own policy does the plugin's job.
    Replaced,
    /// The plugin says how many endpoints to name.
    Picker,
    /// The plugin shares the pool between tenants.
    Fairness,
    /// The plugin says where the model servers' metrics are.
    MetricsSource,
    /// Without the plugin, requests would go where they must not. The text says why, or what to do.
    Lacking(&'static str),
}

pub fn role(kind: &str) -> Role {
    let found = ENDINGS.iter().find(|(endings, _)| endings.iter().any(|ending| kind.ends_with(ending)));
    found.map_or(Role::Lacking("usher does not know what it does"), |&(_, role)| role)
}
