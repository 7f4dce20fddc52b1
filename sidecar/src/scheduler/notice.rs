//! What the scheduler has to log. Notices are collected under its lock, and logged once that is released.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use usher_picker::ServerChange;
use usher_scheduler::{Finish, RequestState};

#[derive(Debug)]
pub enum Notice {
    Change(Arc<str>, SocketAddr, ServerChange),
    Picked(Arc<RequestState>),
    Ended(Arc<RequestState>, Finish),
}

impl Notice {
    pub fn log(self) {
        match self {
            Self::Change(name, address, change) => log_change(&name, address, change),
            Self::Picked(request) => {
                if let Some(best) = request.pick.as_ref().and_then(|pick| pick.candidates.first()) {
                    tracing::trace!(request_id = request.request_id, pod = &*best.name, cost = best.cost, "picked");
                }
            }
            Self::Ended(request, Finish { status, outcome, .. }) => {
                tracing::trace!(request_id = request.request_id, status, ending = ?outcome.ending, "ended");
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
