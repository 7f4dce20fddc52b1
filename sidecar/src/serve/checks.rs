//! The findings about the gateway's own parts.

use std::sync::Arc;

use tokio::sync::watch;

use super::envoy_ready::NO_FILTER;
use crate::{
    base::readiness::Readiness,
    envoy::admission::Admission,
    frontend::wasm::Frontend,
    observe::findings::{Check, Finding},
};

pub fn admission(readiness: Readiness, envoy: watch::Receiver<Admission>) -> Check {
    Box::new(move || match *envoy.borrow() {
        admission if admission == Admission::Draining || readiness.is_draining() => Some(Finding::error(
            "draining",
            "This gateway is stopping. It finishes its open requests, and turns new clients away.",
            "Use another replica, or start the gateway again once it has stopped.",
        )),
        Admission::Overloaded => Some(Finding::error(
            "overloaded",
            "Envoy is short of memory, and refuses new requests.",
            "Raise --envoy-memory-limit with its container's limit, or add replicas.",
        )),
        _ => readiness.obstacle().filter(|obstacle| &**obstacle != NO_FILTER).map(|obstacle| {
            let fix = "A gateway that has just started needs a few seconds. If this lasts, the log has the cause.";
            Finding::error("not_ready", format!("This gateway is not ready: {obstacle}"), fix)
        }),
    })
}

pub fn filter(frontend: Arc<Frontend>) -> Check {
    Box::new(move || {
        if frontend.is_garbled() {
            let problem = "The sidecar cannot read the filter's calls, so requests go without a pick.";
            let fix = "Run usher init and usher serve from the same release, and restart Envoy.";
            return Some(Finding::error("filter_mismatch", problem, fix));
        }
        frontend.is_unused().then(|| {
            let problem = "usher's filter is not calling the sidecar: Envoy is down, or has not loaded it.";
            let fix = "Read Envoy's log. It must be a build with the V8 runtime, such as the official image, and use the \
                       files in the sidecar's --dir.";
            Finding::error("filter_not_loaded", problem, fix)
        })
    })
}
