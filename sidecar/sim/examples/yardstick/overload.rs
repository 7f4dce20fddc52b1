//! Priorities and tenants, at twice what the pool can serve.

use std::time::Duration;

use fastrand::Rng;
use usher_picker::Policy;
use usher_sim::{Client, Content, Fate, Sample, Server, Setup, Summary, Trace, Turn, Workload, replay};

use crate::{AZURE, CHAT, Options, PODS, mark};

/// The highest speed-up of a trace that `least-request` keeps up with: the time that the trace spans, over the time
/// that the pool takes for it when there is always work waiting.
pub fn capacity(trace: &Trace, pods: &[Server]) -> f64 {
    const CLIENTS_PER_POD: usize = 300;
    let Trace::Arrivals(turns) = trace else { panic!("only a trace with times has a speed-up") };
    let mut clients = vec![Client::default(); CLIENTS_PER_POD * pods.len()];
    for (turn, client) in turns.iter().zip((0..clients.len()).cycle()) {
        clients[client].turns.push(Turn { pause: Duration::ZERO, ..turn.clone() });
    }
    let setup = Setup { servers: pods.to_vec(), ..Setup::new(Policy::LeastRequest, 0, 0) };
    let samples = replay(&Workload { clients }, &setup).samples;
    assert!(samples.iter().all(|sample| sample.fate != Fate::Refused), "a refusal would count as work done");

    // The start and the end are left out, since the pool is not full then.
    let mut ends: Vec<_> = samples.iter().filter_map(ended).collect();
    ends.sort_unstable();
    let (from, to) = (ends.len() / 10, ends.len() * 8 / 10);
    let served_per_second = (to - from) as f64 / (ends[to] - ends[from]).as_secs_f64();
    served_per_second * turns.last().unwrap().pause.as_secs_f64() / turns.len() as f64
}

fn ended(sample: &Sample) -> Option<Duration> {
    Some(sample.arrived + sample.response()?.end)
}

/// Replays a trace with `label` applied to a random `share` of its requests: the same ones at every load.
fn run(trace: &Trace, load: f64, seed: u64, share: f64, label: fn(&mut Client)) -> Vec<Sample> {
    let (mut workload, mut rng) = (Workload::new(trace, load, PODS, seed), Rng::with_seed(seed));
    workload.clients.iter_mut().filter(|_| rng.f64() < share).for_each(label);
    replay(&workload, &Setup::new(Policy::Usher, PODS, seed)).samples
}

fn traces<'a>(options: &'a Options, scenario: &str) -> impl Iterator<Item = (String, &'a Trace, f64)> {
    let rows = [("chat", CHAT), ("azure", AZURE)].map(|(name, file)| (format!("{scenario}-{name}"), file));
    rows.into_iter().filter(|(name, _)| options.wants("flow", name)).map(|(name, file)| {
        let trace = options.trace(file);
        let capacity = capacity(trace, &[Server::default(); PODS]);
        (name, trace, capacity)
    })
}

/// A tenth of the requests, which is a fifth of capacity, have a high priority.
pub fn priority(options: &Options) {
    for (name, trace, capacity) in traces(options, "priority") {
        let [calm, overloaded, refused] = options.average(|seed| {
            let [calm, overloaded] = [0.5, 2.0].map(|load| {
                let mut samples = run(trace, load * capacity, seed, 0.1, |client| client.priority = 1);
                samples.retain(|sample| sample.priority > 0);
                Summary::of(&samples, &Default::default())
            });
            [calm.ttft_p99_ms, overloaded.ttft_p99_ms, overloaded.refused as f64]
        });
        let (load, ratio) = (2.0 * capacity, overloaded / calm);
        print!("{name:<15} load {load:5.2}  p99 {ratio:.3} {}", mark(ratio <= 2.0 && refused == 0.0));
        println!(" ({overloaded:.0} ms, and {calm:.0} ms at half load) high priority refused {refused:.0}");
    }
}

/// The workload of the live `overload` benchmark: few pods, whose time goes on prefill.
pub fn priority_in_prefill(options: &Options) {
    const NAME: &str = "priority-prefill";
    const FEW_PODS: usize = 4;
    if !options.wants("flow", NAME) {
        return;
    }
    let capacity = capacity(&Trace::Arrivals(long_prompts(1.0, 6000.0, 0)), &[Server::default(); FEW_PODS]);
    let [calm, overloaded, served] = options.average(|seed| {
        let [calm, overloaded] = [0.5, 2.0].map(|load| {
            let mut workload = Workload::arrivals(long_prompts(0.2 * capacity, 200.0, 2 * seed));
            workload.clients.iter_mut().for_each(|client| client.priority = 1);
            let others = long_prompts((load - 0.2) * capacity, 200.0, 2 * seed + 1);
            workload.clients.extend(Workload::arrivals(others).clients);
            let setup = Setup { usage: false, ..Setup::new(Policy::Usher, FEW_PODS, seed) };
            let mut samples = replay(&workload, &setup).samples;
            let served = samples.iter().filter_map(ended).filter(|at| (20..200).contains(&at.as_secs())).count();
            samples.retain(|sample| sample.priority > 0);
            (Summary::of(&samples, &Default::default()).ttft_p99_ms, served as f64 / 180.0 / capacity)
        });
        [calm.0, overloaded.0, overloaded.1]
    });
    let (load, ratio) = (2.0 * capacity, overloaded / calm);
    print!("{NAME:<15} load {load:5.2}  p99 {ratio:.3} {}", mark(ratio <= 2.0));
    println!(" ({overloaded:.0} ms, and {calm:.0} ms at half load) the pool serves {served:.3} of its capacity");
}

/// Poisson arrivals that share nothing and get short responses.
fn long_prompts(per_second: f64, seconds: f64, seed: u64) -> Vec<Turn> {
    let (mut rng, mut at) = (Rng::with_seed(seed), 0.0);
    let turn = || {
        at -= (1.0 - rng.f64()).ln() / per_second;
        let prompt = Content::new(rng.u32(1000..9000), 512, [], rng.u64(..));
        (at < seconds).then(|| Turn { pause: Duration::from_secs_f64(at), prompt, output_tokens: rng.u32(20..120) })
    };
    std::iter::from_fn(turn).collect()
}

/// One tenant asks for 0.6 of capacity, which is more than its half, and the other for 1.4.
pub fn flood(options: &Options) {
    for (name, trace, capacity) in traces(options, "flood") {
        let load = 2.0 * capacity;
        let [share] = options.average(|seed| {
            let samples = run(trace, load, seed, 0.3, |client| client.tenant = 1);
            // Only while the flood lasts, and once the queue has formed.
            let last = samples.last().unwrap().arrived;
            let served = samples.iter().filter(|sample| ended(sample).is_some_and(|at| at > last / 5 && at < last));
            let mut tokens = [0.0; 2];
            served.for_each(|s| tokens[s.tenant as usize] += f64::from(s.prompt_tokens + s.output_tokens));
            [tokens[1] / (tokens[0] + tokens[1])]
        });
        println!("{name:<15} load {load:5.2}  the calmer tenant's share of tokens {share:.3} {}", mark(share >= 0.45));
    }
}
