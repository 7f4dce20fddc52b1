//! Requests with a prefiller: the filter's call to it, and the transfer of its cache to the decoder.

use std::time::Duration;

use usher_api::{
    RANK_HEADER,
    pairing::Prefill,
    response::{End, Usage},
};

use super::{gateway::pod_at, happening::Happening, run::Run};
use crate::{Server, engine::Part};

impl Run<'_> {
    pub(super) fn call_prefiller(&mut self, flight: usize, prefill: &Prefill) {
        let job = self.job_of(flight);
        let pin = prefill.headers.iter().find(|(name, _)| name == RANK_HEADER).and_then(|(_, rank)| rank.parse().ok());
        let pod = pod_at(&prefill.endpoint);
        match pod.and_then(|pod| Some((pod, self.pods[pod].submit(job, pin, Some(Part::Prefill))?))) {
            Some((pod, rank)) => {
                self.flights[flight].prefiller = Some((pod, rank));
                self.begin_step(pod, rank);
            }
            None => self.prefilled(flight, 400),
        }
    }

    pub(super) fn prefilled(&mut self, index: usize, status: u16) {
        let prompt_tokens = Some(self.call_of(index).sample.prompt_tokens);
        let flight = &mut self.flights[index];
        let usage = Usage { prompt_tokens, cached_tokens: Some(flight.cached_tokens), output_tokens: Some(1) };
        flight.report.prefill = Some(End {
            status,
            complete: true,
            duration: self.agenda.now().saturating_sub(flight.left_gateway),
            usage: if self.setup.usage && status == 200 { usage } else { Usage::default() },
            estimated_output_tokens: 1,
            ..End::default()
        });
        self.report(index);
        self.try_next_pod(index);
    }

    /// A transfer has the links of both pods to itself, and waits until both are free.
    pub(super) fn begin_transfers(&mut self, decoder: usize, rank: usize) {
        for (flight, tokens) in self.pods[decoder].engine(rank).take_wanted() {
            let Some((prefiller, _)) = self.flights[flight as usize].prefiller else { continue };
            let [from, to] = [prefiller, decoder].map(|pod| &self.pods[pod]);
            let time: Duration = from.server.time_on_link(tokens).max(to.server.time_on_link(tokens));
            let end = self.agenda.now().max(from.link_is_free).max(to.link_is_free) + time;
            self.pods[prefiller].link_is_free = end;
            self.pods[decoder].link_is_free = end;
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
