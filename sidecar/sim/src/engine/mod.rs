//! One inference engine with continuous batching, chunked prefill and a prefix cache. It has no clock: its owner asks
//! how long the next step takes, lets that time pass, and collects what the step produced.

mod cache;
mod events;
mod spec;
#[cfg(test)]
mod tests;
mod transfers;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use usher_picker::cache::{CacheEvent, Tier};

use self::{
    cache::{Cache, Lease},
    events::Events,
    transfers::Transfers,
};
pub use self::{
    spec::{Hardware, Limits},
    transfers::Part,
};
use crate::Content;

// An 8B model on one H100, in milliseconds.
pub const STEP_MS: f64 = 7.0;
pub const PREFILL_MS_PER_TOKEN: f64 = 0.025;
pub const PREFILL_MS_PER_TOKEN_PAIR: f64 = 1e-6;
/// 128 KiB at 25 GB a second.
const RESTORE_MS_PER_TOKEN: f64 = 0.005;
pub const DECODE_MS_PER_SEQUENCE: f64 = 0.005;
pub const DECODE_MS_PER_CONTEXT_TOKEN: f64 = 6e-5;

/// What an engine has done since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub generated_tokens: u64,
    /// Of finished requests, as vLLM counts: the prompt tokens that were computed, and the time from each request's
    /// first step to its first token.
    pub prefilled_tokens: u64,
    pub prefill_time: Duration,
}

#[derive(Clone, Debug)]
pub struct Job {
    pub id: u64,
    pub prompt: Content,
    pub output_tokens: u32,
}

impl Job {
    /// The room that the job takes in the KV cache if it shares nothing.
    pub fn kv_tokens(&self) -> u64 {
        u64::from(self.prompt.tokens()) + u64::from(self.output_tokens)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    FirstToken { id: u64, cached_tokens: u32 },
    Finished { id: u64 },
}

#[derive(Debug)]
struct Sequence {
    id: u64,
    lease: Lease,
    /// What the CPU tier had, beyond what the GPU had.
    restored_tokens: u32,
    prompt_tokens: u32,
    output_tokens: u32,
    /// How much of the prompt is computed once the step under way ends.
    computed: u32,
    prefill_time: Duration,
}

impl Sequence {
    /// The last token of a prompt is always computed, since that yields the first of the response.
    fn cached_tokens(&self) -> u32 {
        (self.lease.found_tokens + self.restored_tokens).min(self.prompt_tokens - 1)
    }

    fn final_context(&self) -> u64 {
        u64::from(self.prompt_tokens) + u64::from(self.output_tokens)
    }
}

#[derive(Debug)]
pub struct Engine {
    hardware: Hardware,
    limits: Limits,
    totals: Totals,
    cache: Cache,
    offload: Option<Cache>,
    events: Events,
    transfers: Transfers<Sequence>,
    /// The tokens that the next step loads from the CPU.
    restoring: u32,
    waiting: VecDeque<Job>,
    /// The first waiting request did not fit, and no request has left since.
    full: bool,
    /// Those whose cache has come since the last step began.
    received: Vec<Sequence>,
    prefilling: VecDeque<Sequence>,
    /// Keyed by the step that ends each sequence, and its id. A step thus costs the same however many are decoding.
    decoding: BTreeMap<(u64, u64), Sequence>,
    decoding_context: u64,
    steps: u64,
}

impl Engine {
    pub fn new(hardware: Hardware, limits: Limits) -> Self {
        let cache = |tokens| {
            let mut cache = Cache::new(tokens);
            cache.removed = limits.publishes_events.then(Vec::new);
            cache
        };
        Self {
            hardware,
            limits,
            totals: Totals::default(),
            cache: cache(hardware.kv_tokens),
            offload: (limits.offload_tokens > 0).then(|| cache(limits.offload_tokens)),
            events: Events::default(),
            transfers: Transfers::default(),
            restoring: 0,
            waiting: VecDeque::new(),
            full: false,
            received: Vec::new(),
            prefilling: VecDeque::new(),
            decoding: BTreeMap::new(),
            decoding_context: 0,
            steps: 0,
        }
    }

    pub fn hardware(&self) -> Hardware {
        self.hardware
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Its KV events since the last call, each store with the id of its job.
    pub fn take_events(&mut self) -> Vec<(Option<u64>, CacheEvent)> {
        self.events.note_removals(&mut self.cache, Tier::Gpu);
        std::mem::take(&mut self.events.0)
    }

    /// From the next step on, the engine is `factor` times as fast as it was.
    pub fn change_speed(&mut self, factor: f64) {
        self.hardware.prefill_speed *= factor;
        self.hardware.decode_speed *= factor;
    }

    pub fn waiting(&self) -> u32 {
        (self.waiting.len() + self.transfers.incoming.len()) as u32
    }

    pub fn running(&self) -> u32 {
        (self.prefilling.len() + self.decoding.len()) as u32
    }

    /// The share of the KV cache that running requests hold.
    pub fn kv_usage(&self) -> f64 {
        self.cache.usage()
    }

    /// The requests that have had their first token and not yet their last.
    pub fn decoding(&self) -> impl Iterator<Item = u64> {
        self.decoding.values().map(|sequence| sequence.id)
    }

    /// Queues a request, and says so, unless it is larger than the context limit or the whole KV cache.
    #[must_use]
    pub fn submit(&mut self, mut job: Job) -> bool {
        job.output_tokens = job.output_tokens.max(1);
        let fits = job.kv_tokens() <= self.hardware.kv_tokens.min(self.limits.context_tokens.into());
        if !self.limits.prefix_caching {
            job.prompt = job.prompt.salted(job.id);
        }
        self.waiting.extend(fits.then_some(job));
        fits
    }

    /// The same for one part of a request.
    #[must_use]
    pub fn submit_part(&mut self, job: Job, part: Part) -> bool {
        let id = job.id;
        let fits = self.submit(if part == Part::Prefill { Job { output_tokens: 1, ..job } } else { job });
        self.transfers.parts.extend(fits.then_some((id, part)));
        fits
    }

    /// The jobs that have got room since the last call, each with the tokens that another engine must send for it.
    pub fn take_wanted(&mut self) -> Vec<(u64, u32)> {
        std::mem::take(&mut self.transfers.wanted)
    }

    /// Those tokens have come.
    pub fn receive(&mut self, id: u64) {
        if let Some(mut sequence) = self.transfers.incoming.remove(&id) {
            sequence.restored_tokens = sequence.prompt_tokens - sequence.lease.found_tokens;
            sequence.computed = sequence.cached_tokens();
            self.received.push(sequence);
        }
    }

    /// The blocks that were kept for another engine are free.
    pub fn let_go(&mut self, id: u64) {
        if let Some(lease) = self.transfers.outgoing.remove(&id) {
            self.cache.release(lease, 0);
            self.full = false;
        }
    }

    /// Drops a request whose client has left. Call it between steps.
    pub fn abort(&mut self, id: u64) {
        self.full = false;
        self.waiting.retain(|job| job.id != id);
        self.transfers.parts.remove(&id);
        self.let_go(id);
        let received = self.received.extract_if(.., |sequence| sequence.id == id);
        for sequence in self.transfers.incoming.remove(&id).into_iter().chain(received) {
            self.cache.release(sequence.lease, sequence.prompt_tokens - sequence.computed);
        }
        let place = self.prefilling.iter().position(|sequence| sequence.id == id);
        if let Some(sequence) = place.and_then(|place| self.prefilling.remove(place)) {
            self.cache.release(sequence.lease, sequence.prompt_tokens - sequence.computed);
        }
        for ((last_step, _), sequence) in self.decoding.extract_if(.., |&(_, other), _| other == id) {
            self.decoding_context -= sequence.final_context() - (last_step - self.steps);
            self.cache.release(sequence.lease, 0);
        }
    }

    /// Plans a step, decodes first and then prefill in order of arrival, and says how long it takes. `None` if idle.
    pub fn begin_step(&mut self) -> Option<Duration> {
        let mut budget = self.limits.batch_tokens.saturating_sub(self.decoding.len() as u32);
        let mut prefill_ms = 0.0;
        let mut next = 0;
        self.prefilling.extend(self.received.drain(..));
        while budget > 0 && (next < self.prefilling.len() || self.admit()) {
            let Some(sequence) = self.prefilling.get_mut(next) else { continue };
            let chunk = budget.min(sequence.prompt_tokens - sequence.computed);
            let mean_context = f64::from(sequence.computed) + f64::from(chunk) / 2.0;
            prefill_ms += f64::from(chunk) * (PREFILL_MS_PER_TOKEN + PREFILL_MS_PER_TOKEN_PAIR * mean_context);
            sequence.computed += chunk;
            budget -= chunk;
            next += 1;
        }
        prefill_ms += f64::from(std::mem::take(&mut self.restoring)) * RESTORE_MS_PER_TOKEN;
        let decode_ms = STEP_MS
            + DECODE_MS_PER_SEQUENCE * self.decoding.len() as f64
            + DECODE_MS_PER_CONTEXT_TOKEN * self.decoding_context as f64;
        let ms = prefill_ms / self.hardware.prefill_speed + decode_ms / self.hardware.decode_speed;
        let step = Duration::from_nanos((ms * 1e6) as u64);
        self.prefilling.iter_mut().for_each(|sequence| sequence.prefill_time += step);
        (self.running() > 0).then_some(step)
    }

    /// Ends the step that [`Self::begin_step`] planned.
    pub fn end_step(&mut self, mut report: impl FnMut(Progress)) {
        self.steps += 1;
        self.decoding_context += self.decoding.len() as u64;
        while let Some(sequence) = self.prefilling.pop_front_if(|first| first.computed == first.prompt_tokens) {
            report(Progress::FirstToken { id: sequence.id, cached_tokens: sequence.cached_tokens() });
            self.decoding_context += u64::from(sequence.prompt_tokens) + 1;
            self.decoding.insert((self.steps + u64::from(sequence.output_tokens) - 1, sequence.id), sequence);
        }
        self.totals.generated_tokens += self.decoding.len() as u64;
        while let Some(entry) = self.decoding.first_entry().filter(|entry| entry.key().0 <= self.steps) {
            let sequence = entry.remove();
            report(Progress::Finished { id: sequence.id });
            self.totals.prefilled_tokens += u64::from(sequence.prompt_tokens - sequence.cached_tokens());
            self.totals.prefill_time += sequence.prefill_time;
            self.decoding_context -= sequence.final_context();
            if self.transfers.parts.remove(&sequence.id).is_some() {
                self.transfers.outgoing.insert(sequence.id, sequence.lease);
            } else {
                self.cache.release(sequence.lease, 0);
                self.full = false;
            }
        }
    }

    /// Starts the first waiting request if it fits. All before it finish their prefill in this step, so what it finds
    /// in the cache is computed by the time that it is needed.
    fn admit(&mut self) -> bool {
        let has_room = !self.full && self.running() < self.limits.slots;
        let Some(job) = self.waiting.front().filter(|_| has_room) else { return false };
        let Some(lease) = self.cache.lease(&job.prompt, job.output_tokens) else {
            self.full = true;
            return false;
        };
        let offloaded = self.offload.as_mut().and_then(|offload| {
            let copy = offload.lease(&job.prompt, 0)?;
            let found = copy.found_tokens;
            offload.release(copy, 0);
            Some(found)
        });
        if self.limits.publishes_events {
            self.events.note_removals(&mut self.cache, Tier::Gpu);
            self.events.note_store(job.id, &job.prompt, lease.found_tokens, Tier::Gpu);
            if let Some((offload, found)) = self.offload.as_mut().zip(offloaded) {
                self.events.note_removals(offload, Tier::Cpu);
                self.events.note_store(job.id, &job.prompt, found, Tier::Cpu);
            }
        }
        let restored_tokens = offloaded.unwrap_or(0).saturating_sub(lease.found_tokens);
        self.restoring += restored_tokens;
        let prompt_tokens = job.prompt.tokens();
        let output_tokens = job.output_tokens;
        let mut sequence = Sequence {
            id: job.id,
            lease,
            restored_tokens,
            prompt_tokens,
            output_tokens,
            computed: 0,
            prefill_time: Duration::ZERO,
        };
        sequence.computed = sequence.cached_tokens();
        if self.transfers.parts.get(&job.id) == Some(&Part::Decode) {
            self.transfers.parts.remove(&job.id);
            self.transfers.wanted.push((job.id, prompt_tokens - sequence.computed));
            self.transfers.incoming.insert(job.id, sequence);
        } else {
            self.prefilling.push_back(sequence);
        }
        self.waiting.pop_front();
        true
    }
}
