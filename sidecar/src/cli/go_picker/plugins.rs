//! What usher makes of each type of plugin.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

/// The first ending that fits a type decides. A type that none fits may do anything, so it is refused.
const ENDINGS: &[(&[&str], Role)] = &[
    // These narrow the pool only to be faster, which is the policy's job.
    (&["prefix-cache-affinity-filter", "slo-headroom-tier-filter", "low-queue-filter"], Role::Replaced),
    (&["least-queue-filter", "least-kv-cache-filter", "lora-affinity-filter", "decision-tree-filter"], Role::Replaced),
    (&["topology-affinity-filter", "session-affinity-filter", "utilization-filter"], Role::Replaced),
    (&["encode-filter", "multimodal-decider"], Role::Lacking("usher has no encode stage")),
    (&["pd-profile-handler", "disagg-profile-handler"], Role::Disaggregation),
    (&["decider", "prefill-header-handler", "disagg-headers-handler"], Role::Replaced),
    (&["prefill-filter", "decode-filter", "label-selector-filter", "by-label", "by-label-selector"], Role::LabelFilter),
    (&["filter", "screener"], Role::Lacking(POD_FILTER)),
    (&["data-parallel-profile-handler"], Role::PrimaryPort),
    (&["multicluster-file-discovery"], Role::Lacking("usher picks pods, not clusters")),
    (&["file-discovery"], Role::FileDiscovery),
    (&["request-attribute-reporter"], Role::Reporter),
    (&["header-profile-handler"], Role::Replaced),
    // These only name a session, place it, or report its latency.
    (&["agent-identity", "thunder-agent", "latency-reporter"], Role::Replaced),
    (&["single-profile-handler", "single-profile", "global-strict-fairness-policy"], Role::Replaced),
    (&["fairness-policy", "fairness"], Role::Fairness),
    (&["metrics-data-source"], Role::MetricsSource),
    (&["picker", "max-score"], Role::Picker),
    (&["scorer", "prefix-cache", "context-length-aware", "producer", "extractor", "source"], Role::Replaced),
    (&["detector", "admitter", "policy", "parser", "tokenizer"], Role::Replaced),
];

const POD_FILTER: &str = "usher narrows a pool only by labels";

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
    /// The plugin pairs the pods of two profiles.
    Disaggregation,
    LabelFilter,
    /// The plugin sends every request to one port of its pod.
    PrimaryPort,
    FileDiscovery,
    /// The plugin leaves a figure in the gateway's metadata.
    Reporter,
    /// Without the plugin, requests would go where they must not. The text says why, or what to do.
    Lacking(&'static str),
}

pub type Fields = BTreeMap<String, Value>;

#[derive(Deserialize)]
pub struct Plugin {
    #[serde(rename = "type")]
    pub kind: String,
    name: Option<String>,
    pub parameters: Option<Fields>,
}

impl Plugin {
    /// By which profiles and other plugins refer to it.
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.kind)
    }

    /// Null if it is absent.
    pub fn parameter(&self, name: &str) -> &Value {
        self.parameters.as_ref().and_then(|parameters| parameters.get(name)).unwrap_or(&Value::Null)
    }

    pub fn role(&self) -> Role {
        if self.parameter("enableFiltering") == true {
            return Role::Lacking(POD_FILTER);
        }
        // A filter that gives way when no pod passes it is only a preference.
        if self.parameter("fallbackOnEmpty") == true {
            return Role::Replaced;
        }
        let found = ENDINGS.iter().find(|(endings, _)| endings.iter().any(|ending| self.kind.ends_with(ending)));
        found.map_or(Role::Lacking("usher does not know what it does"), |&(_, role)| role)
    }
}
