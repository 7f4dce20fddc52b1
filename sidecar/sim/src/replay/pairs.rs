//! Requests with a prefiller: the filter's call to it, and the transfer of its cache to the decoder.

use std::time::Duration;

use usher_picker::{Ending, Event, Outcome, Usage};

use super::{
    gateway::id_of,
    happening::{Happening, Prefiller},
    run::Run,
};
use crate::{Server, engine::Part};

impl Run<'_> {
    pub(super) fn call_prefiller(&mut self, flight: usize, Prefiller { pod, pin }: Prefiller) {
        let job = self.job_of(flight);
        match self.pods[pod].submit(job, pin, Some(Part::Prefill)) {
            Some(rank) => {
                self.flights[flight].prefiller = Some((pod, rank));
                self.begin_step(pod, rank);
            }
            None => self.prefilled(flight, Ending::Rejected, 400),
        }
    }

    pub(super) fn prefilled(&mut self, index: usize, ending: Ending, status: u16) {
        let (flight, call) = (&self.flights[index], self.call_of(index));
        let prompt_tokens = Some(call.sample.prompt_tokens);
        let usage = Usage { prompt_tokens, cached_tokens: Some(flight.cached_tokens), output_tokens: Some(1) };
        let usage = if self.setup.usage && ending == Ending::Served { usage } else { Usage::default() };
        let duration = Some(self.agenda.now().saturating_sub(flight.left_gateway));
        let (id, outcome) = (
            id_of(call.replica, index),
            Outcome { ending, duration, estimated_output_tokens: 1, usage, ..Default::default() },
        );
        self.report(index, Event::Prefilled { id, outcome: Outcome { status: Some(status), ..outcome } });
        self.try_next_pod(index);
    }

    /// A transfer has the links of both pods to itself, and waits until both are free.
    pub(super) fn begin_transfers(&mut self, decoder: usize, rank: usize) {
        for (flight, tokens) in self.pods[decoder].engine(rank).take_wanted() {
            let Some((prefiller, _)) = self.flights[flight as usize].prefiller else { continue };
            let [from, to] = [prefiller, decoder].map(|pod| &self.pods[pod]);
            let time: Duration = from.server.time_on_link(tokens).max(to.server.time_on_link(tokens));
            let end = self.agenda.now().max(from.link_is_free).max(to.link_is_free) + time;
            (self.pods[prefiller].link_is_free, self.pods[decoder].link_is_free) = (end, end);
            let after = end - self.agenda.now() + Server::TRANSFER_DELAY;
            self.agenda.plan(after, Happening::Transferred { flight: flight as usize });
        }
    }

    pub(super) fn end_transfer(&mut self, flight: usize) {
        self.free_prefiller(flight);
        if let Some((pod, rank)) = self.flights[flight].pod.zip(self.flights[flight].rank) {
            self.pods[pod].engine(rank).receive(flight as u64);
            self.begin_step(pod, rank);
        }
    }

    pub(super) fn free_prefiller(&mut self, flight: usize) {
        if let Some((pod, rank)) = self.flights[flight].prefiller {
            self.pods[pod].engine(rank).let_go(flight as u64);
            self.begin_step(pod, rank);
        }
    }
}
