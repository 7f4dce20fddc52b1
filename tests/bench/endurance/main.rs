//! Long runs that hold the gateway to its promises under faults and overload. It fails if one is broken.
//!
//! `[CHAOS_SEED=N] cargo bench --workspace --bench endurance [-- chaos|streams|overload]`

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[path = "../../e2e/resilience/chaos/mod.rs"]
mod chaos;
mod overload;
mod streams;

use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[tokio::main]
async fn main() {
    // The clients, the pods and Envoy, which inherits the limit, each need a descriptor or two for every stream.
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();

    let only = std::env::args().skip(1).find(|arg| !arg.starts_with('-'));
    for name in only.as_deref().map_or(vec!["chaos", "streams", "overload"], |name| vec![name]) {
        println!("\n{name}");
        match name {
            "chaos" => long_chaos().await,
            "streams" => streams::run().await,
            "overload" => overload::run().await,
            _ => panic!("choose `chaos`, `streams` or `overload`, or nothing for all"),
        }
    }
}

async fn long_chaos() {
    let seed = std::env::var("CHAOS_SEED").map_or(1, |seed| seed.parse().expect("CHAOS_SEED is a number"));
    // Long enough for a silent VM or replica to be taken for dead.
    let plan = chaos::Plan { seed, rounds: 4, requests: 50_000, longest_fault: Duration::from_secs(7) };
    let report = chaos::run(plan).await;
    println!("{report}");
    for (halfway, end) in report.memory[1].into_iter().zip(report.memory[3]) {
        assert!(end as f64 <= halfway as f64 * 1.1, "memory grew by over a tenth in the second half");
    }
}
