//! Many scenarios, and whether the harm among them is rare enough.

use std::ops::Range;

use rayon::prelude::*;

use super::{Contest, Harm, Scenario, Trial};

/// The share of scenarios that may have each harm, or a worse one.
const CEILINGS: [(Harm, f64); 3] = [(Harm::Some, 0.02), (Harm::Severe, 0.01), (Harm::Intolerable, 0.0)];
const MAX_MEAN_RATIO: f64 = 0.76;

#[derive(Clone, Debug)]
pub struct Search {
    pub scenarios: usize,
    /// How many looked bad in their first run.
    pub suspects: usize,
    /// The geometric mean of the first runs' ratios.
    pub mean_ratio: f64,
    /// The mean share of their requests that failed.
    pub failed: f64,
    /// The seeds of those that were harmed in their repeats, worst first.
    pub harmed: Vec<(u64, Trial)>,
}

impl Search {
    /// Uses every core.
    pub fn run(seeds: Range<u64>, contest: Contest) -> Self {
        let run = |seed| {
            let scenario = Scenario::draw(seed);
            let first = scenario.screen(contest);
            (first, first.is_suspect().then(|| (seed, scenario.judge(contest))))
        };
        let (firsts, judged): (Vec<_>, Vec<_>) = seeds.into_par_iter().map(run).unzip();
        let mut harmed: Vec<_> = judged.into_iter().flatten().collect();
        let suspects = harmed.len();
        harmed.retain(|(_, trial)| trial.harm() > Harm::None);
        harmed.sort_by(|(_, a), (_, b)| b.harm().cmp(&a.harm()).then(b.ratio().total_cmp(&a.ratio())));
        let mean_ratio = crate::geometric_mean(firsts.iter().map(Trial::ratio));
        let failed = crate::stats::mean(firsts.iter().map(|first| first.failed[0] as f64 / first.requests as f64));
        Self { scenarios: firsts.len(), suspects, mean_ratio, failed, harmed }
    }

    /// The share of scenarios with this harm, or a worse one.
    pub fn share(&self, harm: Harm) -> f64 {
        self.harmed.iter().filter(|(_, trial)| trial.harm() >= harm).count() as f64 / self.scenarios as f64
    }

    pub fn passes(&self) -> bool {
        self.mean_ratio <= MAX_MEAN_RATIO && CEILINGS.iter().all(|&(harm, ceiling)| self.share(harm) <= ceiling)
    }
}
