//! What the scheduler has to log. Notices are collected under its lock, and logged once that is released.

use std::sync::Arc;

use usher_picker::{Effect, Ending, Output};

use super::request::RequestState;

#[derive(Debug)]
pub enum Notice {
    /// A change in the state of an endpoint.
    Change(Output),
    Picked(Arc<RequestState>),
    Ended {
        request: Arc<RequestState>,
        status: Option<u16>,
        ending: Ending,
    },
}

impl Notice {
    /// Whether the notices that each request causes would be logged.
    pub fn requests_are_logged() -> bool {
        tracing::enabled!(tracing::Level::TRACE)
    }

    pub fn log(self) {
        match self {
            Self::Change(change) => log_change(change),
            Self::Picked(request) => {
                if let Some(best) = request.pick.as_ref().and_then(|pick| pick.candidates.first()) {
                    tracing::trace!(request_id = request.request_id, pod = &*best.name, cost = best.cost, "picked");
                }
            }
            Self::Ended { request, status, ending } => {
                tracing::trace!(request_id = request.request_id, status, ?ending, "ended");
            }
        }
    }
}

fn log_change(change: Output) {
    match change {
        Output::Effect(Effect::Ejected { name, address, reason }) => {
            tracing::warn!(pod = &*name, %address, reason, "endpoint ejected");
        }
        Output::Effect(Effect::Restored { name, address, after }) => {
            tracing::info!(pod = &*name, %address, duration_ms = after.as_millis() as u64, "endpoint restored");
        }
        Output::Failing { name, address, reason } => {
            tracing::warn!(pod = &*name, %address, reason, "endpoint failing, but not ejected");
        }
        Output::Recovered { name, address, after } => {
            tracing::info!(pod = &*name, %address, duration_ms = after.as_millis() as u64, "endpoint recovered");
        }
        Output::ModelDenied { name, address, model } => {
            tracing::warn!(pod = &*name, %address, model = &*model, "endpoint does not have a model that it lists");
        }
        _ => {}
    }
}
