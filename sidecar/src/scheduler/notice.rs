//! What the scheduler has to log. Notices are collected under its lock, and logged once that is released.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use usher_picker::{Ending, ServerChange};

use super::request::RequestState;

#[derive(Debug)]
pub enum Notice {
    /// A change in the state of an endpoint.
    Change(Arc<str>, SocketAddr, ServerChange),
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
            Self::Change(name, address, change) => log_change(&name, address, change),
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

fn log_change(pod: &str, address: SocketAddr, change: ServerChange) {
    let ms = |after: Duration| after.as_millis() as u64;
    match change {
        ServerChange::Ejected(reason) => tracing::warn!(pod, %address, reason, "endpoint ejected"),
        ServerChange::Restored(after) => tracing::info!(pod, %address, duration_ms = ms(after), "endpoint restored"),
        ServerChange::Failing(reason) => tracing::warn!(pod, %address, reason, "endpoint failing, but not ejected"),
        ServerChange::Recovered(after) => tracing::info!(pod, %address, duration_ms = ms(after), "endpoint recovered"),
        ServerChange::LacksModel(model) => {
            tracing::warn!(pod, %address, model = &*model, "endpoint does not have a model that it lists");
        }
    }
}
