//! Priorities and tenants at twice the capacity of a pool of `usher sim-server`s, in real time.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{sleep, sleep_until},
};
use usher_harness::{Gateway, Process, chat, client, free_address, usher};

const PODS: usize = 4;
const PHASE: Duration = Duration::from_secs(60);
/// The start of a phase is left out, since the pool and the queue are still filling.
const RAMP: Duration = Duration::from_secs(10);

type Header = (&'static str, &'static str);

#[derive(Clone, Copy)]
struct Served {
    sent: Instant,
    first_token: Duration,
    ended: Instant,
    tokens: u32,
}

pub async fn run() {
    let addresses = [(); PODS].map(|()| free_address());
    let mut servers = Vec::new();
    for address in addresses {
        let mut server =
            Process::spawn("pod", usher().args(["sim-server", "--model=mock", &format!("--listen={address}")]));
        server.listens_on(address).await;
        servers.push(server);
    }
    let capacity = capacity(&addresses).await;
    println!("{PODS} simulated servers can serve {capacity:.1} requests a second");

    let builder = Gateway::builder().endpoints(addresses).real_timeout();
    let gateway = builder.serve(["--trust-headers=priority,tenant"]).start().await;
    let calm = urgent_p99(&gateway, capacity, 0.5).await;
    let overloaded = urgent_p99(&gateway, capacity, 2.0).await;
    let ratio = overloaded.div_duration_f64(calm);
    println!("High priority's p99 TTFT is {calm:.2?} at half load and {overloaded:.2?} at double: {ratio:.2} times");
    let share = calm_tenants_share(&gateway, capacity).await;
    println!("Beside a flood, a tenant gets {:.1}% of the served tokens", share * 100.0);
    assert_eq!(gateway.failed_open().await, 0, "the machine is too busy for these figures to mean anything");
    assert!(ratio <= 2.0 && share >= 0.45);
}

/// Requests a second, straight to servers that always have more waiting.
async fn capacity(servers: &[SocketAddr]) -> f64 {
    const CLIENTS_PER_POD: usize = 150;
    let (log, mut clients) = (Arc::new(Mutex::new(Vec::new())), JoinSet::new());
    for (&server, seed) in servers.iter().cycle().zip(0..(CLIENTS_PER_POD * PODS) as u64) {
        let (log, mut rng) = (log.clone(), Rng::with_seed(seed));
        clients.spawn(async move {
            loop {
                let served = request(server, ("x-usher-tenant", "none"), rng.fork()).await;
                log.lock().push(served.ended);
            }
        });
    }
    let from = Instant::now() + RAMP;
    sleep(PHASE).await;
    log.lock().iter().filter(|&&ended| ended >= from).count() as f64 / from.elapsed().as_secs_f64()
}

/// A fifth of capacity has a high priority: the same requests at every `load`.
async fn urgent_p99(gateway: &Gateway, capacity: f64, load: f64) -> Duration {
    let from = Instant::now() + RAMP;
    let urgent = offer(gateway, ("x-usher-priority", "1"), 0.2 * capacity, 1, PHASE * 3 / 2);
    let urgent = tokio::select! {
        urgent = async { urgent.await.join_all().await } => urgent,
        _ = offer(gateway, ("x-usher-priority", "0"), (load - 0.2) * capacity, 2, PHASE * 9) => panic!("starved"),
    };
    gateway.settled().await;
    let mut times: Vec<_> =
        urgent.iter().filter(|served| served.sent >= from).map(|served| served.first_token).collect();
    times.sort_unstable();
    times[times.len() * 99 / 100]
}

/// One tenant asks for 0.6 of capacity, which is more than its half, and the other for 1.4.
async fn calm_tenants_share(gateway: &Gateway, capacity: f64) -> f64 {
    let from = Instant::now() + RAMP;
    let tenants = tokio::join!(
        offer(gateway, ("x-usher-tenant", "calm"), 0.6 * capacity, 3, PHASE),
        offer(gateway, ("x-usher-tenant", "flood"), 1.4 * capacity, 4, PHASE),
    );
    let [calm, flood] = <[_; 2]>::from(tenants).map(|mut requests| {
        let served = std::iter::from_fn(|| requests.try_join_next()).map(Result::unwrap);
        served.filter(|served| served.ended >= from).map(|served| f64::from(served.tokens)).sum::<f64>()
    });
    calm / (calm + flood)
}

/// Poisson arrivals. To drop the result is for the clients that still wait to leave.
async fn offer(gateway: &Gateway, header: Header, per_second: f64, seed: u64, span: Duration) -> JoinSet<Served> {
    let (mut rng, mut requests, start) = (Rng::with_seed(seed), JoinSet::new(), Instant::now());
    let mut offset = Duration::ZERO;
    while offset < span {
        sleep_until((start + offset).into()).await;
        requests.spawn(request(gateway.listen, header, rng.fork()));
        offset += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / per_second);
    }
    requests
}

/// `rng` fixes its size. Its text is always new, so that no phase profits from the cache of another.
async fn request(address: SocketAddr, header: Header, mut rng: Rng) -> Served {
    let (prompt_tokens, output_tokens) = (rng.u32(1000..9000), rng.u32(20..120));
    let mut body = chat([format!("{:x}{}", fastrand::u64(..), " abc".repeat(prompt_tokens as usize))]);
    body["stream"] = true.into();
    body["max_tokens"] = output_tokens.into();
    let sent = Instant::now();
    let mut stream = client::open(address, client::post(&body, &[header])).await.unwrap();
    assert_eq!(stream.status, 200);
    stream.chunk().await.unwrap();
    let first_token = sent.elapsed();
    stream.finish().await.unwrap();
    Served { sent, first_token, ended: Instant::now(), tokens: prompt_tokens + output_tokens }
}
