//! A request that has left the gateway, from its pick to its end.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use crate::{
    Ending, Outcome, Prompt,
    clock::Moment,
    endpoint::{EndpointState, FirstToken, Placement},
    engine::PoolEstimates,
    pool::Pool,
    queue::FlowId,
    size::Size,
    units::Work,
};

/// A longer response counts as this long in the mean.
const MAX_OUTPUT_TOKENS: u32 = 1 << 15;

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Picked { flow: FlowId, model: Option<Arc<str>>, streamed: bool },
    Adopted,
    Remote,
}

#[derive(Debug)]
pub(crate) struct InFlight {
    pub address: SocketAddr,
    pub source: Source,
    prompt: Arc<Prompt>,
    pub size: Size,
    pub sent: Moment,
    answered: bool,
    /// How long the first byte took, if the response is streamed. Only a good ending shows that this was a token.
    first_token: Option<Duration>,
    /// None while the address is not one of the pool's.
    placement: Option<Placement>,
}

impl InFlight {
    /// The request counts as load once it is placed.
    pub fn new(address: SocketAddr, source: Source, prompt: Arc<Prompt>, size: Size, now: Moment) -> Self {
        Self { address, source, prompt, size, sent: now, answered: false, first_token: None, placement: None }
    }

    pub fn is_placed(&self) -> bool {
        self.placement.is_some()
    }

    /// The request's endpoint, unless that has been replaced or forgotten.
    pub fn endpoint<'a>(&self, pool: &'a mut Pool) -> Option<(&'a mut EndpointState, &'a mut PoolEstimates)> {
        pool.by_id(self.placement.as_ref()?.endpoint())
    }

    /// Adds the request to the endpoint at its address, if it is on none yet.
    pub fn place(&mut self, pool: &mut Pool, now: Moment) {
        if let Some((endpoint, estimates)) = pool.at(self.address).filter(|_| self.placement.is_none()) {
            self.placement = Some(endpoint.admit(self.prompt.clone(), self.size, self.answered, estimates, now));
        }
    }

    /// Takes the request off its endpoint. Its prompt stays in the index only if it was `computed`.
    pub fn release(&mut self, pool: &mut Pool, computed: bool, now: Moment) {
        if let (Some((endpoint, estimates)), Some(placement)) = (self.endpoint(pool), self.placement.take()) {
            endpoint.release(placement, computed, estimates, now);
        }
    }

    /// The response has begun.
    pub fn answer(&mut self, pool: &mut Pool, after: Option<Duration>, now: Moment) {
        if std::mem::replace(&mut self.answered, true) {
            return;
        }
        let (Some((endpoint, _)), Some(placement)) = (self.endpoint(pool), &mut self.placement) else { return };
        self.first_token = after.filter(|_| matches!(self.source, Source::Picked { streamed: true, .. }));
        let when = self.first_token.map_or(FirstToken::By(now), |after| FirstToken::At(now.min(self.sent + after)));
        endpoint.first_token(placement, when);
    }

    pub fn close(mut self, pool: &mut Pool, outcome: &Outcome, now: Moment) {
        let computed = match outcome.ending {
            Ending::Served => {
                self.answer(pool, None, now);
                self.learn(pool, outcome);
                true
            }
            Ending::Abandoned => {
                let work = self.placement.as_ref().map_or(Work::ZERO, Placement::work);
                self.answered || now.ms_since(self.sent) > work.at(1.0)
            }
            Ending::Rejected | Ending::ModelNotFound | Ending::Failed | Ending::Unreachable => false,
        };
        self.release(pool, computed, now);
    }

    fn learn(&self, pool: &mut Pool, outcome: &Outcome) {
        let (Some((endpoint, estimates)), Some(placement)) = (self.endpoint(pool), &self.placement) else { return };
        let hit_was_foreseen = endpoint.learn_usage(placement, outcome.usage, estimates);
        // A response that is not streamed only shows that the prefill took no longer than the whole.
        if let (Source::Picked { .. }, true, Some(taken)) =
            (&self.source, hit_was_foreseen, self.first_token.or(outcome.duration))
        {
            endpoint.learn_speed(placement, taken, self.first_token.is_some(), estimates);
        }
        if let Some(tokens) = self.output_tokens(outcome) {
            estimates.output_tokens.add(f64::from(tokens.min(MAX_OUTPUT_TOKENS)), 1.0);
        }
    }

    /// Without a count from the server, a stream has about a token in each chunk.
    pub fn output_tokens(&self, outcome: &Outcome) -> Option<u32> {
        outcome.usage.output_tokens.or(self.first_token.map(|_| outcome.chunks))
    }
}
