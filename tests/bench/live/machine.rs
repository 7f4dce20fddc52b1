//! Whether the machine kept up with a run.

use std::{
    fs,
    time::{Duration, Instant},
};

/// The kernel counts CPU time in hundredths of a second.
const TICKS_PER_SECOND: f64 = 100.0;

pub struct Strain {
    pub cores: f64,
    pub timer_lag: Duration,
}

pub async fn watch<T>(work: impl Future<Output = T>) -> (T, Strain) {
    let (start, busy_before, mut lags) = (Instant::now(), busy_seconds(), vec![]);
    let (mut ticks, mut work) = (tokio::time::interval(Duration::from_millis(50)), std::pin::pin!(work));
    let result = loop {
        tokio::select! {
            result = &mut work => break result,
            due = ticks.tick() => lags.push(due.elapsed()),
        }
    };
    let cores = (busy_seconds() - busy_before) / start.elapsed().as_secs_f64();
    (result, Strain { cores, timer_lag: lags.iter().sum::<Duration>() / lags.len().max(1) as u32 })
}

/// All but the columns for idleness and for waiting on a disk.
fn busy_seconds() -> f64 {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    let ticks: Vec<f64> = stat.split_whitespace().skip(1).take(8).map(|ticks| ticks.parse().unwrap()).collect();
    (ticks.iter().sum::<f64>() - ticks[3] - ticks[4]) / TICKS_PER_SECOND
}
