//! What the scheduler has to log. Notices are collected under its lock, and logged once that is released.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use usher_picker::Ending;

use super::request::RequestState;

#[derive(Debug)]
pub enum Notice {
    Ejected { pod: Arc<str>, address: SocketAddr, reason: String },
    Restored { pod: Arc<str>, address: SocketAddr, after: Duration },
    Picked(Arc<RequestState>),
    Ended { request: Arc<RequestState>, status: Option<u16>, ending: Ending },
}

impl Notice {
    /// Whether the notices that each request causes would be logged.
    pub fn requests_are_logged() -> bool {
        tracing::enabled!(tracing::Level::TRACE)
    }

    pub fn log(self) {
        match self {
            Self::Ejected { pod, address, reason } => tracing::warn!(pod = &*pod, %address, reason, "endpoint ejected"),
            Self::Restored { pod, address, after } => {
                tracing::info!(pod = &*pod, %address, duration_ms = after.as_millis() as u64, "endpoint restored");
            }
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
