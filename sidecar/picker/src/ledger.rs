//! The requests in flight: what each adds to its pod, and what its reports teach.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use crate::{
    Ending, Outcome, Prompt, Usage,
    clock::{Moment, ms},
    demand::Size,
    engine::{self, Mean, Norms},
    index::Hit,
    pod::{Pod, PodId, Ticket},
    pool::Pool,
    queue::LaneId,
};

/// In a prefill shorter than this, the network and the engine's step hide the speed.
const MIN_TELLING_WORK: f64 = 10.0;
/// A prefill or a prompt of this size is a full sample.
const FULL_SAMPLE_WORK: f64 = 200.0;
const FULL_SAMPLE_BYTES: f64 = 8192.0;

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Picked { lane: LaneId, model: Option<Arc<str>>, streamed: bool },
    Adopted,
    Remote,
}

#[derive(Debug)]
pub(crate) struct Booking {
    pub address: SocketAddr,
    pub source: Source,
    pub prompt: Arc<Prompt>,
    pub size: Size,
    pub sent: Moment,
    answered: bool,
    /// How long its first token took, if it is streamed. Only a good ending shows that this was a token.
    first_token: Option<Duration>,
    /// None while the address is not one of the pool's.
    seat: Option<Seat>,
}

#[derive(Clone, Copy, Debug)]
struct Seat {
    pod: PodId,
    hit: Hit,
    ticket: Ticket,
    /// Its own prefill, and all that stood between it and its first token, in reference milliseconds.
    work: f64,
    work_to_first_token: f64,
}

impl Booking {
    /// It counts as load once it is seated.
    pub fn new(address: SocketAddr, source: Source, prompt: Arc<Prompt>, size: Size, now: Moment) -> Self {
        Self { address, source, prompt, size, sent: now, answered: false, first_token: None, seat: None }
    }

    pub fn is_seated(&self) -> bool {
        self.seat.is_some()
    }

    fn opaque_bytes(&self) -> u64 {
        u64::from(self.size.bytes - self.prompt.bytes())
    }

    fn uncached_bytes(&self, seat: &Seat) -> u64 {
        u64::from(self.size.bytes.saturating_sub(seat.hit.bytes))
    }

    /// Its pod, unless that has been replaced or forgotten.
    pub fn pod<'a>(&self, pool: &'a mut Pool) -> Option<(&'a mut Pod, &'a mut Norms)> {
        let id = self.seat?.pod;
        pool.at(self.address).filter(|(pod, _)| pod.id == id)
    }

    /// Adds it to the pod at its address, if it is on none yet.
    pub fn seat(&mut self, pool: &mut Pool, now: Moment) {
        let Some((pod, norms)) = pool.at(self.address).filter(|_| self.seat.is_none()) else { return };
        let hit = pod.pin(&self.prompt, norms, now);
        let [tokens, cached] = [self.prompt.bytes(), hit.bytes].map(|n| f64::from(n) * norms.tokens_per_byte.get());
        let work = if self.answered { 0.0 } else { engine::prefill(tokens, cached) };
        let slowness = pod.slowness.within(&norms.slowness);
        // It waits for half of the step under way, and its own step carries the decodes too.
        let step = engine::STEP_MS + engine::CONTEXT_MS * pod.load.context_bytes as f64 * norms.tokens_per_byte.get();
        let work_to_first_token = pod.backlog.ms(now) / slowness + work + 1.5 * step;
        let seat = Seat { pod: pod.id, hit, ticket: pod.backlog.push(work * slowness, now), work, work_to_first_token };

        pod.load.requests += 1;
        pod.load.context_bytes += u64::from(self.size.bytes);
        pod.load.opaque_bytes += self.opaque_bytes();
        pod.load.output_tokens += u64::from(self.size.output_tokens);
        if !self.answered {
            pod.load.unanswered += 1;
            pod.load.unanswered_bytes += self.uncached_bytes(&seat);
        }
        pod.gauges.note_requests(pod.load.requests);
        pod.hit_ratio.add(cached, tokens);
        norms.hit_ratio.add(cached, tokens);
        if let Some(since) = hit.idle_since {
            norms.reuse_gap.add(now.ms_since(since) * cached, cached);
        }
        self.seat = Some(seat);
    }

    /// Takes it off its pod. Its prompt stays in the index only if it was `computed`.
    pub fn unseat(&mut self, pool: &mut Pool, computed: bool, now: Moment) {
        if let (Some((pod, norms)), Some(seat)) = (self.pod(pool), self.seat) {
            if computed {
                pod.trim(norms);
            }
            pod.index.unpin(&self.prompt, computed.then_some(now));
            pod.gauges.slots.note_end();
            pod.load.requests -= 1;
            pod.load.context_bytes -= u64::from(self.size.bytes);
            pod.load.opaque_bytes -= self.opaque_bytes();
            pod.load.output_tokens -= u64::from(self.size.output_tokens);
            if !self.answered {
                pod.load.unanswered -= 1;
                pod.load.unanswered_bytes -= self.uncached_bytes(&seat);
                pod.backlog.cancel(seat.ticket, now);
            }
            if pod.load.requests == 0 {
                pod.backlog.clear();
                pod.index.check_unpinned();
            }
        }
        self.seat = None;
    }

    /// The reply has begun.
    pub fn answer(&mut self, pool: &mut Pool, after: Option<Duration>, now: Moment) {
        if std::mem::replace(&mut self.answered, true) {
            return;
        }
        let (Some((pod, norms)), Some(seat)) = (self.pod(pool), self.seat) else { return };
        pod.load.unanswered -= 1;
        pod.load.unanswered_bytes -= self.uncached_bytes(&seat);
        match (&self.source, after) {
            (Source::Picked { streamed: true, .. }, Some(after)) => {
                pod.backlog.done_at(seat.ticket, now.min(self.sent + after));
                self.first_token = Some(after);
            }
            _ => pod.backlog.done_by(seat.ticket, now),
        }
        pod.trim(norms);
    }

    pub fn close(mut self, pool: &mut Pool, outcome: &Outcome, now: Moment) {
        if outcome.ending == Ending::Served {
            self.answer(pool, None, now);
            if let (Some((pod, norms)), Some(seat)) = (self.pod(pool), self.seat) {
                let foreseen = self.learn_cache(pod, &seat, outcome.usage);
                if foreseen && matches!(self.source, Source::Picked { .. }) {
                    self.learn_speed(pod, norms, &seat, outcome.duration);
                }
                self.learn_sizes(pod, norms, outcome);
            }
        }
        let computed = match outcome.ending {
            Ending::Served => true,
            Ending::Abandoned => self.answered || now.ms_since(self.sent) > self.seat.map_or(0.0, |seat| seat.work),
            Ending::Rejected | Ending::ModelNotFound | Ending::Failed | Ending::Unreachable => false,
        };
        self.unseat(pool, computed, now);
    }

    /// Corrects the index from the server's count of cached tokens. Returns whether the index was about right.
    fn learn_cache(&self, pod: &mut Pod, seat: &Seat, usage: Usage) -> bool {
        let (Some(tokens @ 1..), Some(cached)) = (usage.prompt_tokens, usage.cached_tokens) else { return true };
        pod.reports_hits |= cached > 0;
        let believed = f64::from(seat.hit.bytes) / f64::from(self.size.bytes.max(1)) * f64::from(tokens);
        let missed = believed - f64::from(cached);
        // Bytes are a rough measure of tokens, and engines cache whole blocks only.
        let tolerance = f64::from(tokens / 4).max(256.0);
        if let Some(since) = seat.hit.idle_since.filter(|_| missed > tolerance && pod.reports_hits) {
            pod.index.forget_until(since);
        }
        missed.abs() <= tolerance || !pod.reports_hits
    }

    fn learn_speed(&self, pod: &mut Pod, norms: &mut Norms, seat: &Seat, duration: Option<Duration>) {
        let Some(taken) = self.first_token.or(duration).filter(|_| seat.work >= MIN_TELLING_WORK) else { return };
        let ratio = ms(taken) / seat.work_to_first_token;
        // A reply that is not streamed only shows that the prefill took no longer than the whole.
        if self.first_token.is_none() && ratio >= pod.slowness.within(&norms.slowness) {
            return;
        }
        let weight = (seat.work / FULL_SAMPLE_WORK).min(1.0) * seat.work / seat.work_to_first_token;
        if pod.slowness.known().is_none() {
            pod.slowness.start_from(&norms.slowness);
        }
        pod.slowness.add(ratio, weight);
        norms.slowness.add(ratio, weight);
    }

    fn learn_sizes(&self, pod: &mut Pod, norms: &mut Norms, outcome: &Outcome) {
        let bytes = f64::from(self.prompt.bytes());
        // A chat template adds tokens of its own, which would swamp a short prompt.
        if let Some(tokens @ 1..) = outcome.usage.prompt_tokens.filter(|_| bytes >= FULL_SAMPLE_BYTES / 8.0) {
            let ratio = (f64::from(tokens) / bytes).clamp(0.1, 1.0);
            let weight = (bytes / FULL_SAMPLE_BYTES).min(1.0);
            if pod.tokens_per_byte.known().is_none() {
                pod.tokens_per_byte = Mean::assuming(norms.tokens_per_byte.get());
            }
            pod.tokens_per_byte.add(ratio, weight);
            norms.tokens_per_byte.add(ratio, weight);
        }
        if let Some(tokens) = self.output_tokens(outcome) {
            norms.output_tokens.add(f64::from(tokens.min(1 << 15)), 1.0);
        }
    }

    /// Without a count from the server, a stream has about a token in each chunk.
    pub fn output_tokens(&self, outcome: &Outcome) -> Option<u32> {
        outcome.usage.output_tokens.or(self.first_token.map(|_| outcome.chunks))
    }
}
