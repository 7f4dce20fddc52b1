//! One result, as the table, the chart and the JSON show it.

use serde::Serialize;
use usher_sim::Summary;

/// The figures of one policy at one load.
#[derive(Debug, Serialize)]
pub struct Row {
    pub policy: String,
    pub load: f64,
    #[serde(flatten)]
    pub summary: Summary,
}
