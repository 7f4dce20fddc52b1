//! What each part of the default policy is worth: the figures that it serves, without it.

use std::{ops::Range, time::Duration};

use fastrand::Rng;
use rayon::prelude::*;
use usher_picker::{Mechanism, Policy};
use usher_sim::{
    Change, ChangeKind, Replay, Sample, Setup, Summary, Workload,
    engine::Hardware,
    geometric_mean,
    harm::{Contest, Harm, Search},
    quantile, replay,
};

use crate::{
    AZURE, CHAT, Options, PODS,
    engines::{self, Cell},
};

/// A dense model with a large cache and with a small one, and a mixture of experts.
const PROFILES: [&str; 3] = ["llama-8b-h100", "llama-8b-l40s", "qwen3-30b-a3b-h200"];
const SCENARIOS: Range<u64> = 50_001..50_401;

type Figure = (&'static str, fn(&Replay) -> f64);

/// The first of [`engines::cells`]' kinds of traffic, each with the figures that are taken of it.
const BUSY: [&[Figure]; 2] = [&[("Chat", e2e), ("Its TTFT", ttft), ("Its error", error)], &[("Agents", e2e)]];

struct Case {
    trace: &'static str,
    load: f64,
    vary: fn(&mut Setup),
    /// The share of clients that have a high priority.
    urgent: f64,
    figures: &'static [Figure],
}

const USUAL: Case = Case { trace: CHAT, load: 1.0, vary: |_| (), urgent: 0.0, figures: &[] };
const CASES: [Case; 5] = [
    Case { trace: "multi-turn", load: 300.0, figures: &[("Multi-turn", e2e)], ..USUAL },
    Case { trace: "agents", load: 24.0, vary: without_store, figures: &[("No store", e2e)], ..USUAL },
    Case { load: 2.0, vary: half_slow, figures: &[("Mixed pool", e2e)], ..USUAL },
    Case { load: 7.4, urgent: 0.1, figures: &[("Priority", urgent_p99)], ..USUAL },
    Case {
        trace: AZURE,
        load: 12.0,
        vary: few_slots,
        urgent: 0.1,
        figures: &[("Few slots", urgent_p99), ("Its p99", p99)],
    },
];

/// Prints a table in Markdown. Each figure but the last is a ratio to that of the whole policy.
pub fn each_part(options: &Options) {
    if !options.rows.iter().any(|row| row == "ablation") {
        return;
    }
    let mut cells = engines::cells(options);
    cells.retain(|cell| PROFILES.contains(&&*cell.profile.name));
    let figures = BUSY.into_iter().chain(CASES.iter().map(|case| case.figures)).flatten();
    let names: Vec<_> = figures.map(|&(name, _)| name).chain(["Scenarios", "Failed", "Harmed"]).collect();
    println!("| Without | {} |\n|---|{}", names.join(" | "), "---|".repeat(names.len()));
    let mut whole = None;
    for without in std::iter::once(None).chain(Mechanism::ALL.map(Some)) {
        let search = Search::run(SCENARIOS, Contest { without, ..Contest::USUAL });
        let mut row = measure(options, &cells, without);
        row.extend([search.mean_ratio, search.failed]);
        print!("| {} |", without.map_or("nothing".into(), |part| part.to_string()));
        let whole = whole.get_or_insert_with(|| row.clone());
        row.iter().zip(whole).for_each(|(figure, whole)| print!(" {:.2} |", figure / *whole));
        println!(" {:.1}% |", 100.0 * search.share(Harm::Some));
    }
}

/// The columns up to the scenarios', each as a geometric mean of its runs.
fn measure(options: &Options, cells: &[Cell], without: Option<Mechanism>) -> Vec<f64> {
    let seeds = || (1..options.seeds + 1).into_par_iter();
    let means = |figures: &[Figure], runs: Vec<Replay>| -> Vec<_> {
        figures.iter().map(|(_, figure)| geometric_mean(runs.iter().map(figure))).collect()
    };
    let busy = BUSY.par_iter().zip(cells.par_chunks(PROFILES.len())).flat_map(|(figures, cells)| {
        let runs = cells.par_iter().flat_map(|cell| seeds().map(move |seed| cell.run(Policy::Usher, without, seed)));
        means(figures, runs.collect())
    });
    let of_case = |case: &Case| means(case.figures, seeds().map(|seed| case.run(options, without, seed)).collect());
    busy.chain(CASES.par_iter().flat_map(of_case)).collect()
}

impl Case {
    fn run(&self, options: &Options, without: Option<Mechanism>, seed: u64) -> Replay {
        let mut setup = Setup::new(Policy::Usher, PODS, seed);
        setup.picker.without = without;
        (self.vary)(&mut setup);
        let mut workload = Workload::new(options.trace(self.trace), self.load, PODS, seed);
        let mut rng = Rng::with_seed(seed);
        workload.clients.iter_mut().for_each(|client| client.priority = (rng.f64() < self.urgent).into());
        replay(&workload, &setup)
    }
}

fn without_store(setup: &mut Setup) {
    setup.replicas = 3;
    setup.shared_store = false;
}

fn half_slow(setup: &mut Setup) {
    setup.servers[..PODS / 2].fill(Hardware { prefill_speed: 0.4, decode_speed: 0.4, ..Hardware::default() }.into());
}

/// Half of the pods join late, one by one, when a long queue has formed.
fn few_slots(setup: &mut Setup) {
    setup.servers.iter_mut().for_each(|server| server.limits.slots = 16);
    let join = |pod| Change { at: Duration::from_secs(30) * pod as u32, pod, kind: ChangeKind::Join };
    setup.changes = (PODS / 2..PODS).map(join).collect();
}

fn summary(samples: &[Sample]) -> Summary {
    Summary::of(samples, &Default::default())
}

fn e2e(replay: &Replay) -> f64 {
    summary(&replay.samples).e2e_mean_ms
}

fn ttft(replay: &Replay) -> f64 {
    summary(&replay.samples).ttft_mean_ms
}

fn p99(replay: &Replay) -> f64 {
    summary(&replay.samples).ttft_p99_ms
}

fn urgent_p99(replay: &Replay) -> f64 {
    summary(&replay.samples.iter().copied().filter(|sample| sample.priority > 0).collect::<Vec<_>>()).ttft_p99_ms
}

/// The median error of the predicted first tokens.
fn error(replay: &Replay) -> f64 {
    quantile(&mut replay.errors.iter().map(|(_, error)| error.first_token.abs()).collect::<Vec<_>>(), 0.5)
}
