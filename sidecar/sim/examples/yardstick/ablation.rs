//! What each part of the default policy is worth: the busy rows and the search for harm, without it.

use std::ops::Range;

use rayon::prelude::*;
use usher_picker::{Mechanism, Policy};
use usher_sim::{
    Setup, Slo, Summary, Workload, geometric_mean,
    harm::{Contest, Harm, Search},
    replay,
};

use crate::{
    Options, PODS,
    engines::{self, Cell},
};

/// A dense model with a large cache and with a small one, and a mixture of experts.
const PROFILES: [&str; 3] = ["llama-8b-h100", "llama-8b-l40s", "qwen3-30b-a3b-h200"];
/// A trace, a load, and a number of gateways that share no store.
const OTHER_ROWS: [(&str, f64, usize); 2] = [("multi-turn", 300.0, 1), ("agents", 24.0, 3)];
const SCENARIOS: Range<u64> = 50_001..50_401;

/// Prints a table in Markdown. Each time is a ratio to that of the whole policy.
pub fn each_part(options: &Options) {
    if !options.rows.iter().any(|row| row == "ablation") {
        return;
    }
    let mut cells = engines::cells(options);
    cells.retain(|cell| cell.traffic.is_busy() && PROFILES.contains(&&*cell.profile.name));
    println!("| Without | Chat | Its TTFT | Agents | Real pauses | Multi-turn | No store | Scenarios | Harmed |");
    println!("|---|---|---|---|---|---|---|---|---|");
    let mut whole = None;
    for without in std::iter::once(None).chain(Mechanism::ALL.map(Some)) {
        let search = Search::run(SCENARIOS, Contest { without, ..Contest::USUAL });
        let mut times = times(options, &cells, without);
        times.push(search.mean_ratio);
        print!("| {} |", without.map_or("nothing".into(), |part| part.to_string()));
        let whole = whole.get_or_insert_with(|| times.clone());
        times.iter().zip(whole).for_each(|(time, whole)| print!(" {:.2} |", time / *whole));
        println!(" {:.1}% |", 100.0 * search.share(Harm::Some));
    }
}

/// For the columns up to the scenarios'.
fn times(options: &Options, cells: &[Cell], without: Option<Mechanism>) -> Vec<f64> {
    let figures = |summary: Summary| [summary.e2e_mean_ms, summary.ttft_mean_ms];
    let of_cell = |cell: &Cell| {
        options.average(|seed| figures(Summary::of(&cell.run(Policy::Usher, without, seed).samples, &Slo::default())))
    };
    let of_other = |&(trace, load, replicas): &(&str, f64, usize)| {
        let [e2e, _] = options.average(|seed| {
            let mut setup = Setup { replicas, shared_store: false, ..Setup::new(Policy::Usher, PODS, seed) };
            setup.picker.without = without;
            let workload = Workload::new(options.trace(trace), load, PODS, seed);
            figures(Summary::of(&replay(&workload, &setup).samples, &Slo::default()))
        });
        e2e
    };
    let by_cell: Vec<_> = cells.par_iter().with_max_len(1).map(of_cell).collect();
    let column = |(traffic, figure): (usize, usize)| {
        geometric_mean(by_cell[traffic * PROFILES.len()..][..PROFILES.len()].iter().map(|figures| figures[figure]))
    };
    let mut times = Vec::from([(0, 0), (0, 1), (1, 0), (2, 0)].map(column));
    times.par_extend(OTHER_ROWS.par_iter().map(of_other));
    times
}
