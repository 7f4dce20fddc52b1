//! The state of a run. Its behaviour is in `clients`, `envoy` and `serving`, in the order that a request meets them.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

use fastrand::Rng;
use usher_picker::cache::Tag;
use usher_wire::Report;

use super::{agenda::Agenda, gateway::Gateways, happening::Happening, outliers::Outliers, pod::Pod, setup::Setup};
use crate::{Sample, Workload, content::mix, engine::Job};

/// One turn of one client, over all its attempts.
pub struct Call {
    /// A call that failed in any way but by its length has the fate of a refused one.
    pub sample: Sample,
    pub client: usize,
    pub turn: usize,
    pub(super) replica: usize,
    pub(super) streamed: bool,
    pub(super) poison: bool,
    pub(super) attempts: u32,
    /// For its verdicts.
    pub(super) waited: Duration,
}

/// One attempt at a call.
#[derive(Default)]
pub struct Flight {
    pub call: usize,
    pub is_over: bool,
    /// The picker's list, and the pods that Envoy has tried.
    pub ranked: Vec<usize>,
    pub tried: Vec<usize>,
    /// Where the flight counts as an active request.
    pub pod: Option<usize>,
    pub rank: Option<usize>,
    /// The rank and the tag that the filter has given it.
    pub pin: Option<u16>,
    pub tag: Option<Tag>,
    /// The pod and the rank that compute its prompt, if another does.
    pub prefiller: Option<(usize, usize)>,
    pub left_gateway: Duration,
    /// All that the filter knows of it.
    pub report: Report,
    pub first_token: Duration,
    pub cached_tokens: u32,
}

pub struct Run<'a> {
    pub workload: &'a Workload,
    pub setup: &'a Setup,
    pub agenda: Agenda<Happening>,
    pub gateways: Gateways,
    pub pods: Vec<Pod>,
    /// The pods in the pool, in order.
    pub members: Vec<usize>,
    pub calls: Vec<Call>,
    pub flights: Vec<Flight>,
    /// How many calls have ended.
    pub ended: usize,
    /// How many flights are not over.
    pub open: usize,
    /// When the turns that are planned will be sent.
    pub sends: BinaryHeap<Reverse<Duration>>,
    pub outliers: Outliers,
    pub rng: Rng,
}

impl<'a> Run<'a> {
    pub fn new(workload: &'a Workload, setup: &'a Setup) -> Self {
        let mut agenda = Agenda::new();
        let mut rng = Rng::with_seed(mix(setup.seed, setup.picker.seed));
        let pods: Vec<_> = setup.servers.iter().map(|&server| Pod::new(server, setup.replicas, rng.u64(..))).collect();
        let members: Vec<_> = (0..pods.len()).filter(|&pod| setup.is_member_at_first(pod)).collect();
        for replica in (0..setup.replicas).filter(|_| setup.has_filter()) {
            for pod in 0..pods.len() {
                agenda.plan(setup.scrape_period().mul_f64(rng.f64()), Happening::Scrape { replica, pod });
            }
        }
        setup.changes.iter().for_each(|&change| agenda.plan(change.at, Happening::Change(change)));
        let mut run = Self {
            workload,
            setup,
            agenda,
            gateways: Gateways::new(setup),
            pods,
            members,
            calls: Vec::new(),
            flights: Vec::new(),
            ended: 0,
            open: 0,
            sends: BinaryHeap::new(),
            outliers: Outliers::new(setup.servers.len()),
            rng,
        };
        run.discover(0..run.pods.len());
        run
    }

    pub fn call_of(&self, flight: usize) -> &Call {
        &self.calls[self.flights[flight].call]
    }

    pub fn job_of(&self, flight: usize) -> Job {
        let call = self.call_of(flight);
        let prompt = self.workload.clients[call.client].turns[call.turn].prompt.clone();
        Job { id: flight as u64, prompt, output_tokens: call.sample.output_tokens }
    }

    /// Has the filter report on a flight, if there is a filter.
    pub fn report(&mut self, flight: usize) {
        if self.setup.has_filter() {
            let report = Report { id: flight as u64, ..self.flights[flight].report.clone() };
            self.gateways.report(self.call_of(flight).replica, report, &mut self.agenda);
        }
    }
}
