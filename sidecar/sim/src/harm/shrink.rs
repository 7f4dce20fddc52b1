//! Takes out of a scenario all that its harm does not need.

use std::time::Duration;

use super::{
    scenario::{Contest, Scenario},
    traffic::Arrivals,
    trial::Trial,
};
use crate::Server;

const PLAINER_SERVERS: [fn(&mut Server, Server); 12] = [
    |server, usual| server.limits.publishes_events = usual.limits.publishes_events,
    |server, usual| server.limits.offload_tokens = usual.limits.offload_tokens,
    |server, usual| server.page = usual.page,
    |server, usual| server.opens_early = usual.opens_early,
    |server, usual| server.delay = usual.delay,
    |server, usual| server.ranks = usual.ranks,
    |server, usual| server.limits.slots = usual.limits.slots,
    |server, usual| server.limits.batch_tokens = usual.limits.batch_tokens,
    |server, usual| server.limits.prefix_caching = usual.limits.prefix_caching,
    |server, _| server.hardware.kv_tokens = server.hardware.profile.kv_tokens,
    |server, usual| server.hardware.jitter = usual.hardware.jitter,
    |server, _| server.hardware.decode_speed = server.hardware.prefill_speed,
];

const PLAINER_TRAFFIC: [fn(&mut Scenario); 14] = [
    |scenario| scenario.setup.habits.poison = 0.0,
    |scenario| scenario.setup.habits.retries = 0,
    |scenario| scenario.setup.habits.timeout = scenario.setup.habits.timeout.max(Some(Duration::from_secs(600))),
    |scenario| scenario.traffic.oversized = 0.0,
    |scenario| scenario.traffic.arrivals = Arrivals::Poisson,
    |scenario| scenario.traffic.turns = 1,
    |scenario| scenario.traffic.system_tokens = 0,
    |scenario| scenario.traffic.spread = 1.0,
    |scenario| scenario.traffic.non_streamed = 0.0,
    |scenario| scenario.traffic.usage = true,
    |scenario| scenario.traffic.urgent = 0.0,
    |scenario| scenario.traffic.tenants = 1,
    |scenario| scenario.setup.shared_store |= scenario.setup.replicas > 1,
    |scenario| scenario.setup.replicas = 1,
];

impl Scenario {
    /// The simplest scenario found whose harm is as grave, and its trial.
    pub fn shrink(&self, contest: Contest) -> (Self, Trial) {
        let mut best = (self.clone(), self.judge(contest));
        let least = best.1.harm();
        let is_harmful =
            |it: Self| Some(it.judge(contest)).filter(|trial| trial.harm() >= least).map(|trial| (it, trial));
        while let Some(simpler) = best.0.simpler().into_iter().find_map(is_harmful) {
            best = simpler;
        }
        best
    }

    fn simpler(&self) -> Vec<Self> {
        let edited = |edit: &dyn Fn(&mut Self)| {
            let mut scenario = self.clone();
            edit(&mut scenario);
            scenario
        };
        let changes = (0..self.setup.changes.len()).map(|index| edited(&|it| _ = it.setup.changes.remove(index)));
        let servers = PLAINER_SERVERS.map(|plainer| {
            edited(&|it| it.setup.servers.iter_mut().for_each(|server| plainer(server, Server::default())))
        });
        let traffic = PLAINER_TRAFFIC.map(|plainer| edited(&plainer));
        let all = changes.chain(servers).chain(traffic).chain([edited(&Self::halve_pool)]);
        all.filter(|other| (&other.setup, &other.traffic) != (&self.setup, &self.traffic)).collect()
    }

    /// Keeps every other pod, with half of the traffic.
    fn halve_pool(&mut self) {
        if self.setup.servers.len() > 2 {
            self.setup.servers = self.setup.servers.iter().copied().step_by(2).collect();
            self.setup.changes.iter_mut().for_each(|change| change.pod /= 2);
            self.traffic.rate /= 2.0;
            self.traffic.requests /= 2;
        }
    }
}
