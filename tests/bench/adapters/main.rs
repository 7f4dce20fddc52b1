//! A large pool in which every pod lists 100 adapters: how the sidecar's start grows with the pods, and how much a
//! client's `/v1/models` and the debug page delay picks.

use std::{
    net::SocketAddr,
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use usher_harness::{Gateway, MockPod, filter::Filter, get, process::raise_file_limit, until};

const POOLS: [usize; 3] = [250, 500, 1000];
const ADAPTERS_A_POD: usize = 100;
/// How many adapters there are in all: every pod has the same ones, or a tenth of them.
const ADAPTERS: [usize; 2] = [100, 1000];
const STARTS: usize = 5;
/// Each kind of traffic takes this many turns, so that all meet the same noise.
const ROUNDS: usize = 10;
const PICKS_A_ROUND: usize = 1000;
const PICK_PERIOD: Duration = Duration::from_millis(2);

/// Start-up may take this much more for each pod in the largest pool than in the smallest, and a pick this much longer.
const TARGET: f64 = 1.5;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    raise_file_limit();
    let mut worst: f64 = 0.0;
    for adapters in ADAPTERS {
        println!("{ADAPTERS_A_POD} of {adapters} adapters on each pod");
        let mut per_pod = Vec::new();
        for size in POOLS {
            let pods = pool(size, adapters);
            let mut gateway = Gateway::over(&pods).await;
            let mut starts = Vec::new();
            for _ in 0..STARTS {
                starts.push(restart(&mut gateway, &pods).await);
            }
            let start = percentile(&mut starts, 50);
            println!("  {size} pods: every list is known {} ms after the start", start.as_millis());
            per_pod.push(start.as_secs_f64() / size as f64);
            if size == POOLS[POOLS.len() - 1] {
                let growth = per_pod[per_pod.len() - 1] / per_pod[0];
                println!("  start-up for each pod: {growth:.2} times that with {} pods", POOLS[0]);
                worst = worst.max(growth).max(disturbance(&gateway).await);
            }
        }
    }
    if worst <= TARGET { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn pool(size: usize, adapters: usize) -> Vec<MockPod> {
    let pods = MockPod::pool(size);
    for (first, pod) in pods.iter().enumerate() {
        let own = (first..first + ADAPTERS_A_POD).map(|adapter| format!("adapter-{}", adapter % adapters));
        pod.state().models = Some(["base".into()].into_iter().chain(own).collect());
    }
    pods
}

async fn restart(gateway: &mut Gateway, pods: &[MockPod]) -> Duration {
    gateway.sidecar.kill();
    tokio::time::sleep(Duration::from_millis(200)).await;
    pods.iter().for_each(|pod| pod.state().listings = 0);
    let started = Instant::now();
    gateway.restart_sidecar().await;
    until("every pod to be asked", async || pods.iter().all(|pod| pod.state().listings > 0)).await;
    until("every list to be known", async || gateway.endpoints().await.iter().all(|row| row["models"].is_array()))
        .await;
    started.elapsed()
}

/// The largest ratio of a pick's p99 beside other traffic to its p99 alone.
async fn disturbance(gateway: &Gateway) -> f64 {
    let page = ["/debug/endpoints", "/debug/picks"].as_slice();
    // An open debug page asks once a second.
    let mut kinds = [
        ("alone", gateway.debug, [].as_slice(), Duration::from_secs(1), Vec::new()),
        ("beside 20 /v1/models a second", gateway.listen, &["/v1/models"], Duration::from_millis(50), Vec::new()),
        ("beside two debug pages", gateway.debug, page, Duration::from_millis(500), Vec::new()),
    ];
    let (ask, mut answers) = start_picking(gateway.socket());
    for _ in 0..ROUNDS {
        for (_, address, paths, period, times) in &mut kinds {
            ask.send(()).unwrap();
            tokio::select! {
                round = answers.recv() => times.extend(round.unwrap()),
                () = keep_getting(*address, paths, *period) => {}
            }
        }
    }
    let p99s = kinds.map(|(name, .., mut times)| (name, percentile(&mut times, 99)));
    let ratios = p99s.map(|(name, p99)| {
        let ratio = p99.div_duration_f64(p99s[0].1);
        println!("  p99 of a pick {name}: {} µs ({ratio:.2})", p99.as_micros());
        ratio
    });
    ratios.into_iter().fold(0.0, f64::max)
}

/// A thread that times a round of picks for each message, so that the mock pods on this one do not hold it up.
fn start_picking(socket: PathBuf) -> (std::sync::mpsc::Sender<()>, tokio::sync::mpsc::Receiver<Vec<Duration>>) {
    let ((ask, asked), (answer, answers)) = (std::sync::mpsc::channel(), tokio::sync::mpsc::channel(1));
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let mut filter = runtime.block_on(Filter::connect(&socket));
        for () in asked {
            let pick = |_| {
                std::thread::sleep(PICK_PERIOD);
                runtime.block_on(filter.request("adapter-7"))
            };
            answer.blocking_send((0..PICKS_A_ROUND).map(pick).collect()).unwrap();
        }
    });
    (ask, answers)
}

async fn keep_getting(address: SocketAddr, paths: &[&str], period: Duration) {
    let mut clock = tokio::time::interval(period);
    loop {
        clock.tick().await;
        for path in paths {
            assert_eq!(get(address, path).await.status, 200);
        }
    }
}

fn percentile(times: &mut [Duration], percent: usize) -> Duration {
    times.sort_unstable();
    times[times.len() * percent / 100]
}
