//! One scenario, and running it.

use std::{collections::BTreeMap, time::Duration};

use super::{traffic::Traffic, trial::Trial};
use crate::{Replay, Setup, replay};

#[derive(Clone, Debug)]
pub struct Scenario {
    pub(super) setup: Setup,
    pub(super) traffic: Traffic,
}

impl Scenario {
    pub fn run(&self) -> Trial {
        let workload = self.traffic.workload(self.setup.seed);
        let Traffic { non_streamed, usage, .. } = self.traffic;
        let [usher, plain] = [false, true].map(|plain| {
            let Replay { samples, turns, .. } =
                replay(&workload, &Setup { plain, non_streamed, usage, ..self.setup.clone() });
            let times = turns.into_iter().zip(samples.iter().map(|sample| sample.response().map(|it| it.end)));
            times.collect::<BTreeMap<_, _>>().into_values().collect::<Vec<Option<Duration>>>()
        });
        Trial::new(&usher, &plain)
    }
}
