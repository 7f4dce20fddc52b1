//! One result, as the table, the chart and the JSON show it.

use serde::Serialize;
use usher_sim::{Delays, Summary};

/// The figures of one policy at one load, on one pool.
#[derive(Debug, Serialize)]
pub struct Row {
    pub policy: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_targets: bool,
    pub load: f64,
    pub pods: u16,
    /// How many of the pods only prefill, if splits are compared.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill_pods: Option<u16>,
    #[serde(flatten)]
    pub summary: Summary,
    #[serde(flatten)]
    pub delays: Delays,
}

impl Row {
    /// Whether this share of its requests was within the SLO.
    pub fn meets(&self, share: f64) -> bool {
        self.summary.slo_ratio >= share
    }

    /// Tells it from the other rows of its load.
    pub fn label(&self) -> String {
        self.prefill_pods.map_or(self.policy.clone(), |pods| format!("{}, {pods} prefill", self.policy))
    }
}
