//! Model servers: they take requests, step their engines, are scraped, and break.

use std::{cmp::Reverse, ops::Range, time::Duration};

use usher_picker::{
    Endpoint, Event, Model,
    cache::{CacheEvent, News, Session, Tagging},
};

use super::{
    envoy::CONNECT_TIMEOUT,
    gateway::address_of,
    happening::{Happening, Message},
    pod::Pod,
    run::Run,
    setup::{Change, ChangeKind},
};
use crate::{
    Fault,
    engine::{Part, Progress},
};

/// The sidecar reads events in batches, up to this late.
const EVENT_DELAY: Duration = Duration::from_millis(40);

impl Run<'_> {
    pub(super) fn connect(&mut self, flight: usize) {
        let Some(pod) = self.flights[flight].pod else { return };
        let server = self.pods[pod].server;
        match self.pods[pod].fault {
            Some(Fault::Crash) => self.connect_failed(flight),
            Some(Fault::Vanish) => self.agenda.plan(CONNECT_TIMEOUT, Happening::ConnectFailed { flight }),
            Some(Fault::Status { status, share }) if self.rng.f64() < share => self.answer_error(flight, status),
            Some(Fault::ErrorEvent) => self.answer_error(flight, 500),
            _ if self.call_of(flight).poison => self.answer_error(flight, 500),
            _ => {
                self.pods[pod].accepted.insert(flight);
                if server.delay.is_zero() {
                    self.reach_engine(flight);
                } else {
                    self.agenda.plan(server.delay, Happening::ReachEngine { flight });
                }
            }
        }
    }

    pub(super) fn reach_engine(&mut self, flight: usize) {
        let Some(pod) = self.flights[flight].pod else { return };
        let job = self.job_of(flight);
        let streamed = self.call_of(flight).streamed;
        let part = self.flights[flight].prefiller.map(|_| Part::Decode);
        let Some(rank) = self.pods[pod].submit(job, self.flights[flight].pin, part) else {
            return self.answer_error(flight, 400);
        };
        self.flights[flight].rank = Some(rank);
        // The worst case: the early event is of a kind that the filter takes for a token.
        if streamed && self.pods[pod].server.opens_early && self.pods[pod].fault != Some(Fault::Freeze) {
            self.begin_response(flight);
        }
        self.begin_step(pod, rank);
    }

    pub(super) fn begin_step(&mut self, pod: usize, rank: usize) {
        if let Some(duration) = self.pods[pod].begin_step(rank) {
            self.agenda.plan(duration, Happening::StepEnd { pod, rank, boots: self.pods[pod].boots });
        }
        self.begin_transfers(pod, rank);
    }

    pub(super) fn end_step(&mut self, pod: usize, rank: usize, boots: u32) {
        if boots != self.pods[pod].boots {
            return;
        }
        for progress in self.pods[pod].end_step(rank) {
            let (Progress::FirstToken { id, .. } | Progress::Finished { id }) = progress;
            let index = id as usize;
            let flight = &mut self.flights[id as usize];
            match progress {
                _ if flight.is_over => self.free_prefiller(index),
                Progress::FirstToken { cached_tokens, .. } if flight.pod.is_none() => {
                    flight.cached_tokens = cached_tokens
                }
                Progress::Finished { .. } if flight.pod.is_none() => self.prefilled(index, 200),
                Progress::FirstToken { cached_tokens, .. } => {
                    flight.first_token = self.agenda.now();
                    if flight.prefiller.is_none() {
                        flight.cached_tokens = cached_tokens;
                    }
                    if self.call_of(index).streamed {
                        self.begin_response(index);
                    }
                    if self.pods[pod].fault == Some(Fault::Reset) {
                        self.answer_error(index, 503);
                    }
                }
                Progress::Finished { .. } => {
                    flight.rank = None;
                    self.finish(index);
                }
            }
        }
        self.publish(pod, rank);
        self.begin_step(pod, rank);
    }

    /// The events from before a subscription are lost, as they are where the engine keeps none for replay.
    fn subscribe(&mut self, replica: usize, pod: usize) {
        let Pod { server, boots, followed, .. } = &mut self.pods[pod];
        let before = followed[replica].replace(*boots);
        for rank in (0..server.ranks as u16).filter(|_| server.limits.publishes_events && before != Some(*boots)) {
            for news in before.map(|_| News::Restarted).into_iter().chain([News::Following(Tagging::Header)]) {
                self.gateways.tell(replica, Event::Cache { address: address_of(pod), rank, news }, &mut self.agenda);
            }
        }
    }

    fn publish(&mut self, pod: usize, rank: usize) {
        let mut events = Vec::new();
        for (job, mut event) in self.pods[pod].engine(rank).take_events() {
            if let (Some(job), CacheEvent::Stored(store)) = (job, &mut event) {
                store.session = self.flights[job as usize].tag.clone().map(Session::Tag);
            }
            events.push(event);
        }
        let Pod { boots, followed, .. } = &self.pods[pod];
        for replica in (0..followed.len()).filter(|&replica| !events.is_empty() && followed[replica] == Some(*boots)) {
            let event =
                Event::Cache { address: address_of(pod), rank: rank as u16, news: News::Events(events.clone()) };
            self.agenda.plan(EVENT_DELAY, Happening::Gateway { replica, message: Message::Event(event.into()) });
        }
    }

    /// Tells each sidecar of the pool's members. It reads the models and the page of a pod as soon as it has found it.
    pub(super) fn discover(&mut self, found: Range<usize>) {
        for replica in (0..self.setup.replicas).filter(|_| self.setup.has_filter()) {
            let endpoint = |&pod: &usize| Endpoint {
                role: self.pods[pod].server.role,
                ..Endpoint::new(format!("pod-{pod}"), address_of(pod))
            };
            let members = self.members.iter().map(endpoint).collect();
            self.gateways.tell(replica, Event::Endpoints(members), &mut self.agenda);
            for pod in found.clone() {
                let models = Some(vec![Model::named(self.pods[pod].server.model.to_string())]);
                self.gateways.tell(replica, Event::Models { address: address_of(pod), models }, &mut self.agenda);
                self.read_page(replica, pod);
            }
        }
    }

    fn read_page(&mut self, replica: usize, pod: usize) {
        if !self.members.contains(&pod) {
            return;
        }
        let address = address_of(pod);
        if let Some(refusing) = self.pods[pod].port_news(replica) {
            self.gateways.tell(replica, Event::Refusing { address, refusing }, &mut self.agenda);
        }
        if let Some(pages) = self.pods[pod].pages(self.agenda.now()) {
            self.gateways.tell(replica, Event::Scraped { address, pages }, &mut self.agenda);
            self.subscribe(replica, pod);
        }
    }

    pub(super) fn scrape(&mut self, replica: usize, pod: usize) {
        self.read_page(replica, pod);

        // A trace may have hours of silence, in which all scrapes would give the same values.
        let next_send = self.sends.peek().filter(|_| self.ended == self.calls.len());
        let silence = next_send.map_or(Duration::ZERO, |Reverse(at)| *at - self.agenda.now());
        let period = self.setup.scrape_period();
        let periods = (silence.div_duration_f64(period) as u32).max(1);
        self.agenda.plan(period * periods, Happening::Scrape { replica, pod });
    }

    pub(super) fn change(&mut self, Change { pod, kind, .. }: Change) {
        match kind {
            ChangeKind::Join | ChangeKind::Leave => {
                self.members.retain(|&member| member != pod);
                self.members.extend((kind == ChangeKind::Join).then_some(pod));
                self.members.sort_unstable();
                self.discover(pod..pod + 1);
            }
            ChangeKind::Break(fault) => self.set_fault(pod, Some(fault)),
            ChangeKind::Mend => self.set_fault(pod, None),
            ChangeKind::Page(page) => self.pods[pod].server.page = page,
            ChangeKind::Speed(factor) => self.pods[pod].change_speed(factor),
        }
    }

    fn set_fault(&mut self, pod: usize, fault: Option<Fault>) {
        let was = std::mem::replace(&mut self.pods[pod].fault, fault);
        if matches!(fault, Some(Fault::Crash | Fault::Sleep)) || was == Some(Fault::Vanish) {
            for flight in std::mem::take(&mut self.pods[pod].accepted) {
                self.answer_error(flight, 503);
            }
            self.pods[pod].boot();
        }
        (0..self.pods[pod].server.ranks as usize).for_each(|rank| self.begin_step(pod, rank));
    }
}
