//! One result, as the table, the chart and the JSON show it.

use serde::Serialize;
use usher_sim::Summary;

/// The figures of one policy at one load.
#[derive(Debug, Serialize)]
pub struct Row {
    pub policy: String,
    pub load: f64,
    /// How many of the pods only prefill, if splits are compared.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill_pods: Option<u16>,
    #[serde(flatten)]
    pub summary: Summary,
}

impl Row {
    /// Tells it from the other rows of its load.
    pub fn label(&self) -> String {
        self.prefill_pods.map_or(self.policy.clone(), |pods| format!("{}, {pods} prefill", self.policy))
    }
}
