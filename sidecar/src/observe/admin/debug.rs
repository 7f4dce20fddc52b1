//! The routes of the debug listener.

use http::Method;
use serde::Serialize;

use super::{
    State,
    call::{Answer, Call, json},
    level, page, picks, usage,
};
use crate::observe::{
    findings::Diagnosis,
    telemetry::{Part, Recent, Totals},
};

const ROUTES: [(&str, &str); 7] = [
    ("/", "GET"),
    ("/debug/endpoints", "GET"),
    ("/debug/picks", "GET"),
    ("/debug/explain", "POST"),
    ("/debug/usage", "GET"),
    ("/debug/config", "GET"),
    ("/debug/log-level", "GET, PUT"),
];

#[derive(Serialize)]
struct Endpoints {
    gateway: String,
    #[serde(flatten)]
    diagnosis: Diagnosis,
    totals: Totals,
    recent: Recent,
    notes: Vec<&'static str>,
}

pub async fn answer(state: &State, call: Call) -> Answer {
    match (&call.method, call.path()) {
        (&Method::GET, "/") => Ok(page::answer()),
        (&Method::GET, "/debug/endpoints") => call.parameters([]).map(|[]| json(&endpoints(state))),
        (&Method::GET, "/debug/picks") => picks::list(state, &call),
        (&Method::POST, "/debug/explain") => picks::explain(state, call).await,
        (&Method::GET, "/debug/usage") => usage::report(state, call).await,
        (&Method::GET, "/debug/config") => call.parameters([]).map(|[]| json(&state.settings())),
        (&Method::GET, "/debug/log-level") => call.parameters([]).map(|[]| level::show()),
        (&Method::PUT, "/debug/log-level") => level::set(call).await,
        _ => Err(call.unmatched(&ROUTES)),
    }
}

fn endpoints(state: &State) -> Endpoints {
    let (totals, recent) = state.telemetry.totals();
    Endpoints {
        gateway: rustix::system::uname().nodename().to_string_lossy().into(),
        diagnosis: state.findings.diagnose(state.pool(), &state.telemetry, &state.scheduler),
        totals,
        recent,
        notes: state.telemetry.divergence().into_iter().map(Part::note).collect(),
    }
}
