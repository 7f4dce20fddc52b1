//! The default policy against the best of the others on every engine profile, and how well it predicts there.

use std::{ops::Range, time::Duration};

use rayon::prelude::*;
use usher_picker::{Mechanism, Policy};
use usher_sim::{
    Replay, Setup, Slo, Summary, Trace, Workload,
    engine::{Batch, Hardware, Profile},
    geometric_mean, quantile, replay,
};

use crate::{CHAT, Options, PODS, REAL_PAUSES, mark, peers};

/// Predictions are judged from this time on.
const WARM_UP: Duration = Duration::from_secs(60);

struct Traffic {
    name: &'static str,
    trace: &'static str,
    /// Its load is this multiple of the most that any other rule carries of that trace.
    load: (f64, &'static str),
    /// The highest ratio of mean end-to-end times that is allowed.
    target: f64,
}

const BUSY: f64 = 0.95;
const LIGHT: f64 = 1.02;
const TRAFFIC: [Traffic; 6] = [
    Traffic { name: "busy chat", trace: CHAT, load: (1.0, CHAT), target: BUSY },
    Traffic { name: "busy agents", trace: "agents", load: (1.25, "agents"), target: BUSY },
    Traffic { name: "busy, real pauses", trace: REAL_PAUSES, load: (3.0, "agents"), target: BUSY },
    Traffic { name: "light chat", trace: CHAT, load: (0.6, CHAT), target: LIGHT },
    Traffic { name: "light agents", trace: "agents", load: (0.6, "agents"), target: LIGHT },
    Traffic { name: "light, real pauses", trace: REAL_PAUSES, load: (1.0, "agents"), target: LIGHT },
];

/// One kind of traffic on one profile.
pub struct Cell<'a> {
    traffic: &'static Traffic,
    pub profile: &'static Profile,
    trace: &'a Trace,
    load: f64,
}

/// By traffic, and then by profile.
pub fn cells(options: &Options) -> Vec<Cell<'_>> {
    let profiles = Profile::shipped();
    let capacities = [CHAT, "agents"]
        .map(|name| (name, profiles.par_iter().map(|profile| capacity(options, name, profile)).collect::<Vec<_>>()));
    let of_traffic = |traffic: &'static Traffic| {
        let (_, capacities) = capacities.iter().find(|(name, _)| *name == traffic.load.1).unwrap();
        let trace = options.trace(traffic.trace);
        let loads = capacities.iter().map(|capacity| capacity * traffic.load.0);
        profiles.iter().zip(loads).map(move |(profile, load)| Cell { traffic, profile, trace, load })
    };
    TRAFFIC.iter().flat_map(of_traffic).collect()
}

impl Cell<'_> {
    pub fn run(&self, policy: Policy, without: Option<Mechanism>, seed: u64) -> Replay {
        run(self.trace, self.load, self.profile, policy, without, seed)
    }

    /// The mean end-to-end time of the other rule that does best.
    fn best_peer(&self, options: &Options, seed: u64) -> f64 {
        let key = format!("{}-{}-{:.2}-{seed}", self.traffic.name, self.profile.name, self.load);
        options.cached(&key, || peers().map(|policy| e2e(&self.run(policy, None, seed))).fold(f64::MAX, f64::min))
    }
}

fn e2e(replay: &Replay) -> f64 {
    Summary::of(&replay.samples, &Slo::default()).e2e_mean_ms
}

fn run(
    trace: &Trace,
    load: f64,
    profile: &'static Profile,
    policy: Policy,
    without: Option<Mechanism>,
    seed: u64,
) -> Replay {
    let mut setup = Setup { servers: vec![Hardware::from(profile).into(); PODS], ..Setup::new(policy, PODS, seed) };
    setup.picker.without = without;
    replay(&Workload::new(trace, load, PODS, seed), &setup)
}

/// A profile that is slower than the reference has an objective that is wider in proportion.
pub fn slo(profile: &'static Profile) -> Slo {
    let slowness = |prefill, decode| {
        let [own, usual] = [profile, Profile::reference()].map(|it| Hardware::from(it).step_ms(prefill, decode));
        (own / usual).max(1.0)
    };
    let prefill = slowness(Batch { size: 8192, context: 0 }, Batch::default());
    let decode = slowness(Batch::default(), Batch { size: 16, context: 16 * 8192 });
    let Slo { ttft, ttft_per_1k, tpot } = Slo::default();
    Slo { ttft: ttft.mul_f64(prefill), ttft_per_1k: ttft_per_1k.mul_f64(prefill), tpot: tpot.mul_f64(decode) }
}

/// The highest load of the trace with this `name` at which some other rule has nine requests in ten on time.
pub fn capacity(options: &Options, name: &str, profile: &'static Profile) -> f64 {
    let trace = options.trace(name);
    // To save time only these are tried, which follow caches the most closely.
    let is_carried = |load| {
        [Policy::Lmetric, Policy::Sglang, Policy::LlmD, Policy::Epp].into_iter().any(|policy| {
            Summary::of(&run(trace, load, profile, policy, None, 1).samples, &slo(profile)).slo_ratio >= 0.9
        })
    };
    let loads = if matches!(trace, Trace::Arrivals(_)) { 0.4..12.0 } else { 6.0..400.0 };
    options.cached(&format!("{name}-{}", profile.name), || highest(loads, is_carried))
}

/// The highest of some loads that `is_carried`, to within 3%.
pub fn highest(Range { start: mut low, end: mut high }: Range<f64>, is_carried: impl Fn(f64) -> bool) -> f64 {
    while high > low * 1.03 {
        let middle = (low * high).sqrt();
        if is_carried(middle) { low = middle } else { high = middle }
    }
    low
}

pub fn against_peers(options: &Options) {
    if !options.wants("engines", "engines") {
        return;
    }
    let cells = cells(options);
    let measure = |cell: &Cell| {
        options.average(|seed| {
            let replay = cell.run(Policy::Usher, None, seed);
            let errors = || replay.errors.iter().filter(|(at, _)| *at >= WARM_UP).map(|(_, error)| error);
            let mut first: Vec<_> = errors().map(|error| error.first_token.abs()).collect();
            let mut later: Vec<_> = errors().filter_map(|error| error.per_token.map(f64::abs)).collect();
            let [median, p90] = [0.5, 0.9].map(|share| quantile(&mut first, share));
            [e2e(&replay) / cell.best_peer(options, seed), median, p90, quantile(&mut later, 0.5)]
        })
    };
    let figures: Vec<_> = cells.par_iter().with_max_len(1).map(measure).collect();
    for (Cell { traffic, profile, load, .. }, [ratio, median, p90, per_token]) in cells.iter().zip(&figures) {
        print!(
            "{:<19}{:<23} load {load:6.2}  e2e {ratio:.3} {}",
            traffic.name,
            profile.name,
            mark(*ratio <= traffic.target)
        );
        print!(
            " error of first tokens: median {median:.3} {} p90 {p90:.3} {}",
            mark(*median <= 0.15),
            mark(*p90 <= 0.4)
        );
        println!(" of later ones: median {per_token:.3}");
    }
    let busy = cells.iter().zip(&figures).filter(|(cell, _)| cell.traffic.target == BUSY);
    let mean = geometric_mean(busy.map(|(_, [ratio, ..])| *ratio));
    println!("geometric mean of the busy rows: e2e {mean:.3} {}", mark(mean <= 0.88));
}
