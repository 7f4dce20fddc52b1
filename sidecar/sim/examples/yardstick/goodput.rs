//! How many requests are on time past a pool's capacity: the highest load at which usher without targets has nine in ten.

use std::time::Duration;

use rayon::prelude::*;
use usher_picker::{Policy, WhenLate};
use usher_sim::{
    Sample, Setup, Slo, Summary, Workload,
    engine::{Hardware, Profile},
    replay,
};

use crate::{CHAT, Options, PODS, engines, mark, peers};

/// The load beside a surge, as a share of capacity.
const BEFORE_SURGE: f64 = 0.7;
const LONG_PROMPT: u32 = 32_000;

/// One profile with one trace. Loads are multiples of its capacity.
#[derive(Clone, Copy)]
struct Bench<'a> {
    options: &'a Options,
    name: &'a str,
    profile: &'static Profile,
    slo: Slo,
    capacity: f64,
    seed: u64,
}

pub fn past_capacity(options: &Options) {
    let profiles =
        Profile::shipped().iter().filter(|profile| options.wants("goodput", &format!("goodput-{}", profile.name)));
    let measure = |profile| {
        let [chat, agents] = [CHAT, "agents"].map(|name| Bench::new(options, name, profile));
        let of_seed = |seed| {
            let [chat, agents] = [chat, agents].map(|bench| Bench { seed, ..bench });
            [chat.refusing(), chat.against_peers(), chat.waiting(), chat.light(), agents.agents(), chat.hindered()]
                .concat()
        };
        let runs: Vec<_> = (1..=options.seeds).map(of_seed).collect();
        let figure = |at: usize| {
            let Figure { name, least, .. } = runs[0][at];
            let value = runs.iter().map(|run| run[at].value).sum::<f64>() / runs.len() as f64;
            format!("    {name:<48} {value:8.3} {}", mark(value >= least))
        };
        let figures: Vec<_> = (0..runs[0].len()).map(figure).collect();
        println!(
            "{}: capacity {:.2}, agents {:.0}\n{}",
            profile.name,
            chat.capacity,
            agents.capacity,
            figures.join("\n")
        );
    };
    profiles.par_bridge().for_each(measure);
}

#[derive(Clone, Copy)]
struct Figure {
    name: &'static str,
    value: f64,
    least: f64,
}

fn figures<const N: usize>(all: [(&'static str, f64, f64); N]) -> Vec<Figure> {
    all.map(|(name, value, least)| Figure { name, value, least }).into()
}

impl<'a> Bench<'a> {
    fn new(options: &'a Options, name: &'a str, profile: &'static Profile) -> Self {
        let unit = Self { options, name, profile, slo: engines::slo(profile), capacity: 1.0, seed: 1 };
        let is_carried = |load| unit.summary(&unit.run(load, Policy::Usher, |_| ())).slo_ratio >= 0.9;
        let near = engines::capacity(options, name, profile);
        Self { capacity: engines::highest(0.9 * near..2.0 * near, is_carried), ..unit }
    }

    fn refusing(&self) -> Vec<Figure> {
        let [some, twice] = [1.25, 2.0].map(|load| self.with(load, WhenLate::Refuse, |_| ()));
        let served = |sample: &Sample| sample.response().is_some();
        figures([
            ("1.25: on time", self.share(&some, |_| true), 0.94),
            ("1.25: of those served", self.share(&some, served), 0.98),
            ("1.25: of long prompts", self.share(&some, |sample| sample.prompt_tokens > LONG_PROMPT), 0.5),
            ("2: on time", self.share(&twice, |_| true), 0.85),
            ("2: of those served", self.share(&twice, served), 0.98),
        ])
    }

    fn against_peers(&self) -> Vec<Figure> {
        let own = self.summary(&self.with(2.0, WhenLate::Refuse, |_| ()));
        let best = |of: &dyn Fn(Policy) -> [f64; 2]| peers().map(of).fold([0.0; 2], most);
        let [plain, _] = best(&|policy| self.peer(2.0, policy, None));
        let [requests, tokens] = best(&|policy| self.with_best_cap(policy));
        figures([
            ("2: the best other rule on time", plain, 0.0),
            ("2: with its best cap", requests, 0.0),
            ("2: requests against that", own.slo_ratio / requests, 1.5),
            ("2: tokens on time", own.slo_tokens, 0.0),
            ("2: tokens against the best cap", own.slo_tokens / tokens, 1.3),
        ])
    }

    /// The cap rises by a quarter at a time, until it has passed the best for both requests and tokens.
    fn with_best_cap(&self, policy: Policy) -> [f64; 2] {
        let mut best = [0.0; 2];
        for cap in std::iter::successors(Some(6 * PODS), |cap| Some(cap * 5 / 4)) {
            let before = std::mem::replace(&mut best, self.peer(2.0, policy, Some(cap)));
            best = most(best, before);
            if best == before {
                break;
            }
        }
        best
    }

    /// The traffic comes at twice the capacity for the fifth tenth of the run.
    fn waiting(&self) -> Vec<Figure> {
        let mut workload = self.workload(BEFORE_SURGE);
        let faster = 2.0 / BEFORE_SURGE;
        let tenth = workload.clients.last().unwrap().turns[0].pause.div_f64(9.0 + faster);
        for at in workload.clients.iter_mut().map(|client| &mut client.turns[0].pause) {
            let in_surge = at.saturating_sub(4 * tenth).min(tenth.mul_f64(faster));
            *at -= in_surge - in_surge.div_f64(faster);
        }
        let setup = Setup { targets: Some((self.slo, WhenLate::Wait)), ..self.setup(Policy::Usher) };
        let summary = self.summary(&replay(&workload, &setup).samples);
        figures([
            ("surge: on time", summary.slo_ratio, 0.85),
            ("surge: refused, negated", -(summary.refused as f64), 0.0),
        ])
    }

    fn light(&self) -> Vec<Figure> {
        let plain = self.run(0.6, Policy::Usher, |_| ());
        let [waiting, refusing] = [WhenLate::Wait, WhenLate::Refuse].map(|rule| self.with(0.6, rule, |_| ()));
        let wronged = refusing.iter().zip(&plain).filter(|(own, plain)| own.was_refused && plain.meets(&self.slo));
        figures([
            (
                "0.6: speed against no targets",
                self.summary(&plain).e2e_mean_ms / self.summary(&waiting).e2e_mean_ms,
                0.98,
            ),
            ("0.6: refused but on time without, negated", -(wronged.count() as f64), 0.0),
        ])
    }

    fn agents(&self) -> Vec<Figure> {
        let own = self.summary(&self.with(1.4, WhenLate::Wait, |_| ())).slo_ratio;
        let [best, _] = peers().map(|policy| self.peer(1.4, policy, None)).fold([0.0; 2], most);
        figures([("agents at 1.4: on time", own, 0.0), ("agents at 1.4: against the best other rule", own / best, 1.5)])
    }

    /// Tokens on time at twice the capacity, as a share of those without the hindrance.
    fn hindered(&self) -> Vec<Figure> {
        let tokens = |bench: &Self, vary: &dyn Fn(&mut Setup)| {
            bench.summary(&bench.with(2.0, WhenLate::Refuse, vary)).slo_tokens
        };
        // To slow down the engines, the traffic and the targets alike is to speed up what the picker first believes.
        let believing = |factor: f64| {
            let Slo { ttft, ttft_per_1k, tpot } = self.slo;
            let [ttft, ttft_per_1k, tpot] = [ttft, ttft_per_1k, tpot].map(|time: Duration| time.mul_f64(factor));
            let slowed = Self { slo: Slo { ttft, ttft_per_1k, tpot }, capacity: self.capacity / factor, ..*self };
            let hardware =
                Hardware { prefill_speed: factor.recip(), decode_speed: factor.recip(), ..self.profile.into() };
            tokens(&slowed, &|setup| setup.servers.fill(hardware.into()))
        };
        let usual = tokens(self, &|_| ());
        figures([
            ("2: tokens if clients retry", tokens(self, &|setup| setup.habits.retries = 2) / usual, 0.95),
            ("2: tokens if believed twice as fast", believing(2.0) / usual, 0.95),
            ("2: tokens if believed twice as slow", believing(0.5) / usual, 0.95),
            ("2: tokens with three replicas", tokens(self, &|setup| setup.replicas = 3) / usual, 0.95),
        ])
    }

    /// The shares of requests and of tokens that are on time.
    fn peer(&self, load: f64, policy: Policy, cap: Option<usize>) -> [f64; 2] {
        let key =
            format!("{}-{}-{:.2}-{policy}-{cap:?}-{}", self.name, self.profile.name, load * self.capacity, self.seed);
        self.options.cached(&key, || {
            let summary = self.summary(&self.run(load, policy, |setup| setup.max_in_flight = cap));
            [summary.slo_ratio, summary.slo_tokens]
        })
    }

    fn with(&self, load: f64, when_late: WhenLate, vary: impl Fn(&mut Setup)) -> Vec<Sample> {
        self.run(load, Policy::Usher, |setup| {
            setup.targets = Some((self.slo, when_late));
            vary(setup);
        })
    }

    fn run(&self, load: f64, policy: Policy, vary: impl Fn(&mut Setup)) -> Vec<Sample> {
        let mut setup = self.setup(policy);
        vary(&mut setup);
        replay(&self.workload(load), &setup).samples
    }

    fn setup(&self, policy: Policy) -> Setup {
        Setup { servers: vec![Hardware::from(self.profile).into(); PODS], ..Setup::new(policy, PODS, self.seed) }
    }

    fn workload(&self, load: f64) -> Workload {
        Workload::new(self.options.trace(self.name), load * self.capacity, PODS, self.seed)
    }

    fn summary(&self, samples: &[Sample]) -> Summary {
        Summary::of(samples, &self.slo)
    }

    /// The share that is on time of the samples that `count`.
    fn share(&self, samples: &[Sample], counts: impl Fn(&Sample) -> bool) -> f64 {
        self.summary(&samples.iter().copied().filter(counts).collect::<Vec<_>>()).slo_ratio
    }
}

fn most(one: [f64; 2], other: [f64; 2]) -> [f64; 2] {
    [0, 1].map(|at| one[at].max(other[at]))
}
