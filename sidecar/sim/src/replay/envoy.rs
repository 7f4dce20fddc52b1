//! Envoy and the filter: they choose a pod that accepts a connection, and report what comes back.

use std::time::Duration;

use usher_api::{
    RANK_HEADER, SESSION_HEADER,
    response::{End, NO_CONNECTION, Usage},
};
use usher_wire::{ATTEMPTS, Phase, Verdict};

use super::{
    gateway::{address_of, pod_at},
    happening::Happening,
    run::{Call, Flight, Run},
};
use crate::{Balancer, Fate, Response};

/// From the picker's verdict, through Envoy, to the engine's queue.
const ROUND_TRIP: Duration = Duration::from_millis(2);
/// These two are as in the shipped configuration.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const HOST_SELECTION_RETRIES: usize = 5;

impl Run<'_> {
    pub(super) fn follow(&mut self, index: usize, verdict: Verdict) {
        let flight = &mut self.flights[index];
        if flight.is_over {
            return;
        }
        self.calls[flight.call].waited += self.agenda.now() - flight.left_gateway;
        let route = match verdict {
            Verdict::Route(route) => *route,
            Verdict::Refuse(refusal) => {
                flight.is_over = true;
                let call = flight.call;
                self.open -= 1;
                self.calls[call].sample.was_refused = true;
                return self.retry_or_give_up(call, Some(refusal.status), refusal.retry_after_s);
            }
            Verdict::Wait | Verdict::Unknown => return,
        };
        let header = |name: &str| route.headers.iter().find(|(own, _)| own == name)?.1.as_deref();
        flight.pin = header(RANK_HEADER).and_then(|rank| rank.parse().ok());
        flight.tag = header(SESSION_HEADER).and_then(|tag| tag.parse().ok());
        flight.ranked = route.destinations.split(',').filter_map(pod_at).collect();
        flight.left_gateway = self.agenda.now() + ROUND_TRIP / 2;
        flight.report.phase = Phase::Routed;
        flight.report.account = Some(route.account);
        match route.prefill {
            Some(prefill) => self.call_prefiller(index, &prefill),
            None => self.try_next_pod(index),
        }
    }

    pub(super) fn connect_failed(&mut self, index: usize) {
        if !self.flights[index].is_over {
            self.note_outcome(index, true);
            self.leave_pod(index);
            self.try_next_pod(index);
        }
    }

    pub(super) fn try_next_pod(&mut self, index: usize) {
        let attempt = self.flights[index].tried.len();
        let pod = self.flights[index].ranked.get(attempt).copied().or_else(|| self.least_request(index));
        let Some(pod) = pod.filter(|_| attempt < ATTEMPTS) else {
            return self.fail(index, End { status: 503, flags: NO_CONNECTION, ..End::default() });
        };
        self.flights[index].tried.push(pod);
        self.flights[index].pod = Some(pod);
        self.pods[pod].active += 1;
        self.agenda.plan(ROUND_TRIP, Happening::Connect { flight: index });
    }

    /// The less busy of two of the model's pods, drawn at random. A retry draws again if it gets a pod that it has tried.
    fn least_request(&mut self, index: usize) -> Option<usize> {
        let model = self.workload.clients[self.call_of(index).client].model;
        let mut pods: Vec<_> =
            self.members.iter().copied().filter(|&pod| self.pods[pod].server.model == model).collect();
        let is_in = |&pod: &usize| !self.outliers.is_out(pod, self.agenda.now());
        if pods.iter().any(is_in) {
            pods.retain(is_in);
        }
        pods.first()?;
        let mut choose = || {
            let [first, second] = [(); 2].map(|()| pods[self.rng.usize(..pods.len())]);
            if self.pods[second].active < self.pods[first].active { second } else { first }
        };
        let untried =
            (0..HOST_SELECTION_RETRIES).map(|_| choose()).find(|pod| !self.flights[index].tried.contains(pod));
        Some(untried.unwrap_or_else(choose))
    }

    fn note_outcome(&mut self, index: usize, has_failed: bool) {
        if let Some(pod) = self.flights[index].pod.filter(|_| self.setup.balancer == Balancer::OutlierDetection) {
            self.outliers.note(pod, has_failed, self.agenda.now());
        }
    }

    fn leave_pod(&mut self, index: usize) {
        if let Some(pod) = self.flights[index].pod.take() {
            self.pods[pod].release(index, self.flights[index].rank.take());
        }
    }

    /// The filter has seen what it takes for a first token.
    pub(super) fn begin_response(&mut self, index: usize) {
        let Flight { report, left_gateway, pod, .. } = &mut self.flights[index];
        if report.first_byte_us.is_none() {
            report.first_byte_us = Some((self.agenda.now() - *left_gateway).as_micros() as u64);
            report.endpoint = pod.map(|pod| address_of(pod).to_string());
            self.report(index);
        }
    }

    pub(super) fn finish(&mut self, index: usize) {
        self.begin_response(index);
        let Flight { call, first_token, cached_tokens, .. } = self.flights[index];
        let Call { sample, streamed, .. } = self.calls[call];
        let usage = Usage {
            prompt_tokens: Some(sample.prompt_tokens),
            cached_tokens: Some(cached_tokens),
            output_tokens: Some(sample.output_tokens),
        };
        let usage = if self.setup.usage { usage } else { Usage::default() };
        // The filter counts a stream's events, but can only guess from the length of a whole response's text.
        let estimate = if streamed { sample.output_tokens } else { sample.output_tokens - sample.output_tokens / 5 };
        let Call { client, turn, .. } = self.calls[call];
        let called_tool = self.workload.clients[client].turns[turn].prompt.gets_tool_call();
        let end = End { status: 200, complete: true, has_output: true, usage, called_tool, ..End::default() };
        self.close(index, End { estimated_output_tokens: estimate, ..end });
        let response = Response {
            first_token: first_token - sample.arrived,
            end: self.agenda.now() - sample.arrived,
            cached_tokens,
        };
        self.end_call(call, Fate::Served(response));
    }

    pub(super) fn time_out(&mut self, index: usize) {
        if !self.flights[index].is_over {
            self.fail(index, End::default());
        }
    }

    pub(super) fn answer_error(&mut self, index: usize, status: u16) {
        self.fail(index, End { status, ..End::default() });
    }

    fn fail(&mut self, index: usize, end: End) {
        self.close(index, End { estimated_output_tokens: 1, ..end });
        self.retry_or_give_up(self.flights[index].call, Some(end.status).filter(|&status| status > 0), None);
    }

    fn close(&mut self, index: usize, end: End) {
        if end.status > 0 {
            self.note_outcome(index, end.status >= 500);
        }
        self.open -= 1;
        let flight = &mut self.flights[index];
        flight.is_over = true;
        flight.report.endpoint = flight.pod.map(|pod| address_of(pod).to_string());
        flight.report.end = Some(End { duration: self.agenda.now().saturating_sub(flight.left_gateway), ..end });
        self.leave_pod(index);
        self.free_prefiller(index);
        self.report(index);
        self.flights[index].report = Default::default();
    }
}
