//! Plays a workload through gateways to engines, with the delays that there would be between them.

mod agenda;
mod gateway;
mod happening;
mod setup;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc, time::Duration};

use fastrand::Rng;
use usher_picker::{Ending, Event, Metrics, Outcome, Request, Usage};

pub use self::setup::Setup;
use self::{
    agenda::Agenda,
    gateway::{Gateways, address_of, id_of},
    happening::{Happening, Verdict},
};
use crate::{
    Content, Fate, Response, Sample, Workload,
    engine::{Engine, Job, Progress},
};

/// From the picker's verdict, through Envoy, to the engine's queue.
const ROUND_TRIP: Duration = Duration::from_millis(2);

/// Gives a sample for each request, in order of arrival. `ended` is called whenever a request ends.
pub fn replay(workload: &Workload, setup: &Setup, mut ended: impl FnMut()) -> Vec<Sample> {
    let mut run = Run::new(workload, setup);
    let requests = workload.requests();
    while run.ended < requests
        && let Some(happening) = run.agenda.advance()
    {
        let before = run.ended;
        run.handle(happening);
        (before..run.ended).for_each(|_| ended());
    }
    run.flights.into_iter().map(|flight| flight.sample).collect()
}

/// A request that has been sent.
struct Flight {
    sample: Sample,
    client: usize,
    turn: usize,
    replica: usize,
    streamed: bool,
    pod: usize,
    left_gateway: Duration,
    first_token: Duration,
    cached_tokens: u32,
}

struct Pod {
    engine: Engine,
    stepping: bool,
}

struct Run<'a> {
    workload: &'a Workload,
    setup: &'a Setup,
    agenda: Agenda<Happening>,
    gateways: Gateways,
    pods: Vec<Pod>,
    flights: Vec<Flight>,
    ended: usize,
    /// When the turns that are planned will be sent.
    sends: BinaryHeap<Reverse<Duration>>,
}

impl<'a> Run<'a> {
    fn new(workload: &'a Workload, setup: &'a Setup) -> Self {
        let (mut agenda, mut rng) = (Agenda::new(), Rng::with_seed(setup.seed));
        let gateways = Gateways::new(setup, &mut agenda);
        for (replica, pod) in (0..setup.replicas).flat_map(|replica| (0..setup.pods.len()).map(move |p| (replica, p))) {
            agenda.plan(setup.scrape_period().mul_f64(rng.f64()), Happening::Scrape { replica, pod });
        }
        let pods = setup.pods.iter().map(|&hardware| Pod { engine: Engine::new(hardware), stepping: false }).collect();
        let mut run =
            Self { workload, setup, agenda, gateways, pods, flights: vec![], ended: 0, sends: BinaryHeap::new() };
        (0..workload.clients.len()).for_each(|client| run.plan_turn(client, 0));
        run
    }

    fn handle(&mut self, happening: Happening) {
        match happening {
            Happening::Send { client, turn } => self.send(client, turn),
            Happening::Verdict { flight, verdict: Verdict::Refuse } => self.end(flight, Fate::Refused),
            Happening::Verdict { flight, verdict: Verdict::Route { pod } } => {
                self.flights[flight].pod = pod;
                self.flights[flight].left_gateway = self.agenda.now() + ROUND_TRIP / 2;
                self.agenda.plan(ROUND_TRIP, Happening::ReachEngine { flight });
            }
            Happening::ReachEngine { flight } => self.reach_engine(flight),
            Happening::StepEnd { pod } => self.end_step(pod),
            Happening::Scrape { replica, pod } => self.scrape(replica, pod),
            Happening::Gateway(message) => self.gateways.receive(message, &mut self.agenda),
        }
    }

    fn plan_turn(&mut self, client: usize, turn: usize) {
        if let Some(next) = self.workload.clients[client].turns.get(turn) {
            self.sends.push(Reverse(self.agenda.now() + next.pause));
            self.agenda.plan(next.pause, Happening::Send { client, turn });
        }
    }

    fn send(&mut self, client: usize, turn: usize) {
        self.sends.pop();
        let sender = &self.workload.clients[client];
        let (priority, tenant, sent) = (sender.priority, sender.tenant, &sender.turns[turn]);
        // The draws depend on the request alone, so that every policy faces the same ones.
        let mut rng = Rng::with_seed(crate::content::mix(self.setup.seed, (client as u64) << 32 | turn as u64));
        let (replica, streamed) = (rng.usize(..self.setup.replicas), rng.f64() >= self.setup.non_streamed);

        let prompt = Arc::new(sent.prompt.fingerprint(self.setup.seed));
        let request =
            Request { body_bytes: prompt.bytes().into(), prompt, streamed, priority, tenant, ..<_>::default() };
        self.gateways.ask(replica, self.flights.len(), request, &mut self.agenda);

        let arrived = self.agenda.now();
        let (prompt_tokens, output_tokens) = (sent.prompt.tokens(), sent.output_tokens.max(1));
        self.flights.push(Flight {
            sample: Sample { arrived, prompt_tokens, output_tokens, priority, tenant, fate: Fate::Refused },
            client,
            turn,
            replica,
            streamed,
            pod: 0,
            left_gateway: arrived,
            first_token: arrived,
            cached_tokens: 0,
        });
    }

    fn prompt_of(&self, flight: &Flight) -> Content {
        self.workload.clients[flight.client].turns[flight.turn].prompt.clone()
    }

    fn reach_engine(&mut self, index: usize) {
        let flight = &self.flights[index];
        let job = Job { id: index as u64, prompt: self.prompt_of(flight), output_tokens: flight.sample.output_tokens };
        let pod = flight.pod;
        if !self.pods[pod].engine.submit(job) {
            self.report_end(index, Ending::Rejected, Usage::default());
            self.end(index, Fate::TooLong);
        } else if !self.pods[pod].stepping {
            self.begin_step(pod);
        }
    }

    fn begin_step(&mut self, pod: usize) {
        let step = self.pods[pod].engine.begin_step();
        self.pods[pod].stepping = step.is_some();
        if let Some(duration) = step {
            self.agenda.plan(duration, Happening::StepEnd { pod });
        }
    }

    fn end_step(&mut self, pod: usize) {
        let mut made = vec![];
        self.pods[pod].engine.end_step(|progress| made.push(progress));
        for progress in made {
            match progress {
                Progress::FirstToken { id, cached_tokens } => {
                    let flight = &mut self.flights[id as usize];
                    (flight.first_token, flight.cached_tokens) = (self.agenda.now(), cached_tokens);
                    if flight.streamed {
                        self.report_first_byte(id as usize);
                    }
                }
                Progress::Finished { id } => self.finish(id as usize),
            }
        }
        self.begin_step(pod);
    }

    fn finish(&mut self, index: usize) {
        let Flight { sample, streamed, first_token, cached_tokens, .. } = self.flights[index];
        if !streamed {
            self.report_first_byte(index);
        }
        let usage = Usage {
            prompt_tokens: Some(sample.prompt_tokens),
            cached_tokens: Some(cached_tokens),
            output_tokens: Some(sample.output_tokens),
        };
        self.report_end(index, Ending::Served, if self.setup.usage { usage } else { Usage::default() });
        let (first_token, end) = (first_token - sample.arrived, self.agenda.now() - sample.arrived);
        self.end(index, Fate::Served(Response { first_token, end, cached_tokens }));
    }

    fn report_first_byte(&mut self, index: usize) {
        let Flight { replica, pod, left_gateway, .. } = self.flights[index];
        let (id, after) = (id_of(replica, index), Some(self.agenda.now() - left_gateway));
        self.gateways.report(replica, Event::Served { id, address: address_of(pod) }, &mut self.agenda);
        self.gateways.report(replica, Event::FirstByte { id, after }, &mut self.agenda);
    }

    fn report_end(&mut self, index: usize, ending: Ending, usage: Usage) {
        let Flight { replica, sample, streamed, left_gateway, .. } = self.flights[index];
        let chunks = if streamed && ending == Ending::Served { sample.output_tokens } else { 1 };
        let outcome = Outcome { ending, duration: Some(self.agenda.now() - left_gateway), chunks, usage };
        self.gateways.report(replica, Event::End { id: id_of(replica, index), outcome }, &mut self.agenda);
    }

    fn end(&mut self, index: usize, fate: Fate) {
        let Flight { client, turn, .. } = self.flights[index];
        self.flights[index].sample.fate = fate;
        self.ended += 1;
        self.plan_turn(client, turn + 1);
    }

    fn scrape(&mut self, replica: usize, pod: usize) {
        let engine = &self.pods[pod].engine;
        let metrics = Metrics {
            waiting: Some(engine.waiting()),
            running: Some(engine.running()),
            kv_usage: Some(engine.kv_usage()),
            kv_tokens: Some(engine.hardware().kv_tokens),
            ..Metrics::default()
        };
        self.gateways.tell(replica, Event::Scraped { address: address_of(pod), metrics }, &mut self.agenda);

        // A trace may have hours of silence, in which all scrapes would give the same values.
        let next_send = self.sends.peek().filter(|_| self.ended == self.flights.len());
        let silence = next_send.map_or(Duration::ZERO, |Reverse(at)| *at - self.agenda.now());
        let period = self.setup.scrape_period();
        let periods = (silence.div_duration_f64(period) as u32).max(1);
        self.agenda.plan(period * periods, Happening::Scrape { replica, pod });
    }
}
