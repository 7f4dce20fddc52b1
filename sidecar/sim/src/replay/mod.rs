//! Plays a workload through gateways to engines, with the delays that there would be between them.

mod agenda;
mod clients;
mod delays;
mod envoy;
mod gateway;
mod happening;
mod page;
mod pairs;
mod pod;
mod run;
mod serving;
mod setup;
#[cfg(test)]
mod tests;
mod world;

use usher_picker::RemotePrefill;

pub use self::{delays::Delays, setup::Setup};
use self::{happening::Happening, run::Run};
pub(crate) use self::{
    run::Call,
    world::{Change, ChangeKind, Habits, World},
};
use crate::{Sample, Server, Workload};

/// Gives a sample for each request, in order of arrival. `ended` is called whenever a request ends.
pub fn replay(workload: &Workload, setup: &Setup, ended: impl FnMut()) -> Vec<Sample> {
    replay_in(&World::calm(setup), workload, setup, ended).into_iter().map(|call| call.sample).collect()
}

/// The same on servers that differ from the reference in more than their hardware. They take the place of the setup's pods.
pub fn replay_on(
    servers: &[Server],
    remote_prefill: RemotePrefill,
    workload: &Workload,
    setup: &Setup,
) -> (Vec<Sample>, Delays) {
    let world = World { servers: servers.into(), remote_prefill, ..World::default() };
    let calls = replay_in(&world, workload, setup, || ());
    (calls.iter().map(|call| call.sample).collect(), Delays::of(&calls, workload))
}

/// The world's servers take the place of the setup's pods.
pub(crate) fn replay_in(world: &World, workload: &Workload, setup: &Setup, mut ended: impl FnMut()) -> Vec<Call> {
    let mut run = Run::new(world, workload, setup);
    (0..workload.clients.len()).for_each(|client| run.plan_turn(client, 0));
    let requests = workload.requests();
    while run.ended < requests
        && let Some(happening) = run.agenda.advance()
    {
        let before = run.ended;
        match happening {
            Happening::Send { client, turn } => run.send(client, turn),
            Happening::Retry { call } => run.attempt(call),
            Happening::Timeout { flight } => run.time_out(flight),
            Happening::Verdict { flight, verdict } => run.follow(flight, verdict),
            Happening::Connect { flight } => run.connect(flight),
            Happening::ConnectFailed { flight } => run.connect_failed(flight),
            Happening::ReachEngine { flight } => run.reach_engine(flight),
            Happening::Transferred { flight } => run.end_transfer(flight),
            Happening::StepEnd { pod, rank, boots } => run.end_step(pod, rank, boots),
            Happening::Scrape { replica, pod } => run.scrape(replica, pod),
            Happening::Change(change) => run.change(change),
            Happening::Gateway(message) => run.gateways.receive(message, &mut run.agenda),
        }
        (before..run.ended).for_each(|_| ended());
    }
    run.calls
}
