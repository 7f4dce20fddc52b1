//! What operators see of a running sidecar: metrics, probes, the debug listener and recorded traces.

pub mod admin;
pub mod findings;
pub mod recorder;
pub mod recording;
pub mod telemetry;
mod trace_ids;
