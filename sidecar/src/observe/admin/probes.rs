//! The routes of the metrics listener.

use http::{Method, StatusCode, header};
use warp::{
    Reply as _,
    reply::{self, Response},
};

use super::{
    State,
    call::{Answer, Call, Problem},
};
use crate::sources::discovery::Member;

const ROUTES: [(&str, &str); 3] = [("/metrics", "GET"), ("/healthz", "GET"), ("/readyz", "GET")];
const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A query is ignored: a probe or a scrape must not fail for one.
pub async fn answer(state: &State, call: Call) -> Answer {
    match (&call.method, call.path()) {
        (&Method::GET, "/metrics") => {
            if let Some(auth) = &state.metrics_auth {
                auth.check(&call.headers).await.map_err(|(status, message)| Problem::new(status, message))?;
            }
            let mut page = state.telemetry.metrics(&state.scheduler);
            state.findings.write(&mut page);
            Ok(reply::with_header(page.text(), header::CONTENT_TYPE, PROMETHEUS_TEXT).into_response())
        }
        (&Method::GET, "/healthz") => {
            // If the scheduler is stuck, so is this probe.
            state.scheduler.open_requests();
            Ok("ok\n".into_response())
        }
        (&Method::GET, "/readyz") => Ok(readiness(state)),
        _ => Err(call.unmatched(&ROUTES)),
    }
}

fn readiness(state: &State) -> Response {
    let listing = state.listing.borrow();
    let endpoints = listing.members.iter().flatten().filter_map(Member::eligible).count();
    let (status, text) = match state.readiness.obstacle() {
        Some(obstacle) => (StatusCode::SERVICE_UNAVAILABLE, obstacle.to_string()),
        None => (StatusCode::OK, format!("ready, with {endpoints} endpoints")),
    };
    let problem = listing.problem.as_ref().map(|problem| format!(": {problem}")).unwrap_or_default();
    reply::with_status(format!("{text}{problem}\n"), status).into_response()
}
