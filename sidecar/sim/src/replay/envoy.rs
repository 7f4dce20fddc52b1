//! Envoy and the filter: they choose a pod that accepts a connection, and report what comes back.

use std::time::Duration;

use usher_picker::{Ending, Event, Outcome, RANKED, Usage};

use super::{
    gateway::{address_of, id_of},
    happening::{Happening, Verdict},
    run::{Call, Flight, Run},
};
use crate::{Fate, Response};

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
        match verdict {
            Verdict::Refuse { status } => {
                flight.is_over = true;
                self.retry_or_give_up(self.flights[index].call, Some(status));
            }
            Verdict::Route { pods, pin, tag, prefiller } => {
                (flight.pin, flight.tag) = (pin, tag);
                (flight.ranked, flight.left_gateway) = (pods, self.agenda.now() + ROUND_TRIP / 2);
                match prefiller {
                    Some(prefiller) => self.call_prefiller(index, prefiller),
                    None => self.try_next_pod(index),
                }
            }
        }
    }

    pub(super) fn connect_failed(&mut self, index: usize) {
        if !self.flights[index].is_over {
            self.leave_pod(index);
            self.try_next_pod(index);
        }
    }

    pub(super) fn try_next_pod(&mut self, index: usize) {
        let attempt = self.flights[index].tried.len();
        if attempt == RANKED || self.members.is_empty() {
            return self.fail(index, Ending::Unreachable, Some(503));
        }
        let pod = self.flights[index].ranked.get(attempt).copied().unwrap_or_else(|| self.least_request(index));
        self.flights[index].tried.push(pod);
        self.flights[index].pod = Some(pod);
        self.pods[pod].active += 1;
        self.agenda.plan(ROUND_TRIP, Happening::Connect { flight: index });
    }

    /// The less busy of two pods that are drawn at random. A retry draws again if it gets a pod that it has tried.
    fn least_request(&mut self, index: usize) -> usize {
        let mut choose = || {
            let [first, second] = [(); 2].map(|()| self.members[self.rng.usize(..self.members.len())]);
            if self.pods[second].active < self.pods[first].active { second } else { first }
        };
        let untried =
            (0..HOST_SELECTION_RETRIES).map(|_| choose()).find(|pod| !self.flights[index].tried.contains(pod));
        untried.unwrap_or_else(choose)
    }

    fn leave_pod(&mut self, index: usize) {
        if let Some(pod) = self.flights[index].pod.take() {
            self.pods[pod].release(index, self.flights[index].rank.take());
        }
    }

    /// The filter has seen what it takes for a first token.
    pub(super) fn begin_response(&mut self, index: usize) {
        if !std::mem::replace(&mut self.flights[index].has_begun, true) {
            self.report_pod(index);
            let after = Some(self.agenda.now() - self.flights[index].left_gateway);
            self.report(index, Event::FirstByte { id: id_of(self.call_of(index).replica, index), after });
        }
    }

    fn report_pod(&mut self, index: usize) {
        if let Some(pod) = self.flights[index].pod {
            let id = id_of(self.call_of(index).replica, index);
            self.report(index, Event::Served { id, address: address_of(pod), may_have_failed: false });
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
        let chunks = if streamed { sample.output_tokens } else { 1 };
        let Call { client, turn, .. } = self.calls[call];
        let called_tool = self.workload.clients[client].turns[turn].prompt.gets_tool_call();
        self.close(
            index,
            Outcome { estimated_output_tokens: chunks, usage, called_tool, ..Ending::Served.into() },
            Some(200),
        );
        let (first_token, end) = (first_token - sample.arrived, self.agenda.now() - sample.arrived);
        self.end_call(call, Fate::Served(Response { first_token, end, cached_tokens }));
    }

    pub(super) fn time_out(&mut self, index: usize) {
        if !self.flights[index].is_over {
            self.fail(index, Ending::Abandoned, None);
        }
    }

    pub(super) fn answer_error(&mut self, index: usize, status: u16) {
        self.fail(index, if status < 500 { Ending::Rejected } else { Ending::Failed }, Some(status));
    }

    fn fail(&mut self, index: usize, ending: Ending, status: Option<u16>) {
        if self.flights[index].tried.len() > 1 {
            self.report_pod(index);
        }
        self.close(index, Outcome { ending, estimated_output_tokens: 1, ..Outcome::default() }, status);
        self.retry_or_give_up(self.flights[index].call, status);
    }

    fn close(&mut self, index: usize, outcome: Outcome, status: Option<u16>) {
        self.flights[index].is_over = true;
        self.leave_pod(index);
        self.free_prefiller(index);
        let duration = Some(self.agenda.now().saturating_sub(self.flights[index].left_gateway));
        let id = id_of(self.call_of(index).replica, index);
        self.report(index, Event::End { id, outcome: Outcome { duration, status, ..outcome } });
    }
}
