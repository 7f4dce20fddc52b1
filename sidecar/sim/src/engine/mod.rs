//! One inference engine with continuous batching, chunked prefill, a prefix cache and preemption. It has no clock: its
//! owner asks how long the next step takes, lets that time pass, and collects what the step produced.

mod cache;
mod events;
mod profile;
mod sequence;
mod spec;
mod table;
#[cfg(test)]
mod tests;
mod transfers;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use fastrand::Rng;
use usher_picker::cache::{CacheEvent, Tier};

use self::{
    cache::Cache,
    events::Events,
    sequence::{Sequence, Task},
    transfers::Transfers,
};
pub use self::{
    profile::{DecodeTimes, PrefillTimes, Profile, ProfileFile},
    sequence::Job,
    spec::{Batch, Hardware, Limits},
    transfers::Part,
};

/// 128 KiB at 25 GB a second.
const RESTORE_MS_PER_TOKEN: f64 = 0.005;

/// What an engine has done since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub generated_tokens: u64,
    pub preemptions: u64,
    /// Of finished requests, as vLLM counts: the prompt tokens that were computed, and the time from each request's
    /// first step to its first token.
    pub prefilled_tokens: u64,
    pub prefill_time: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    FirstToken { id: u64, cached_tokens: u32 },
    Finished { id: u64 },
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
    waiting: VecDeque<Task>,
    /// The first waiting request did not fit, and no request has left since.
    full: bool,
    /// Those whose cache has come since the last step began.
    received: Vec<Sequence>,
    prefilling: VecDeque<Sequence>,
    /// Keyed by the step that ends each sequence, and its id. A step thus costs the same however many are decoding.
    decoding: BTreeMap<(u64, u64), Sequence>,
    decoding_context: u64,
    steps: u64,
    admitted: u64,
    rng: Rng,
}

impl Engine {
    /// The `seed` is that of its jitter.
    pub fn new(hardware: Hardware, limits: Limits, seed: u64) -> Self {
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
            admitted: 0,
            rng: Rng::with_seed(seed),
        }
    }

    pub fn hardware(&self) -> Hardware {
        self.hardware
    }

    pub fn limits(&self) -> Limits {
        self.limits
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

    /// The requests that get a token from the step under way, unless that is their first.
    pub fn decoding(&self) -> impl Iterator<Item = u64> {
        let resumes = |it: &&Sequence| it.task.generated > 0 && it.computed == it.task.context();
        self.decoding.values().chain(self.prefilling.iter().filter(resumes)).map(|sequence| sequence.task.job.id)
    }

    /// Queues a request, and says so, unless it is larger than the context limit or the whole KV cache.
    #[must_use]
    pub fn submit(&mut self, mut job: Job) -> bool {
        job.output_tokens = job.output_tokens.max(1);
        let fits = job.kv_tokens() <= self.hardware.kv_tokens.min(self.limits.context_tokens.into());
        if !self.limits.prefix_caching {
            job.prompt = job.prompt.salted(job.id);
        }
        self.waiting.extend(fits.then(|| job.into()));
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
            sequence.skip(u32::MAX);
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
        self.waiting.retain(|task| task.job.id != id);
        self.transfers.parts.remove(&id);
        self.let_go(id);
        let is_it = |sequence: &Sequence| sequence.task.job.id == id;
        let decoding = self.decoding.keys().find(|key| key.1 == id).copied();
        let found = [
            decoding.and_then(|key| self.stop_decoding(key)),
            self.transfers.incoming.remove(&id),
            self.received.iter().position(is_it).map(|place| self.received.remove(place)),
            self.prefilling.iter().position(is_it).and_then(|place| self.prefilling.remove(place)),
        ];
        found.into_iter().flatten().for_each(|sequence| drop(sequence.release(&mut self.cache)));
    }

    /// Plans a step, decodes first and then prefill in order of arrival, and says how long it takes. `None` if idle.
    pub fn begin_step(&mut self) -> Option<Duration> {
        self.prefilling.extend(self.received.drain(..));
        while !self.cache.grow(self.decoding.len() as u64) {
            self.preempt();
        }
        let mut budget = self.limits.batch_tokens.saturating_sub(self.decoding.len() as u32);
        let mut prefill = Batch::default();
        let mut next = 0;
        while budget > 0 && (next < self.prefilling.len() || self.admit()) {
            let Some(sequence) = self.prefilling.get_mut(next) else { continue };
            let chunk = budget.min(sequence.task.context() - sequence.computed);
            prefill.add_chunk(chunk, sequence.computed);
            sequence.computed += chunk;
            budget -= chunk;
            next += 1;
        }
        if self.running() == 0 {
            return None;
        }
        let decode = Batch { size: self.decoding.len() as u64, context: self.decoding_context as i64 };
        let restoring = f64::from(std::mem::take(&mut self.restoring)) * RESTORE_MS_PER_TOKEN;
        let ms = self.hardware.step_ms(prefill, decode) + restoring / self.hardware.prefill_speed;
        let step =
            Duration::from_nanos((ms * (1.0 + self.hardware.jitter * (2.0 * self.rng.f64() - 1.0)) * 1e6) as u64);
        self.prefilling.iter_mut().filter(|it| it.task.generated == 0).for_each(|it| it.task.prefill_time += step);
        Some(step)
    }

    /// Ends the step that [`Self::begin_step`] planned.
    pub fn end_step(&mut self, mut report: impl FnMut(Progress)) {
        self.steps += 1;
        self.decoding_context += self.decoding.len() as u64;
        while let Some(sequence) = self.prefilling.pop_front_if(|first| first.computed == first.task.context()) {
            let Task { job: Job { id, output_tokens, .. }, generated, cached_tokens, .. } = sequence.task;
            if generated == 0 {
                report(Progress::FirstToken { id, cached_tokens });
            }
            self.decoding_context += u64::from(sequence.task.context()) + 1;
            self.decoding.insert((self.steps + u64::from(output_tokens - generated) - 1, id), sequence);
        }
        self.totals.generated_tokens += self.decoding.len() as u64;
        while let Some(key @ (_, id)) = self.decoding.keys().next().copied().filter(|key| key.0 <= self.steps)
            && let Some(sequence) = self.stop_decoding(key)
        {
            report(Progress::Finished { id });
            self.totals.prefilled_tokens += u64::from(sequence.task.job.prompt.tokens() - sequence.task.cached_tokens);
            self.totals.prefill_time += sequence.task.prefill_time;
            if self.transfers.parts.remove(&id).is_some() {
                self.cache.shrink(sequence.output_room);
                self.transfers.outgoing.insert(id, sequence.lease);
            } else {
                sequence.release(&mut self.cache);
                self.full = false;
            }
        }
    }

    /// Takes a sequence out of the batch, with its output brought up to date.
    fn stop_decoding(&mut self, key @ (last_step, _): (u64, u64)) -> Option<Sequence> {
        let mut sequence = self.decoding.remove(&key)?;
        sequence.task.generated = sequence.task.job.output_tokens - (last_step - self.steps) as u32;
        sequence.output_room = sequence.task.generated;
        self.decoding_context -= u64::from(sequence.task.context());
        Some(sequence)
    }

    /// As vLLM does when the output has filled the cache: the request that started last gives up its room, and is the
    /// first to start again. It must then compute whatever has left the cache.
    fn preempt(&mut self) {
        let latest = self.prefilling.pop_back().or_else(|| {
            let (&key, _) = self.decoding.iter().max_by_key(|(_, sequence)| sequence.serial)?;
            self.stop_decoding(key)
        });
        if let Some(sequence) = latest {
            self.waiting.push_front(sequence.release(&mut self.cache));
            self.totals.preemptions += 1;
            self.full = true;
        }
    }

    /// Starts the first waiting request if it fits. All before it finish their prefill in this step, so what it finds
    /// in the cache is computed by the time that it is needed.
    fn admit(&mut self) -> bool {
        let has_room = !self.full && self.running() < self.limits.slots;
        let Some(task) = self.waiting.pop_front_if(|_| has_room) else { return false };
        let job = &task.job;
        let output_room = task.generated + 1;
        let Some(lease) = self.cache.lease(&job.prompt, output_room) else {
            self.waiting.push_front(task);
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
        self.admitted += 1;
        let id = job.id;
        let mut sequence = Sequence { task, lease, computed: 0, output_room, serial: self.admitted };
        sequence.skip(sequence.lease.found_tokens + restored_tokens);
        if self.transfers.parts.get(&id) == Some(&Part::Decode) {
            self.transfers.parts.remove(&id);
            self.transfers.wanted.push((id, sequence.task.context() - sequence.computed));
            self.transfers.incoming.insert(id, sequence);
        } else {
            self.prefilling.push_back(sequence);
        }
        true
    }
}
