//! Requests on time at twice the capacity, beside other routers with their own flow control.

use std::{path::Path, time::Duration};

use futures::future::join_all;
use usher_harness::process::argument;
use usher_sim::{Sample, Slo};

use crate::{
    machine, play,
    routers::{FlowControl, GO_PICKER, Router, USHER},
    scale::Scale,
    workloads::{self, PODS},
};

/// In the model's time.
const LENGTH: Duration = Duration::from_secs(160);
/// Of the requests in flight on each pod, unless `caps=A,B` gives others.
const CAPS: [&str; 5] = ["5", "7", "10", "15", "22"];

/// Without `capacity=LOAD`, the load first rises until usher without targets has fewer than nine in ten on time.
pub async fn compare(traces: &Path, routers: &[String], seeds: &[u64]) {
    // Slower than in the other runs, so that a wait for a CPU is small beside a target.
    let scale = Scale { tokens: 8, time: 4.0, ..Scale::of_reference() };
    let servers = join_all((0..PODS).map(|_| scale.start_server())).await;
    let pods: Vec<_> = servers.iter().map(|server| server.address).collect();
    let slo = real_slo(scale);
    let run = async |name: &str, control: FlowControl, load: f64, seed: u64| {
        crate::empty_caches(&servers).await;
        let router = Router::start(name, &pods, scale, control).await;
        let workload = workloads::chat(traces, load, LENGTH, seed);
        let (samples, strain) = machine::watch(play::play(&workload, scale, router.address)).await;
        let share = |weight: fn(&Sample) -> f64| {
            let on_time = samples.iter().filter(|sample| is_on_time(sample, &slo, scale));
            on_time.map(weight).sum::<f64>() / samples.iter().map(weight).sum::<f64>()
        };
        let [requests, tokens] = [share(|_| 1.0), share(Sample::tokens)];
        let refused = samples.iter().filter(|sample| sample.response().is_none()).count();
        println!(
            "| {name} | {control} | {load:.2} | {seed} | {} | {refused} | {requests:.3} | {tokens:.3} | {:.2} |",
            samples.len(),
            strain.cores
        );
        requests
    };

    println!("| Router | Flow control | Load | Seed | Requests | Refused | On time | Tokens on time | Cores |");
    let given = argument("capacity").map(|load| load.parse().unwrap());
    let mut capacity = given.unwrap_or(2.0);
    while given.is_none() && run(USHER, FlowControl::Default, capacity * 1.15, seeds[0]).await >= 0.9 {
        capacity *= 1.15;
    }
    for (&seed, name) in seeds.iter().flat_map(|seed| routers.iter().map(move |name| (seed, name.as_str()))) {
        let caps = crate::list("caps", &CAPS).into_iter().map(|cap| FlowControl::Cap(cap.parse().unwrap(), slo));
        let controls: Vec<_> = match name {
            USHER => vec![FlowControl::Targets(slo)],
            GO_PICKER | "smg" => caps.chain([FlowControl::ByMetrics(slo)]).collect(),
            "sglang-router" => caps.collect(),
            _ => vec![FlowControl::Default],
        };
        for control in controls {
            run(name, control, 2.0 * capacity, seed).await;
        }
    }
}

/// The usual targets, in real tokens and real time.
fn real_slo(scale: Scale) -> Slo {
    let Slo { ttft, ttft_per_1k, tpot } = Slo::default();
    let [ttft, ttft_per_1k, tpot] =
        [ttft, ttft_per_1k * scale.tokens, tpot * scale.tokens].map(|it| scale.real_time(it));
    Slo { ttft, ttft_per_1k, tpot }
}

fn is_on_time(sample: &Sample, slo: &Slo, scale: Scale) -> bool {
    let [prompt, output] = [sample.prompt_tokens, sample.output_tokens].map(|tokens| scale.real_tokens(tokens));
    let response = sample.response();
    response
        .is_some_and(|it| slo.is_met(prompt, output, Some(scale.real_time(it.first_token)), scale.real_time(it.end)))
}
