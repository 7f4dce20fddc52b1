//! Routers in turn in front of three official vLLM servers, or SGLang's with `engine=sglang`, whose forward pass sleeps by a formula.
//!
//! Arguments: `traces=DIR` and `results=FILE`, both absolute; and to run a part, `seeds=1,2`, `workloads=A,B` and
//! `routers=A,B`. The Go picker takes part if `$GO_PICKER_BIN` names it. `simulated` runs the same workloads in the
//! simulator, `recording` tests the simulator on a recorded trace, `report` tests its report on a log, and `goodput`
//! overloads the servers.

mod goodput;
mod machine;
mod play;
mod recording;
mod report;
mod results;
mod routers;
mod scale;
mod workloads;

use std::path::Path;

use futures::future::join_all;
use usher_harness::{engines::installed, go_picker::GoPicker, isolation, process::argument, tool};
use usher_picker::Policy;
use usher_sim::{Setup, Summary, replay};

use self::{
    results::{Results, Run},
    routers::{FlowControl, GO_PICKER, Router},
    scale::{Scale, empty_caches},
    workloads::PODS,
};

fn list(name: &str, usual: &[&str]) -> Vec<String> {
    argument(name).unwrap_or_else(|| usual.join(",")).split(',').map(String::from).collect()
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let has = |word: &str| std::env::args().any(|argument| argument == word);
    let seeds: Vec<u64> = list("seeds", &["1", "2", "3"]).iter().map(|seed| seed.parse().unwrap()).collect();
    let (workloads, mut routers) = (list("workloads", &workloads::NAMES), list("routers", &routers::NAMES));
    routers.retain(|name| name != GO_PICKER || GoPicker::path().is_some());
    let traces =
        || argument("traces").expect("give traces=DIR, with mooncake_conversation_trace.jsonl and the folder agents");
    if has("simulated") {
        return simulate(Path::new(&traces()), &workloads, &seeds);
    }
    if !isolation::is_isolated() {
        drop((tool("envoy"), installed("model"), installed(&scale::engine())));
        routers.iter().filter_map(|name| routers::peer(name)).for_each(|peer| drop(peer.install()));
        return isolation::run_isolated(std::env::args().skip(1));
    }
    if has("goodput") {
        return goodput::compare(Path::new(&traces()), &routers, &seeds).await;
    }
    if has("report") {
        return report::compare(Path::new(&traces()), &workloads, &seeds).await;
    }
    if has("recording") {
        return recording::compare(&seeds).await;
    }

    let (traces, scale) = (traces(), Scale::of_reference());
    let mut results = Results::open(argument("results").expect("give results=FILE").into());
    let servers = join_all((0..PODS).map(|_| scale.start_server())).await;
    let pods: Vec<_> = servers.iter().map(|server| server.address).collect();
    for (&seed, name) in seeds.iter().flat_map(|seed| workloads.iter().map(move |name| (seed, name))) {
        let workload = workloads::named(name, Path::new(&traces), seed);
        for router_name in &routers {
            if results.has(name, router_name, seed) {
                continue;
            }
            empty_caches(&servers).await;
            let router = Router::start(router_name, &pods, scale, FlowControl::Default).await;
            let (samples, strain) = machine::watch(play::play(&workload, scale, router.address)).await;
            router.print_prediction_errors(name).await;
            let (summary, rounded) =
                (Summary::of(&samples, &Default::default()), |value: f64| (value * 1e3).round() / 1e3);
            results.add(Run {
                workload: name.clone(),
                router: router_name.clone(),
                seed,
                requests: summary.requests,
                failed: summary.refused,
                failed_open: router.failed_open().await,
                e2e_mean: summary.e2e_mean_ms.round(),
                ttft_mean: summary.ttft_mean_ms.round(),
                ttft_p99: summary.ttft_p99_ms.round(),
                hit_ratio: rounded(summary.hit_ratio),
                cores: rounded(strain.cores),
                timer_lag: rounded(strain.timer_lag.as_secs_f64() * 1e3),
            });
        }
    }
    results.print();
}

fn simulate(traces: &Path, workloads: &[String], seeds: &[u64]) {
    println!("| Workload | Policy | End-to-end, ms | TTFT, ms | p99 TTFT, ms | Hit ratio |\n|---|---|---|---|---|---|");
    for name in workloads {
        let traffic: Vec<_> = seeds.iter().map(|&seed| (seed, workloads::named(name, traces, seed))).collect();
        for policy in [Policy::Usher, Policy::LlmD, Policy::Sglang, Policy::LeastRequest] {
            let run = |(seed, workload): &(u64, _)| {
                Summary::of(&replay(workload, &Setup::new(policy, PODS, *seed)).samples, &Default::default())
            };
            let runs: Vec<_> = traffic.iter().map(run).collect();
            let mean = |figure: fn(&Summary) -> f64| runs.iter().map(figure).sum::<f64>() / runs.len() as f64;
            let times = [mean(|s| s.e2e_mean_ms), mean(|s| s.ttft_mean_ms), mean(|s| s.ttft_p99_ms)]
                .map(|ms| format!("{ms:.0}"));
            println!("| {name} | {policy} | {} | {:.2} |", times.join(" | "), mean(|s| s.hit_ratio));
        }
    }
}
