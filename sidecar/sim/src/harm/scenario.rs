//! One scenario, and running it.

use std::{collections::BTreeMap, time::Duration};

use usher_picker::Policy;

use super::{traffic::Traffic, trial::Trial};
use crate::{
    Setup,
    replay::{World, replay_in},
};

#[derive(Clone, Debug)]
pub struct Scenario {
    pub(super) seed: u64,
    pub(super) world: World,
    pub(super) traffic: Traffic,
}

impl Scenario {
    pub fn run(&self) -> Trial {
        let workload = self.traffic.workload(self.seed);
        let (non_streamed, usage) = (self.traffic.non_streamed, self.traffic.usage);
        let setup = Setup { non_streamed, usage, ..Setup::new(Policy::Usher, self.world.servers.len(), self.seed) };
        let [usher, plain] = [false, true].map(|plain| {
            let calls = replay_in(&World { plain, ..self.world.clone() }, &workload, &setup, || ());
            let times = calls.iter().map(|call| ((call.client, call.turn), call.sample.response().map(|it| it.end)));
            times.collect::<BTreeMap<_, _>>().into_values().collect::<Vec<Option<Duration>>>()
        });
        Trial::new(&usher, &plain)
    }
}
