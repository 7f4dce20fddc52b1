//! Lets Envoy's requests finish before it is stopped: on SIGTERM it would cut them at once.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context as _, bail};
use tokio::time::{Instant, sleep};

use crate::base::{client::Client, flags};

const POLL: Duration = Duration::from_millis(50);
/// A connection that has carried no request for this long is taken to be idle for good.
const LULL: Duration = Duration::from_secs(2);
/// An Envoy that does not answer for this long has gone, and there is nothing left to wait for.
const SILENCE: Duration = Duration::from_secs(10);

/// Drain Envoy: fail its readiness, stop accepting connections, and wait for open requests
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The address of Envoy's admin port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9901", value_parser = flags::address)]
    envoy_admin: SocketAddr,

    /// How long to keep accepting connections, while load balancers learn that this gateway is leaving
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = flags::duration)]
    drain_grace: Duration,

    /// How long the whole drain may take
    #[arg(long, value_name = "DURATION", default_value = "600s", value_parser = flags::duration)]
    drain_timeout: Duration,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    envoy(args.envoy_admin, args.drain_grace, args.drain_timeout).await
}

/// Returns when Envoy can be stopped without loss, or with an error after `deadline`, which includes `grace`. Envoy
/// must run with `--drain-time-s 1 --drain-strategy immediate`, or it goes on accepting connections for ten minutes.
pub async fn envoy(admin: SocketAddr, grace: Duration, deadline: Duration) -> anyhow::Result<()> {
    let started = Instant::now();
    let client = Client::plain();
    let order = async |path| client.post(&format!("http://{admin}/{path}"), "").await.context("cannot drain Envoy");
    // From here on, each response also asks its client to close the connection.
    order("healthcheck/fail").await?;
    sleep(grace.min(deadline)).await;
    order("drain_listeners?graceful").await?;

    let stats = format!("http://{admin}/stats?usedonly&filter=listener_stopped%7Cusher.downstream_");
    let mut last = Traffic::default();
    let mut changed = Instant::now();
    let mut heard = Instant::now();
    loop {
        match client.get(&stats).await {
            Ok(page) => {
                heard = Instant::now();
                let traffic = Traffic::read(&String::from_utf8_lossy(&page));
                if std::mem::replace(&mut last, traffic) != traffic {
                    changed = heard;
                }
                if traffic.is_over(heard - changed) {
                    return Ok(());
                }
            }
            Err(error) if heard.elapsed() > SILENCE => return Err(error.context("Envoy went away during its drain")),
            Err(_) => {}
        }
        if started.elapsed() >= deadline {
            if last.is_over(LULL) {
                return Ok(());
            }
            let deadline = humantime::format_duration(deadline);
            bail!("the drain reached its deadline of {deadline}; requests still open: {}", last.requests);
        }
        sleep(POLL).await;
    }
}

/// What Envoy's statistics say about the gateway's listener.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Traffic {
    listeners_stopped: u64,
    connections: u64,
    requests: u64,
    /// Shows the requests that came and went between two readings.
    requests_ever: u64,
    /// A request counts as finished while the end of its response still waits for a slow client.
    unsent_bytes: u64,
}

impl Traffic {
    fn read(page: &str) -> Self {
        let stat = |name: &str| page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")?.parse().ok());
        let listener = |name| stat(&format!("http.usher.downstream_{name}")).unwrap_or(0);
        Self {
            listeners_stopped: stat("listener_manager.listener_stopped").unwrap_or(0),
            connections: listener("cx_active"),
            requests: listener("rq_active"),
            requests_ever: listener("rq_total"),
            unsent_bytes: listener("cx_tx_bytes_buffered"),
        }
    }

    fn is_over(self, unchanged_for: Duration) -> bool {
        let closed = self.listeners_stopped > 0 && self.connections == 0;
        self.requests == 0 && self.unsent_bytes == 0 && (closed || unchanged_for >= LULL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_drain_is_over_when_nothing_is_open_and_nothing_more_can_come() {
        let stopped = "listener_manager.listener_stopped: 1\n";
        for (page, at_once, after_a_lull) in [
            (String::new(), false, true),
            (stopped.into(), true, true),
            (format!("{stopped}http.usher.downstream_cx_active: 1\n"), false, true),
            (format!("{stopped}http.usher.downstream_rq_active: 1\n"), false, false),
            (format!("{stopped}http.usher.downstream_cx_tx_bytes_buffered: 9\n"), false, false),
        ] {
            let traffic = Traffic::read(&page);
            assert_eq!((traffic.is_over(Duration::ZERO), traffic.is_over(LULL)), (at_once, after_a_lull), "{page}");
        }
    }
}
