//! What each router costs: CPU, latency and memory, in interleaved rounds on one machine.
//!
//! Arguments: `rounds=N`, `seconds=N` for each measurement, `routers=A,B`, `sizes=1,32,512`, and
//! `only=cpu,stream,latency,mixed`. `features=all`, or a list of names, times each of usher's features instead.
//! The Go picker takes part if `$GO_PICKER_BIN` names it, LiteLLM's proxy if `$LITELLM_BIN` does, and an earlier `usher`
//! if `$USHER_BASELINE_BIN` does.

mod backend;
mod contender;
mod features;
mod load;
mod report;

use std::{sync::atomic::Ordering, time::Duration};

use futures::future::join_all;
use usher_harness::{go_picker::GoPicker, isolation, peers::Peer, process::argument};

use self::{
    contender::{BASELINE, Contender, DIRECT, ENVOY, EXT_PROC, GO_PICKER, LITELLM, PEERS, USHER, WITH_KEYS},
    load::Load,
    report::{Figures, quantile, target},
};

const KB: usize = 1024;
/// In KB, each with the most that it may cost against plain Envoy, and against the cheaper peer.
const SIZES: [(usize, [f64; 2]); 3] = [(1, [1.8, 0.9]), (32, [2.4, 0.5]), (512, [4.0, 0.33])];
const STREAM_LIMITS: [f64; 2] = [1.15, 0.97];
const PODS: usize = 4;
const CLIENTS: usize = 8;
const STREAMS: usize = 24;
const WARM_UP: Duration = Duration::from_millis(500);
const RATE: u32 = 500;

const STREAM_CPU: &str = "CPU µs, 300-chunk reply";
const ADDED_P99: &str = "Added p99 µs, 32 KB at 500/s";
const ALONE: &str = "p99 µs, 1 KB at 500/s";
const BESIDE_LARGE: &str = "p99 µs, 1 KB at 500/s beside 4 MB at 2/s";

fn is_chosen(list: &str, name: &str) -> bool {
    argument(list).is_none_or(|chosen| chosen.split(',').any(|one| one == name))
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let rounds: usize = argument("rounds").map_or(5, |rounds| rounds.parse().unwrap());
    let time = Duration::from_secs_f64(argument("seconds").map_or(2.0, |seconds| seconds.parse().unwrap()));
    if let Some(chosen) = argument("features") {
        return features::measure_each(&chosen, rounds, time).await;
    }
    let mut names: Vec<_> =
        contender::ALL.into_iter().filter(|&name| name == DIRECT || is_chosen("routers", name)).collect();
    names.retain(|&name| name != GO_PICKER || GoPicker::path().is_some());
    names.retain(|&name| name != BASELINE || contender::baseline().is_some());
    names.retain(|&name| name != LITELLM || contender::litellm().is_some());
    if (names.contains(&GO_PICKER) || names.contains(&LITELLM)) && !isolation::is_isolated() {
        Peer::ALL
            .into_iter()
            .filter(|&peer| peer == Peer::EnvoyLeastRequest || names.contains(&peer.name()))
            .for_each(|peer| drop(peer.install()));
        return isolation::run_isolated(std::env::args().skip(1));
    }
    let pods = join_all((0..PODS).map(|_| backend::start())).await;
    let mut bench = Bench { figures: Figures::default(), time };

    let mut contenders = Vec::new();
    for &name in &names {
        let contender = Contender::start(name, &pods).await;
        for bytes in [KB, 32 * KB, 512 * KB] {
            Load::new(contender.address, bytes, false).flat_out(CLIENTS, WARM_UP).await;
        }
        contenders.push(contender);
    }
    for round in 1..=rounds {
        eprintln!("Round {round} of {rounds}");
        bench.round(&contenders).await;
        // No router always follows the same one. The first stays first: added latency is counted from it.
        contenders[1..].rotate_left(1);
    }
    bench.figures.print(&names);
    print_targets(&bench.figures);
}

struct Bench {
    figures: Figures,
    time: Duration,
}

/// One measurement.
struct Run {
    latencies_us: Vec<f64>,
    /// For each of the router's processes.
    cpu_us_a_request: Vec<f64>,
}

impl Bench {
    async fn round(&mut self, contenders: &[Contender]) {
        let time = self.time;
        for (size, _) in
            SIZES.into_iter().filter(|(size, _)| is_chosen("only", "cpu") && is_chosen("sizes", &size.to_string()))
        {
            for contender in contenders {
                let load = Load::new(contender.address, size * KB, false);
                let run = measure(contender, load.flat_out(CLIENTS, time)).await;
                self.cpu(&format!("CPU µs, {size} KB"), contender, &run);
                let rate = run.latencies_us.len() as f64 / time.as_secs_f64();
                self.figures.add(&format!("Requests a second, {size} KB"), contender.name, rate);
            }
        }
        for contender in contenders[1..].iter().filter(|_| is_chosen("only", "stream")) {
            let run = measure(contender, Load::new(contender.address, KB, true).flat_out(STREAMS, time)).await;
            self.cpu(STREAM_CPU, contender, &run);
        }
        let mut floor = None;
        for contender in contenders.iter().filter(|_| is_chosen("only", "latency")) {
            let run = measure(contender, Load::new(contender.address, 32 * KB, false).at_rate(RATE, time * 2)).await;
            let [p50, p99] = [0.5, 0.99].map(|share| quantile(&run.latencies_us, share));
            let (floor_p50, floor_p99) = *floor.get_or_insert((p50, p99));
            self.figures.add("Added p50 µs, 32 KB at 500/s", contender.name, p50 - floor_p50);
            self.figures.add(ADDED_P99, contender.name, p99 - floor_p99);
            self.cpu("CPU µs, 32 KB at 500/s", contender, &run);
        }
        for contender in contenders.iter().filter(|_| is_chosen("only", "mixed")) {
            self.mixed(contender).await;
        }
        for contender in &contenders[1..] {
            let bytes: u64 = contender.processes.iter().map(|process| process.resident_bytes()).sum();
            self.figures.add("Resident MB", contender.name, bytes as f64 / 1e6);
        }
    }

    async fn mixed(&mut self, contender: &Contender) {
        let (address, time) = (contender.address, self.time * 2);
        let small = Load::new(address, KB, false);
        let alone = measure(contender, small.at_rate(RATE, time)).await;
        self.figures.add(ALONE, contender.name, quantile(&alone.latencies_us, 0.99));

        // From another thread, so that making and sending the large bodies does not delay the small ones' client.
        let (started, start) = tokio::sync::oneshot::channel();
        let large = tokio::task::spawn_blocking(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let load = Load::new(address, 4096 * KB, false);
            started.send(()).unwrap();
            runtime.block_on(load.at_rate(2, time))
        });
        start.await.unwrap();
        let mut count = 0;
        let both = measure(contender, async {
            let small = small.at_rate(RATE, time).await;
            count = small.len();
            [small, large.await.unwrap()].concat()
        });
        let latencies = both.await.latencies_us;
        self.figures.add(BESIDE_LARGE, contender.name, quantile(&latencies[..count], 0.99));
    }

    fn cpu(&mut self, measure: &str, contender: &Contender, run: &Run) {
        if contender.name != DIRECT {
            self.figures.add(measure, contender.name, run.cpu_us_a_request.iter().sum());
        }
        if let [_, sidecar] = run.cpu_us_a_request[..] {
            self.figures.add(&format!("{measure}: the sidecar's part"), contender.name, sidecar);
        }
    }
}

async fn measure(contender: &Contender, load: impl Future<Output = Vec<Duration>>) -> Run {
    let before = contender.cpu_times();
    backend::PICKED.store(0, Ordering::Relaxed);
    let latencies = load.await;
    if contender.is_usher() {
        assert_eq!(backend::PICKED.load(Ordering::Relaxed), latencies.len() as u64, "some requests had no pick");
    }
    let spent = contender.cpu_times().into_iter().zip(before).map(|(after, before)| after.saturating_sub(before));
    Run {
        cpu_us_a_request: spent.map(|time| time.as_secs_f64() * 1e6 / latencies.len() as f64).collect(),
        latencies_us: latencies.iter().map(|latency| latency.as_secs_f64() * 1e6).collect(),
    }
}

fn print_targets(figures: &Figures) {
    let against_peers = |measure: &str, limit| {
        let name = format!("{measure}, against the better peer");
        target(&name, figures.get(measure, USHER), &PEERS.map(|peer| figures.get(measure, peer)), limit);
    };
    println!("\n| usher's ratio, round by round | Median (least-most) | Target | |\n|---|---|---|---|");
    let limits = SIZES.map(|(size, limits)| (format!("CPU µs, {size} KB"), limits));
    for (measure, [over_envoy, over_peer]) in limits.into_iter().chain([(STREAM_CPU.into(), STREAM_LIMITS)]) {
        let name = format!("{measure}, against plain Envoy");
        target(&name, figures.get(&measure, USHER), &[figures.get(&measure, ENVOY)], over_envoy);
        against_peers(&measure, over_peer);
    }
    against_peers(ADDED_P99, 1.0);
    for measure in SIZES.map(|(size, _)| format!("CPU µs, {size} KB")).into_iter().chain([STREAM_CPU.into()]) {
        for ours in [USHER, EXT_PROC] {
            let name = format!("{measure}: {ours} against the Go picker");
            target(&name, figures.get(&measure, ours), &[figures.get(&measure, GO_PICKER)], 0.2);
        }
        for (other, limit) in [(USHER, 1.05), (LITELLM, 0.2)] {
            let name = format!("{measure}: {WITH_KEYS} against {other}");
            target(&name, figures.get(&measure, WITH_KEYS), &[figures.get(&measure, other)], limit);
        }
        let name = format!("{measure}, against the baseline");
        target(&name, figures.get(&measure, USHER), &[figures.get(&measure, BASELINE)], 1.05);
    }
    let name = format!("{BESIDE_LARGE}, against without them");
    target(&name, figures.get(BESIDE_LARGE, USHER), &[figures.get(ALONE, USHER)], 1.5);
}
