//! One scenario, and running it.

use std::{collections::BTreeMap, ops::RangeInclusive};

use usher_picker::{Mechanism, Slo, WhenLate};

use super::{traffic::Traffic, trial::Trial};
use crate::{Balancer, Replay, Sample, Setup, Workload, content::mix, replay};

/// The runs that judge a scenario. They leave out run 0, which chose it for being bad.
const REPEATS: RangeInclusive<u64> = 1..=4;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub(super) setup: Setup,
    pub(super) traffic: Traffic,
    /// For a contest with targets.
    pub(super) slo: Slo,
}

/// A balancer, and the one that it is set against. The two never make the same random choices.
#[derive(Clone, Copy, Debug)]
pub struct Contest {
    pub balancers: [Balancer; 2],
    pub without: Option<Mechanism>,
    /// Whether the requests have targets, and wait if they are late.
    pub has_targets: bool,
}

impl Contest {
    pub const USUAL: Self =
        Self { balancers: [Balancer::Usher, Balancer::LeastRequest], without: None, has_targets: false };
    pub const WITH_TARGETS: Self = Self { has_targets: true, ..Self::USUAL };
    pub const CAREFUL: Self = Self { balancers: [Balancer::Usher, Balancer::OutlierDetection], ..Self::USUAL };
    /// Whatever this finds is chance.
    pub const CONTROL: Self = Self { balancers: [Balancer::LeastRequest; 2], ..Self::USUAL };
}

impl Scenario {
    pub fn screen(&self, contest: Contest) -> Trial {
        self.run(contest, 0)
    }

    pub fn judge(&self, contest: Contest) -> Trial {
        REPEATS.map(|repeat| self.run(contest, repeat)).sum()
    }

    fn run(&self, contest: Contest, repeat: u64) -> Trial {
        let seed = mix(self.setup.seed, repeat);
        let workload = self.traffic.workload(seed);
        let [own, rival] = [0, 1].map(|side| {
            let Traffic { non_streamed, usage, .. } = self.traffic;
            let mut setup =
                Setup { balancer: contest.balancers[side], non_streamed, usage, seed, ..self.setup.clone() };
            (setup.picker.seed, setup.picker.without) = (side as u64, contest.without);
            setup.targets = contest.has_targets.then_some((self.slo, WhenLate::Wait));
            samples(&workload, &setup)
        });
        let on_time =
            |samples: &[Sample]| samples.iter().filter(|it| contest.has_targets && it.meets(&self.slo)).count();
        let times = |samples: &[Sample]| Vec::from_iter(samples.iter().map(|it| Some(it.response()?.end)));
        Trial { on_time: [on_time(&own), on_time(&rival)], ..Trial::new(&times(&own), &times(&rival)) }
    }
}

/// In the order of the workload.
fn samples(workload: &Workload, setup: &Setup) -> Vec<Sample> {
    let Replay { samples, turns, .. } = replay(workload, setup);
    turns.into_iter().zip(samples).collect::<BTreeMap<_, _>>().into_values().collect()
}
