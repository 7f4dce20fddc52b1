//! Plays a workload through gateways to engines, with the delays that there would be between them.

mod agenda;
mod clients;
mod delays;
mod envoy;
mod gateway;
mod happening;
mod outliers;
mod page;
mod pairs;
mod pod;
mod run;
mod serving;
mod setup;
#[cfg(test)]
mod tests;

use std::time::Duration;

use usher_scheduler::PredictionError;

pub use self::{
    delays::Delays,
    setup::{Balancer, Change, ChangeKind, Habits, Setup},
};
use self::{happening::Happening, run::Run};
use crate::{Sample, Workload};

#[derive(Clone, Debug)]
pub struct Replay {
    /// One for each request, in order of arrival.
    pub samples: Vec<Sample>,
    /// The client and the turn of each sample.
    pub turns: Vec<(usize, usize)>,
    pub delays: Delays,
    /// Of the streams that were served, each with the time of its arrival.
    pub errors: Vec<(Duration, PredictionError)>,
}

pub fn replay(workload: &Workload, setup: &Setup) -> Replay {
    let mut run = Run::new(workload, setup);
    (0..workload.clients.len()).for_each(|client| run.plan_turn(client, 0));
    let requests = workload.requests();
    while run.ended < requests
        && let Some(happening) = run.agenda.advance()
    {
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
            Happening::Gateway { replica, message } => run.gateways.receive(replica, message, &mut run.agenda),
        }
    }
    Replay {
        samples: run.calls.iter().map(|call| call.sample).collect(),
        turns: run.calls.iter().map(|call| (call.client, call.turn)).collect(),
        delays: Delays::of(&run.calls, workload),
        errors: run.gateways.errors,
    }
}
