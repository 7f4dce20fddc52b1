//! `--find`: the edge between the runs that meet the SLO and those that do not.

use usher_sim::Trace;

use super::{
    numbers::{LOADS, MAX_PODS},
    row::Row,
    runs::{Run, Runner},
};

/// A load is found to within this share.
const PRECISION: f64 = 0.01;
/// If half the pressure on a pool shortens its responses by less than this share, pressure is not what is wrong.
const LEAST_RELIEF: f64 = 0.02;
/// Unless it brings this share of all requests within the SLO. Long responses hide a change in their first tokens.
const LEAST_GAIN: f64 = 0.005;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Goal {
    /// The most load that the pool carries
    MaxLoad,
    /// The fewest pods that carry the load
    MinPods,
}

impl Goal {
    /// Searches outwards from `start`, for the hardest run in which this `share` of requests meets the SLO. If none does,
    /// the row is that of the easiest that was worth trying.
    pub fn find(self, runner: &Runner, start: Run, share: f64) -> Row {
        let axis = Axis::new(self, runner.trace, start);
        let replay = |value| (value, runner.replay(self.with(start, value)));
        let passes = |(_, row): &(f64, Row)| row.meets(share);

        let mut last = replay(axis.start);
        let (mut good, mut bad) = loop {
            let value = axis.round(last.0 * if passes(&last) { axis.harder } else { axis.harder.recip() });
            if value == last.0 {
                return last.1;
            }
            let next = replay(value);
            match (passes(&last), passes(&next)) {
                (true, false) => break (last, next.0),
                (false, true) => break (next, last.0),
                (false, false) if !is_relief(&last.1, &next.1) => return next.1,
                _ => last = next,
            }
        };
        loop {
            let value = axis.round((good.0 * bad).sqrt());
            if value == good.0 || value == bad || (!axis.is_whole && (bad / good.0 - 1.0).abs() <= PRECISION) {
                return good.1;
            }
            let middle = replay(value);
            if passes(&middle) { good = middle } else { bad = value }
        }
    }

    fn with(self, run: Run, value: f64) -> Run {
        match self {
            Self::MaxLoad => Run { load: value, ..run },
            Self::MinPods => Run { pods: value as u16, ..run },
        }
    }
}

fn is_relief(harder: &Row, easier: &Row) -> bool {
    let harder = &harder.summary;
    let easier = &easier.summary;
    harder.refused > 0
        || easier.e2e_mean_ms < harder.e2e_mean_ms * (1.0 - LEAST_RELIEF)
        || easier.slo_ratio > harder.slo_ratio + LEAST_GAIN
}

/// The values that a search may try.
struct Axis {
    start: f64,
    limits: (f64, f64),
    is_whole: bool,
    /// The factor that doubles the pressure on each pod.
    harder: f64,
}

impl Axis {
    fn new(goal: Goal, trace: &Trace, run: Run) -> Self {
        let pods = f64::from(run.pods);
        let loads = Self { start: pods, limits: LOADS.into_inner(), is_whole: false, harder: 2.0 };
        match (goal, trace) {
            (Goal::MinPods, _) => {
                let fewest = f64::from(run.prefill_pods.unwrap_or(0)) + 1.0;
                Self { start: pods.max(fewest), limits: (fewest, MAX_PODS.into()), is_whole: true, harder: 0.5 }
            }
            (Goal::MaxLoad, Trace::Arrivals(_)) => Self { start: 1.0, ..loads },
            (Goal::MaxLoad, Trace::SharedPrefix) => loads,
            (Goal::MaxLoad, _) => Self { limits: (1.0, *LOADS.end()), is_whole: true, ..loads },
        }
    }

    /// To a whole number, or to three digits, so that a result can be typed in again.
    fn round(&self, value: f64) -> f64 {
        let scale = if self.is_whole { 1.0 } else { 10_f64.powi(2 - value.log10().floor() as i32) };
        ((value * scale).round() / scale).clamp(self.limits.0, self.limits.1)
    }
}
