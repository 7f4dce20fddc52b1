//! The metrics listener and the debug listener.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use http::StatusCode;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch};
use warp::{
    Filter as _, Reply as _,
    reply::{self, Response},
};

use crate::{
    discovery::{Listing, Member},
    hub::Hub,
    listener, log,
    scrape::Scrapers,
    serve::Stage,
    telemetry::Telemetry,
};

#[derive(Debug)]
pub struct State {
    pub hub: Arc<Hub>,
    pub telemetry: Arc<Telemetry>,
    pub scrapers: Arc<Scrapers>,
    /// The pool, as requests are being routed.
    pub listing: watch::Receiver<Listing>,
    pub stage: watch::Receiver<Stage>,
    pub usage: watch::Receiver<crate::usage::Values>,
    /// The effective settings, without secrets.
    pub settings: Value,
}

pub async fn serve(state: Arc<State>, metrics: TcpListener, debug: TcpListener, _gauge_period: Duration) -> Infallible {
    let get = |handler: fn(&State) -> Response| {
        let state = state.clone();
        warp::get().map(move || handler(&state))
    };
    let probes = (warp::path!("metrics").and(get(page)))
        .or(warp::path!("healthz").and(get(|_| "ok\n".into_response())))
        .unify()
        .or(warp::path!("readyz").and(get(readiness)))
        .unify();
    let set_level = warp::put().and(warp::body::content_length_limit(256)).and(warp::body::bytes()).map(set_level);
    let views = (warp::path!("debug" / "endpoints").and(get(endpoints)))
        .or(warp::path!("debug" / "config").and(get(|state| reply::json(&state.settings).into_response())))
        .unify()
        .or(warp::path!("debug" / "log-level").and(get(|_| level()).or(set_level).unify()))
        .unify();
    tokio::join!(listener::serve(metrics, probes.boxed()), listener::serve(debug, views.boxed())).0
}

fn page(state: &State) -> Response {
    prometheus::TextEncoder::new()
        .encode_to_string(&state.telemetry.registry.gather())
        .unwrap_or_default()
        .into_response()
}

fn readiness(state: &State) -> Response {
    let listing = state.listing.borrow();
    let (status, text) = match (*state.stage.borrow(), &listing.members) {
        (Stage::Starting, _) => (StatusCode::SERVICE_UNAVAILABLE, "waiting for Envoy to start".into()),
        (Stage::Draining, _) => (StatusCode::SERVICE_UNAVAILABLE, "draining".into()),
        (Stage::Serving, None) => (StatusCode::SERVICE_UNAVAILABLE, "waiting for the first list of endpoints".into()),
        (Stage::Serving, Some(members)) => {
            (StatusCode::OK, format!("ready, with {} endpoints", members.iter().filter_map(Member::eligible).count()))
        }
    };
    let problem = listing.problem.as_ref().map(|problem| format!(": {problem}")).unwrap_or_default();
    reply::with_status(format!("{text}{problem}\n"), status).into_response()
}

fn endpoints(state: &State) -> Response {
    let (now, listing) = (Instant::now(), state.listing.borrow().clone());
    let (views, queue) = {
        let desk = state.hub.desk();
        (desk.picker().endpoints(now), desk.picker().queue(now))
    };
    let views: HashMap<_, _> = views.into_iter().map(|view| (view.address, view)).collect();
    let row = |member: &Member| {
        let view = member.eligible().and_then(|address| views.get(&address));
        let (metrics, ejected) =
            (view.and_then(|view| view.metrics.as_ref()), view.and_then(|view| view.ejected.as_ref()));
        json!({
            "name": member.name,
            "address": member.address,
            "state": if member.excluded.is_some() { "excluded" } else if ejected.is_some() { "ejected" } else { "ready" },
            "reason": member.excluded.as_ref().or(ejected),
            "in_flight": view.map(|view| view.in_flight),
            "waiting": metrics.and_then(|metrics| metrics.waiting),
            "running": metrics.and_then(|metrics| metrics.running),
            "kv_usage": metrics.and_then(|metrics| metrics.kv_usage),
            "metrics_age_ms": view.and_then(|view| view.metrics_age).map(|age| age.as_millis() as u64),
            "metrics_error": member.eligible().and_then(|address| state.scrapers.error(address)),
            "models": view.and_then(|view| view.models.as_ref()),
            "indexed_tokens": view.map(|view| view.indexed_tokens),
            "custom": state.usage.borrow().by_member.get(&member.name).cloned().unwrap_or_default(),
        })
    };
    let rows: Vec<_> = listing.members.iter().flatten().map(row).collect();
    let queue = json!({"requests": queue.requests, "bytes": queue.bytes});
    reply::json(&json!({"endpoints": rows, "problem": listing.problem, "queue": queue})).into_response()
}

fn level() -> Response {
    format!("{}\n", log::level()).into_response()
}

fn set_level(body: bytes::Bytes) -> Response {
    match log::parse_level(&String::from_utf8_lossy(&body)) {
        Ok(new) => {
            log::set_level(new);
            level()
        }
        Err(error) => reply::with_status(error, StatusCode::BAD_REQUEST).into_response(),
    }
}
