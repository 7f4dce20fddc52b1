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

use std::time::{Duration, Instant};

use usher_scheduler::{PredictionError, State};

pub use self::{
    delays::Delays,
    setup::{Balancer, Change, ChangeKind, Habits, Setup},
};
use self::{gateway::Finished, happening::Happening, run::Run};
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

/// The first gateway in the middle of a run.
#[derive(Debug)]
pub struct Interruption {
    pub state: State,
    pub now: Instant,
    pub finished: Vec<Finished>,
}

pub fn replay(workload: &Workload, setup: &Setup) -> Replay {
    let mut run = Run::new(workload, setup);
    play(&mut run, Duration::MAX);
    Replay {
        samples: run.calls.iter().map(|call| call.sample).collect(),
        turns: run.calls.iter().map(|call| (call.client, call.turn)).collect(),
        delays: Delays::of(&run.calls, workload),
        errors: run.gateways.errors,
    }
}

pub fn interrupt(workload: &Workload, setup: &Setup, after: Duration) -> Interruption {
    let mut run = Run::new(workload, setup);
    run.gateways.finished = Some(Vec::new());
    play(&mut run, after);
    let finished = run.gateways.finished.take().unwrap_or_default();
    let (state, epoch) = run.gateways.into_first();
    Interruption { state, now: epoch + run.agenda.now(), finished }
}

fn play(run: &mut Run, until: Duration) {
    (0..run.workload.clients.len()).for_each(|client| run.plan_turn(client, 0));
    let requests = run.workload.requests();
    while run.ended < requests
        && run.agenda.now() < until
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
}
