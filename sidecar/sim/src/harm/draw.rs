//! Draws a scenario from a seed. Each oddity is drawn by itself, so that any of them can meet any other.

use std::{ops::RangeInclusive, time::Duration};

use fastrand::Rng;

use usher_picker::Slo;

use super::{
    scenario::Scenario,
    traffic::{Arrivals, Traffic},
};
use crate::{
    Fault, Page, Server,
    content::mix,
    engine::{Hardware, Job, Profile},
    replay::{Change, ChangeKind, Habits, Setup},
};

const SPEEDS: RangeInclusive<f64> = 0.05..=20.0;
/// As a share of what the pool could serve if every request found its conversation cached.
const LOADS: RangeInclusive<f64> = 0.05..=1.3;
/// One scenario in so many has coding agents for its traffic.
const AGENTS_EVERY: u64 = 10;
/// How long OpenAI's clients wait by default.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
/// A shorter run measures only its start. A scenario lasts at least so long, and so many times a lone request's time.
const MIN_SPAN: Duration = Duration::from_secs(30);
const MIN_SPAN_IN_REQUESTS: u32 = 30;
/// One that would need more requests for that is drawn again.
const MAX_REQUESTS: u32 = 5000;

impl Scenario {
    pub fn draw(seed: u64) -> Self {
        let mut dice = Dice(Rng::with_seed(mix(0, seed)));
        loop {
            let scenario = Self::of_any_size(&mut dice, seed);
            if scenario.traffic.requests <= MAX_REQUESTS {
                return scenario;
            }
        }
    }

    fn of_any_size(dice: &mut Dice, seed: u64) -> Self {
        let mut traffic = if seed.is_multiple_of(AGENTS_EVERY) { dice.agents() } else { dice.traffic() };
        let longest = traffic.system_tokens
            + (f64::from(traffic.prompt_tokens + traffic.turns * (traffic.output_tokens + 100)) * traffic.spread)
                as u32;
        let servers = dice.pool(longest);

        let measures: Vec<_> = servers.chunk_by(|a, b| a == b).map(|alike| measure(alike, &traffic, seed)).collect();
        let capacity: f64 = measures.iter().map(|measure| measure.requests_per_second).sum();
        if servers[0].model > 0 {
            traffic.second_model = (measures[0].requests_per_second / capacity * dice.between(0.5..=2.0)).min(0.95);
        }
        let alone = measures.iter().map(|measure| measure.alone).min().unwrap_or_default();
        traffic.rate = capacity * (LOADS.start() + dice.0.f64() * (LOADS.end() - LOADS.start()));
        let needed = MIN_SPAN.max(alone * MIN_SPAN_IN_REQUESTS).as_secs_f64() * traffic.rate;
        traffic.requests = traffic.requests.max(needed.ceil() as u32);
        traffic.pause = alone.mul_f64(dice.between(0.1..=10.0));

        let impatient = dice.chance(0.3).then(|| alone.mul_f64(dice.between(5.0..=100.0)).max(Duration::from_secs(1)));
        let habits = Habits {
            timeout: Some(impatient.unwrap_or(DEFAULT_TIMEOUT.max(alone * 100))),
            retries: dice.one_of([0, 2]),
            poison: if dice.chance(0.1) { dice.between(0.01..=0.5) } else { 0.0 },
        };
        let span = traffic.span() + (alone + traffic.pause) * (traffic.turns - 1);
        let changes = dice.changes(servers.len(), span);
        let replicas = if dice.chance(0.2) { dice.one_of([2, 3]) } else { 1 };
        let shared_store = replicas == 1 || dice.chance(0.7);
        let usual = Setup::new(usher_picker::Policy::Usher, 0, seed);
        // From targets that nothing can meet to those that nothing misses. Other draws do not depend on these.
        let mut dice = Dice(Rng::with_seed(mix(1, seed)));
        let [ttft, whole] = [(); 2].map(|()| alone.mul_f64(dice.between(0.3..=30.0)));
        let slo = Slo { ttft, ttft_per_1k: Duration::ZERO, tpot: whole / traffic.output_tokens };
        Self { slo, setup: Setup { servers, changes, habits, replicas, shared_store, ..usual }, traffic }
    }
}

pub(super) struct Dice(pub Rng);

impl Dice {
    pub fn chance(&mut self, probability: f64) -> bool {
        self.0.f64() < probability
    }

    /// Each factor of two in the range is as likely as any other.
    pub fn between(&mut self, range: RangeInclusive<f64>) -> f64 {
        range.start() * (range.end() / range.start()).powf(self.0.f64())
    }

    pub fn one_of<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.0.usize(..N)]
    }

    pub fn traffic(&mut self) -> Traffic {
        let is_embeddings = self.chance(0.1);
        let burst = self.0.u32(5..=100);
        Traffic {
            requests: self.0.u32(1000..=2000),
            rate: 1.0,
            arrivals: self.one_of([Arrivals::Poisson, Arrivals::Poisson, Arrivals::Bursts(burst), Arrivals::Surge]),
            prompt_tokens: self.between(50.0..=16_000.0) as u32,
            spread: self.one_of([1.0, 2.0, 4.0]),
            output_tokens: if is_embeddings { 1 } else { self.between(10.0..=500.0) as u32 },
            system_prompts: self.one_of([1, 4, 40]),
            system_tokens: self.one_of([0, 0, 512, 4096]),
            turns: if is_embeddings { 1 } else { self.one_of([1, 1, 5, 30]) },
            pause: Duration::ZERO,
            oversized: if self.chance(0.1) { self.between(0.002..=0.05) } else { 0.0 },
            non_streamed: if is_embeddings { 1.0 } else { self.one_of([0.0, 0.0, 0.5, 1.0]) },
            usage: self.chance(0.7),
            urgent: if self.chance(0.15) { self.between(0.05..=0.5) } else { 0.0 },
            second_model: 0.0,
            tenants: if self.chance(0.2) { self.one_of([2, 8]) } else { 1 },
        }
    }

    /// A few long conversations, each of which takes a good part of a cache.
    fn agents(&mut self) -> Traffic {
        Traffic {
            prompt_tokens: self.between(15_000.0..=60_000.0) as u32,
            spread: self.one_of([1.0, 2.0]),
            output_tokens: self.between(50.0..=500.0) as u32,
            system_tokens: self.one_of([4096, 16_384]),
            turns: self.one_of([10, 30, 60]),
            non_streamed: self.one_of([0.0, 0.0, 0.5]),
            ..self.traffic()
        }
    }

    /// Most pools have one kind of server, and the rest two. The second kind may serve a second model.
    fn pool(&mut self, longest: u32) -> Vec<Server> {
        let pods = self.one_of([1, 2, 2, 3, 4, 4, 8, 8, 16]);
        let mut servers = vec![self.server(longest); pods];
        if self.chance(0.4) {
            let others = self.0.usize(..pods);
            servers[..others].fill(Server { model: self.chance(0.25).into(), ..self.server(longest) });
        }
        servers
    }

    fn server(&mut self, longest: u32) -> Server {
        let profiles = Profile::shipped();
        let mut server = Server::from(Hardware::from(&profiles[self.0.usize(..profiles.len())]));
        server.hardware.jitter = self.one_of([0.05, 0.05, 0.2, 0.5]);
        if self.chance(0.7) {
            let speed = self.between(SPEEDS);
            server.hardware.prefill_speed = speed;
            server.hardware.decode_speed = (speed * self.between(0.25..=4.0)).clamp(*SPEEDS.start(), *SPEEDS.end());
        }
        if self.chance(0.3) {
            server.hardware.kv_tokens = (self.between(20_000.0..=2_000_000.0) as u64).max(2 * u64::from(longest));
        }
        if self.chance(0.3) {
            server.limits.slots = self.one_of([1, 4, 8, 32]);
        }
        if self.chance(0.3) {
            server.limits.batch_tokens = self.one_of([512, 2048, 32_768]);
        }
        if self.chance(0.2) {
            server.ranks = self.one_of([2, 4, 8]);
        }
        if self.chance(0.2) {
            server.delay = Duration::from_secs_f64(self.between(0.02..=3.0));
        }
        if self.chance(0.4) {
            server.page = self.page();
        }
        server.limits.context_tokens = longest.next_power_of_two();
        server.limits.prefix_caching = self.chance(0.85);
        server.opens_early = self.chance(0.1);
        server.limits.publishes_events = self.chance(0.3);
        if self.chance(0.1) {
            server.limits.offload_tokens = 4 * server.hardware.kv_tokens;
        }
        server
    }

    fn page(&mut self) -> Page {
        let age = Duration::from_secs_f64(self.between(1.0..=30.0));
        self.one_of([Page::Counts, Page::Absent, Page::Stale(age), Page::Stuck, Page::StuckKv])
    }

    fn fault(&mut self) -> Fault {
        let status = self.one_of([401, 404, 424, 429, 500, 503]);
        let some = Fault::Status { status, share: self.between(0.05..=0.9) };
        let all = Fault::Status { status, share: 1.0 };
        self.one_of([
            some,
            all,
            Fault::ErrorEvent,
            Fault::Reset,
            Fault::Hang,
            Fault::Freeze,
            Fault::Sleep,
            Fault::Crash,
            Fault::Vanish,
        ])
    }

    fn changes(&mut self, pods: usize, span: Duration) -> Vec<Change> {
        let mut changes = Vec::new();
        for _ in 0..self.one_of([0, 0, 1, 1, 2, 3]) {
            let pod = self.0.usize(..pods);
            let at = span.mul_f64(self.0.f64());
            let (kind, undoing) = match self.0.u32(..10) {
                // The first pod stays, so that there is always a pool.
                0 if pod > 0 => (ChangeKind::Join, None),
                1 if pod > 0 => (ChangeKind::Leave, Some(ChangeKind::Join)),
                2 => (ChangeKind::Page(self.page()), Some(ChangeKind::Page(Page::Full))),
                3 => {
                    let factor = self.between(0.1..=10.0);
                    (ChangeKind::Speed(factor), Some(ChangeKind::Speed(factor.recip())))
                }
                _ => (ChangeKind::Break(self.fault()), Some(ChangeKind::Mend)),
            };
            changes.push(Change { at, pod, kind });
            let later = at + span.mul_f64(self.between(0.02..=1.0));
            changes.extend(undoing.filter(|_| self.chance(0.7)).map(|kind| Change { at: later, pod, kind }));
        }
        changes.sort_by_key(|change| change.at);
        changes
    }
}

pub(super) struct Measure {
    pub requests_per_second: f64,
    /// The time of a request on an idle server.
    pub alone: Duration,
}

/// Runs some of the traffic through one engine of servers that are `alike`: a few requests one by one, and then many at once.
pub(super) fn measure(alike: &[Server], traffic: &Traffic, seed: u64) -> Measure {
    const FEW: u32 = 8;
    const MANY: u32 = 256;
    let server = alike[0];
    let workload = Traffic { requests: MANY, oversized: 0.0, ..*traffic }.workload(seed);
    let turns = || workload.clients.iter().flat_map(|client| &client.turns).zip(0..);
    let time = |count: u32, slots| {
        let mut server = server;
        server.limits.slots = slots;
        let Some(mut engine) = server.engines(seed).next() else { return Duration::ZERO };
        for (turn, id) in turns().take(count as usize) {
            let _ = engine.submit(Job { id, prompt: turn.prompt.clone(), output_tokens: turn.output_tokens });
        }
        std::iter::from_fn(|| engine.begin_step().inspect(|_| engine.end_step(|_| ()))).sum::<Duration>() / count
    };
    Measure {
        requests_per_second: alike.len() as f64 * f64::from(server.ranks)
            / time(MANY, server.limits.slots).as_secs_f64(),
        alone: time(FEW, 1) + server.delay,
    }
}
