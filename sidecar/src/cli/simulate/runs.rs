//! Carries out runs on every core, and shows their progress.

use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;
use usher_picker::{Policy, WhenLate};
use usher_sim::{Slo, Summary, Trace, Workload, replay};

use super::{notes::say, pool, row::Row};

/// What differs between the runs of one command.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub policy: Policy,
    pub pods: u16,
    pub prefill_pods: Option<u16>,
    pub load: f64,
    /// Set if the policy is given the SLO as its targets.
    pub when_late: Option<WhenLate>,
}

/// What they have in common.
pub struct Runner<'a> {
    pub trace: &'a Trace,
    pub pool: &'a pool::Args,
    pub slo: Slo,
    pub seed: u64,
}

impl Runner<'_> {
    pub fn replay(&self, Run { policy, pods, prefill_pods, load, when_late }: Run) -> Row {
        let workload = Workload::new(self.trace, load, pods.into(), self.seed);
        let mut setup = self.pool.setup(policy, pods, prefill_pods, self.seed);
        setup.targets = when_late.map(|when_late| (self.slo, when_late));
        let usher_sim::Replay { samples, delays, .. } = replay(&workload, &setup);
        let (has_targets, summary) = (when_late.is_some() && policy == Policy::Usher, Summary::of(&samples, &self.slo));
        Row { policy: policy.to_string(), has_targets, load, pods, prefill_pods, summary, delays }
    }
}

/// Gives a row for each run, in their order.
pub fn in_parallel<R: Copy + Sync>(runs: &[R], carry_out: impl Fn(R) -> Row + Sync) -> anyhow::Result<Vec<Row>> {
    let style = ProgressStyle::with_template("{wide_bar} {pos} of {len}, {eta} left")?;
    let bar = ProgressBar::new(runs.len() as u64).with_style(style);
    bar.tick();
    let report = |Row { policy, load, pods, .. }: &Row| {
        bar.inc(1);
        if bar.is_hidden() {
            say(format_args!("{} of {}: {policy} at load {load} on {pods} pods", bar.position(), runs.len()));
        }
    };
    let rows = runs.par_iter().with_max_len(1).map(|&run| carry_out(run)).inspect(report).collect();
    bar.finish_and_clear();
    Ok(rows)
}
