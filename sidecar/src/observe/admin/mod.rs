//! The metrics listener and the debug listener.

mod call;
mod debug;
mod guard;
mod level;
mod metrics_auth;
mod page;
mod picks;
mod probes;
mod state;
mod usage;

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::net::TcpListener;

pub use self::{metrics_auth::MetricsAuth, state::State};
use crate::base::listener;

/// However fast pods come and go, their changes refresh the gauges no more often than this.
const CHURN_PAUSE: Duration = Duration::from_millis(250);

pub async fn serve(state: Arc<State>, metrics: TcpListener, debug: TcpListener, gauge_period: Duration) -> Infallible {
    let on_loopback = debug.local_addr().is_ok_and(|address| address.ip().to_canonical().is_loopback());
    let probes = call::routes(state.clone(), |state, call| async move { probes::answer(&state, call).await });
    let views = call::routes(state.clone(), move |state, call| async move {
        guard::check(&call, on_loopback)?;
        debug::answer(&state, call).await
    });
    tokio::select! {
        never = listener::serve(metrics, probes) => never,
        never = listener::serve(debug, views) => never,
        never = refresh_gauges(&state, gauge_period) => never,
    }
}

/// Refreshes every `period`, and also when the list of pods changes, so that a pod's series come and go with the pod.
async fn refresh_gauges(state: &State, period: Duration) -> Infallible {
    let mut listing = state.listing.clone();
    let pause = period.min(CHURN_PAUSE);
    loop {
        listing.mark_unchanged();
        let pool = state.pool();
        state.findings.watch(&pool, &state.telemetry, Instant::now());
        state.telemetry.refresh(pool);
        tokio::time::sleep(pause).await;
        tokio::select! {
            Ok(()) = listing.changed() => {}
            () = tokio::time::sleep(period - pause) => {}
        }
    }
}
