//! The requests in flight: what each adds to its endpoint, and what its reports teach.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use crate::{
    Ending, Outcome, Prompt, Usage,
    clock::{Moment, ms},
    demand::Size,
    endpoint::{EndpointId, EndpointState, QueuedPrefill},
    engine::{self, Mean, PoolEstimates},
    index::Hit,
    pool::Pool,
    queue::FlowId,
};

/// In a prefill shorter than this, the network and the engine's step hide the speed.
const MIN_TELLING_WORK: f64 = 10.0;
/// A prefill or a prompt of this size is a full sample.
const FULL_SAMPLE_WORK: f64 = 200.0;
const FULL_SAMPLE_BYTES: f64 = 8192.0;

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
    pub prompt: Arc<Prompt>,
    pub size: Size,
    pub sent: Moment,
    answered: bool,
    /// How long its first token took, if it is streamed. Only a good ending shows that this was a token.
    first_token: Option<Duration>,
    /// None while the address is not one of the pool's.
    placement: Option<Placement>,
}

#[derive(Clone, Copy, Debug)]
struct Placement {
    endpoint: EndpointId,
    hit: Hit,
    prefill: QueuedPrefill,
    /// Its own prefill, and all that stood between it and its first token, in reference milliseconds.
    work: f64,
    work_to_first_token: f64,
}

impl InFlight {
    /// It counts as load once it is placed.
    pub fn new(address: SocketAddr, source: Source, prompt: Arc<Prompt>, size: Size, now: Moment) -> Self {
        Self { address, source, prompt, size, sent: now, answered: false, first_token: None, placement: None }
    }

    pub fn is_placed(&self) -> bool {
        self.placement.is_some()
    }

    fn opaque_bytes(&self) -> u64 {
        u64::from(self.size.bytes - self.prompt.bytes())
    }

    fn uncached_bytes(&self, placement: &Placement) -> u64 {
        u64::from(self.size.bytes.saturating_sub(placement.hit.bytes))
    }

    /// Its endpoint, unless that has been replaced or forgotten.
    pub fn endpoint<'a>(&self, pool: &'a mut Pool) -> Option<(&'a mut EndpointState, &'a mut PoolEstimates)> {
        let id = self.placement?.endpoint;
        pool.at(self.address).filter(|(endpoint, _)| endpoint.id == id)
    }

    /// Adds it to the endpoint at its address, if it is on none yet.
    pub fn place(&mut self, pool: &mut Pool, now: Moment) {
        let Some((endpoint, estimates)) = pool.at(self.address).filter(|_| self.placement.is_none()) else { return };
        let hit = endpoint.pin(&self.prompt, estimates, now);
        let [tokens, cached] = [self.prompt.bytes(), hit.bytes].map(|n| f64::from(n) * estimates.tokens_per_byte.get());
        let work = if self.answered { 0.0 } else { engine::prefill(tokens, cached) };
        let slowness = endpoint.slowness.within(&estimates.slowness);
        // It waits for half of the step under way, and its own step carries the decodes too.
        let step =
            engine::STEP_MS + engine::CONTEXT_MS * endpoint.load.context_bytes as f64 * estimates.tokens_per_byte.get();
        let work_to_first_token = endpoint.backlog.ms(now) / slowness + work + 1.5 * step;
        let placement = Placement {
            endpoint: endpoint.id,
            hit,
            prefill: endpoint.backlog.push(work * slowness, now),
            work,
            work_to_first_token,
        };

        endpoint.load.requests += 1;
        endpoint.load.context_bytes += u64::from(self.size.bytes);
        endpoint.load.opaque_bytes += self.opaque_bytes();
        endpoint.load.output_tokens += u64::from(self.size.output_tokens);
        if !self.answered {
            endpoint.load.unanswered += 1;
            endpoint.load.unanswered_bytes += self.uncached_bytes(&placement);
        }
        endpoint.gauges.note_requests(endpoint.load.requests);
        endpoint.hit_ratio.add(cached, tokens);
        estimates.hit_ratio.add(cached, tokens);
        if let Some(since) = hit.idle_since {
            estimates.reuse_gap.add(now.ms_since(since) * cached, cached);
        }
        self.placement = Some(placement);
    }

    /// Takes it off its endpoint. Its prompt stays in the index only if it was `computed`.
    pub fn release(&mut self, pool: &mut Pool, computed: bool, now: Moment) {
        if let (Some((endpoint, estimates)), Some(placement)) = (self.endpoint(pool), self.placement) {
            if computed {
                endpoint.trim(estimates);
            }
            endpoint.index.unpin(&self.prompt, computed.then_some(now));
            endpoint.gauges.slots.note_end();
            endpoint.load.requests -= 1;
            endpoint.load.context_bytes -= u64::from(self.size.bytes);
            endpoint.load.opaque_bytes -= self.opaque_bytes();
            endpoint.load.output_tokens -= u64::from(self.size.output_tokens);
            if !self.answered {
                endpoint.load.unanswered -= 1;
                endpoint.load.unanswered_bytes -= self.uncached_bytes(&placement);
                endpoint.backlog.cancel(placement.prefill, now);
            }
            if endpoint.load.requests == 0 {
                endpoint.backlog.clear();
                endpoint.index.check_unpinned();
            }
        }
        self.placement = None;
    }

    /// The response has begun.
    pub fn answer(&mut self, pool: &mut Pool, after: Option<Duration>, now: Moment) {
        if std::mem::replace(&mut self.answered, true) {
            return;
        }
        let (Some((endpoint, estimates)), Some(placement)) = (self.endpoint(pool), self.placement) else { return };
        endpoint.load.unanswered -= 1;
        endpoint.load.unanswered_bytes -= self.uncached_bytes(&placement);
        match (&self.source, after) {
            (Source::Picked { streamed: true, .. }, Some(after)) => {
                endpoint.backlog.done_at(placement.prefill, now.min(self.sent + after));
                self.first_token = Some(after);
            }
            _ => endpoint.backlog.done_by(placement.prefill, now),
        }
        endpoint.trim(estimates);
    }

    pub fn close(mut self, pool: &mut Pool, outcome: &Outcome, now: Moment) {
        if outcome.ending == Ending::Served {
            self.answer(pool, None, now);
            if let (Some((endpoint, estimates)), Some(placement)) = (self.endpoint(pool), self.placement) {
                let foreseen = self.learn_cache(endpoint, &placement, outcome.usage);
                if foreseen && matches!(self.source, Source::Picked { .. }) {
                    self.learn_speed(endpoint, estimates, &placement, outcome.duration);
                }
                self.learn_sizes(endpoint, estimates, outcome);
            }
        }
        let computed = match outcome.ending {
            Ending::Served => true,
            Ending::Abandoned => {
                self.answered || now.ms_since(self.sent) > self.placement.map_or(0.0, |placement| placement.work)
            }
            Ending::Rejected | Ending::ModelNotFound | Ending::Failed | Ending::Unreachable => false,
        };
        self.release(pool, computed, now);
    }

    /// Corrects the index from the server's count of cached tokens. Returns whether the index was about right.
    fn learn_cache(&self, endpoint: &mut EndpointState, placement: &Placement, usage: Usage) -> bool {
        let (Some(tokens @ 1..), Some(cached)) = (usage.prompt_tokens, usage.cached_tokens) else { return true };
        endpoint.reports_hits |= cached > 0;
        let believed = f64::from(placement.hit.bytes) / f64::from(self.size.bytes.max(1)) * f64::from(tokens);
        let missed = believed - f64::from(cached);
        // Bytes are a rough measure of tokens, and engines cache whole blocks only.
        let tolerance = f64::from(tokens / 4).max(256.0);
        if let Some(since) = placement.hit.idle_since.filter(|_| missed > tolerance && endpoint.reports_hits) {
            endpoint.index.forget_until(since);
        }
        missed.abs() <= tolerance || !endpoint.reports_hits
    }

    fn learn_speed(
        &self,
        endpoint: &mut EndpointState,
        estimates: &mut PoolEstimates,
        placement: &Placement,
        duration: Option<Duration>,
    ) {
        let Some(taken) = self.first_token.or(duration).filter(|_| placement.work >= MIN_TELLING_WORK) else { return };
        let ratio = ms(taken) / placement.work_to_first_token;
        // A response that is not streamed only shows that the prefill took no longer than the whole.
        if self.first_token.is_none() && ratio >= endpoint.slowness.within(&estimates.slowness) {
            return;
        }
        let weight = (placement.work / FULL_SAMPLE_WORK).min(1.0) * placement.work / placement.work_to_first_token;
        if endpoint.slowness.known().is_none() {
            endpoint.slowness.start_from(&estimates.slowness);
        }
        endpoint.slowness.add(ratio, weight);
        estimates.slowness.add(ratio, weight);
    }

    fn learn_sizes(&self, endpoint: &mut EndpointState, estimates: &mut PoolEstimates, outcome: &Outcome) {
        let bytes = f64::from(self.prompt.bytes());
        // A chat template adds tokens of its own, which would swamp a short prompt.
        if let Some(tokens @ 1..) = outcome.usage.prompt_tokens.filter(|_| bytes >= FULL_SAMPLE_BYTES / 8.0) {
            let ratio = (f64::from(tokens) / bytes).clamp(0.1, 1.0);
            let weight = (bytes / FULL_SAMPLE_BYTES).min(1.0);
            if endpoint.tokens_per_byte.known().is_none() {
                endpoint.tokens_per_byte = Mean::assuming(estimates.tokens_per_byte.get());
            }
            endpoint.tokens_per_byte.add(ratio, weight);
            estimates.tokens_per_byte.add(ratio, weight);
        }
        if let Some(tokens) = self.output_tokens(outcome) {
            estimates.output_tokens.add(f64::from(tokens.min(1 << 15)), 1.0);
        }
    }

    /// Without a count from the server, a stream has about a token in each chunk.
    pub fn output_tokens(&self, outcome: &Outcome) -> Option<u32> {
        outcome.usage.output_tokens.or(self.first_token.map(|_| outcome.chunks))
    }
}
