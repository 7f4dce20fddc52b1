//! One model server in a run.

use std::{collections::BTreeSet, time::Duration};

use usher_picker::Metrics;

use super::page::{History, read};
use crate::{
    Fault, Server,
    engine::{Engine, Job, Part, Progress},
};

pub struct Pod {
    pub server: Server,
    pub fault: Option<Fault>,
    /// How often the engines have started afresh.
    pub boots: u32,
    /// Envoy's count of its requests to this pod, and those of them that the server has taken.
    pub active: u32,
    pub accepted: BTreeSet<usize>,
    pub link_is_free: Duration,
    ranks: Vec<Rank>,
    histories: Vec<History>,
    /// For each replica, the boot whose events it follows.
    pub followed: Vec<Option<u32>>,
    /// For each replica, whether it last found the port refusing connections.
    seen_refusing: Vec<bool>,
    seed: u64,
}

struct Rank {
    engine: Engine,
    stepping: bool,
    /// Requests to drop before the next step.
    aborted: Vec<u64>,
}

impl Pod {
    pub fn new(server: Server, replicas: usize, seed: u64) -> Self {
        let histories = (0..server.ranks.max(1)).map(|_| History::default()).collect();
        let followed = vec![None; replicas];
        let seen_refusing = vec![false; replicas];
        let mut pod = Self {
            server,
            fault: None,
            boots: 0,
            active: 0,
            accepted: BTreeSet::new(),
            link_is_free: Duration::ZERO,
            ranks: Vec::new(),
            histories,
            followed,
            seen_refusing,
            seed,
        };
        pod.boot();
        pod
    }

    pub fn boot(&mut self) {
        self.boots += 1;
        self.ranks =
            self.server.engines(self.seed).map(|engine| Rank { engine, stepping: false, aborted: vec![] }).collect();
    }

    pub fn change_speed(&mut self, factor: f64) {
        self.ranks.iter_mut().for_each(|rank| rank.engine.change_speed(factor));
        self.server.hardware = self.ranks[0].engine.hardware();
    }

    /// Gives the rank that took the job, or none if it is too long or is pinned to a rank that does not exist.
    pub fn submit(&mut self, job: Job, pin: Option<u16>, part: Option<Part>) -> Option<usize> {
        let rank =
            Server::least_loaded_rank(self.ranks.iter().map(|rank| (rank.engine.waiting(), rank.engine.running())));
        let rank = pin.map_or(rank, usize::from);
        let engine = &mut self.ranks.get_mut(rank)?.engine;
        match part {
            Some(part) => engine.submit_part(job, part),
            None => engine.submit(job),
        }
        .then_some(rank)
    }

    pub fn engine(&mut self, rank: usize) -> &mut Engine {
        &mut self.ranks[rank].engine
    }

    /// Envoy is done with a request, which is still on `rank` if it has not finished.
    pub fn release(&mut self, flight: usize, rank: Option<usize>) {
        self.active -= 1;
        self.accepted.remove(&flight);
        if let Some(rank) = rank {
            self.ranks[rank].aborted.push(flight as u64);
        }
    }

    /// How long the step takes, unless one is under way or the engine has nothing that it can do.
    pub fn begin_step(&mut self, rank: usize) -> Option<Duration> {
        let is_stopped = matches!(self.fault, Some(Fault::Hang | Fault::Freeze | Fault::Sleep | Fault::Vanish));
        let rank = Some(&mut self.ranks[rank]).filter(|rank| !rank.stepping && !is_stopped)?;
        rank.aborted.drain(..).for_each(|id| rank.engine.abort(id));
        rank.engine.begin_step().inspect(|_| rank.stepping = true)
    }

    pub fn end_step(&mut self, rank: usize) -> Vec<Progress> {
        let mut made = vec![];
        self.ranks[rank].stepping = false;
        self.ranks[rank].engine.end_step(|progress| made.push(progress));
        made
    }

    /// Whether the port refuses connections, if that is news to the replica. A timeout tells it nothing.
    pub fn port_news(&mut self, replica: usize) -> Option<bool> {
        let refusing = self.fault == Some(Fault::Crash);
        let is_silent = matches!(self.fault, Some(Fault::Freeze | Fault::Vanish));
        (!is_silent && std::mem::replace(&mut self.seen_refusing[replica], refusing) != refusing).then_some(refusing)
    }

    /// For each rank.
    pub fn pages(&mut self, now: Duration) -> Option<Vec<Metrics>> {
        match self.fault {
            Some(Fault::Freeze | Fault::Crash | Fault::Vanish) => return None,
            Some(Fault::Hang) => {}
            fault => {
                for (rank, history) in self.ranks.iter().zip(&mut self.histories) {
                    let started = Some(60.0 * f64::from(self.boots));
                    history.record(now, Metrics { asleep: fault == Some(Fault::Sleep), started, ..read(&rank.engine) });
                }
            }
        }
        self.histories.iter().map(|history| history.show(self.server.page, now)).collect()
    }
}
