//! Routers side by side in real time, each in front of its own pool of `usher sim-server`s, beside what the simulator
//! predicts for the same traffic. All run at once, so that the machine's noise falls on all alike.
//!
//! `cargo bench --workspace --bench routing [-- routers|replicas]`

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod contender;
mod traffic;

use std::{convert::Infallible, time::Duration};

use futures::future::join_all;
use usher_harness::peers::Peer;
use usher_sim::{Sample, Summary, replay};

use self::contender::Contender;

const SEEDS: [u64; 3] = [1, 2, 3];

const ROUTERS: [Contender; 3] =
    [Contender::Peer(Peer::EnvoyLeastRequest), Contender::Peer(Peer::SglangRouter), Contender::Peer(Peer::Smg)];
const REPLICAS: [Contender; 2] = [Contender::Replicas { store: true }, Contender::Replicas { store: false }];

#[tokio::main]
async fn main() {
    let only = std::env::args().skip(1).find(|arg| !arg.starts_with('-'));
    let mut contenders = vec![Contender::Usher];
    for (name, group) in [("routers", &ROUTERS[..]), ("replicas", &REPLICAS)] {
        contenders.extend(group.iter().filter(|_| only.as_ref().is_none_or(|only| only == name)));
    }
    assert!(contenders.len() > 1, "choose `routers` or `replicas`, or nothing for both");

    let (mut live, mut simulated) = (vec![vec![]; contenders.len()], vec![vec![]; contenders.len()]);
    for seed in SEEDS {
        let workload = traffic::workload(seed);
        eprintln!("Seed {seed}: {} requests for each contender", workload.requests());
        let mut rigs = vec![];
        for contender in &contenders {
            rigs.push(contender.start().await);
        }
        let mut lags = vec![];
        let runs = tokio::select! {
            runs = join_all(rigs.iter().map(|rig| traffic::play(&workload, &rig.entrances, seed))) => runs,
            never = watch_timers(&mut lags) => match never {},
        };
        eprintln!("  Timers were {:.1?} late on average", lags.iter().sum::<Duration>() / lags.len() as u32);
        for (index, (contender, samples)) in contenders.iter().zip(runs).enumerate() {
            let Summary { ttft_mean_ms, e2e_mean_ms, hit_ratio, .. } = Summary::of(&samples, &Default::default());
            let failed_open = rigs[index].failed_open().await;
            eprint!("  {:<26} TTFT {ttft_mean_ms:4.0} ms, end-to-end {e2e_mean_ms:4.0} ms", contender.name());
            eprintln!(", hits {hit_ratio:.3}, failed open {failed_open}");
            live[index].extend(samples);
            simulated[index].extend(contender.model(seed).iter().flat_map(|setup| replay(&workload, setup).samples));
        }
    }
    report("Live", &contenders, &live);
    report("Simulated", &contenders, &simulated);
}

/// Notes how late this process is woken. Much over a millisecond means that the machine is too busy for a clean run.
async fn watch_timers(lags: &mut Vec<Duration>) -> Infallible {
    let mut ticks = tokio::time::interval(Duration::from_millis(100));
    loop {
        lags.push(ticks.tick().await.elapsed());
    }
}

/// Prints a Markdown table, best end-to-end first, with ratios to the first contender.
fn report(title: &str, contenders: &[Contender], samples: &[Vec<Sample>]) {
    let rows = contenders.iter().zip(samples).filter(|(_, samples)| !samples.is_empty());
    let mut rows: Vec<_> =
        rows.map(|(contender, samples)| (contender.name(), Summary::of(samples, &Default::default()))).collect();
    let usher = rows[0].1.clone();
    rows.sort_by(|(_, a), (_, b)| a.e2e_mean_ms.total_cmp(&b.e2e_mean_ms));

    println!("\n| {title} | Mean end-to-end, ms | Mean TTFT, ms | p99 TTFT, ms | Hit ratio | Failed |");
    println!("|---|---|---|---|---|---|");
    for (name, row) in rows {
        let cell =
            |of: fn(&Summary) -> f64, decimals| format!("{:.decimals$} ({:.2})", of(&row), of(&row) / of(&usher));
        let times = [cell(|s| s.e2e_mean_ms, 0), cell(|s| s.ttft_mean_ms, 0), cell(|s| s.ttft_p99_ms, 0)];
        println!("| {name} | {} | {} | {} |", times.join(" | "), cell(|s| s.hit_ratio, 3), row.refused);
    }
}
