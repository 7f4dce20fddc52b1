//! Steps the engine by the real clock, and passes its tokens to the responses that wait for them.

use std::{
    collections::{BTreeMap, VecDeque},
    convert::Infallible,
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use usher_picker::cache::{CacheEvent, Session};
use usher_sim::{
    Server,
    engine::{Engine, Job, Part, Progress, Totals},
};

use super::{Options, faults::Fault, metrics::Readings, publisher::Publisher};

const MAX_REQUESTS: usize = 20_000;
/// How often a stopped engine looks whether it may go on.
const STOPPED_TICK: Duration = Duration::from_millis(10);

/// How far a request has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Output {
    pub tokens: u32,
    pub cached_tokens: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("The prompt and its output take {needed} tokens, and {limit} holds {capacity}.")]
    TooLong { needed: u64, limit: &'static str, capacity: u64 },
    #[error("The server holds {MAX_REQUESTS} requests already.")]
    Full,
}

#[derive(Debug)]
struct Order {
    output: watch::Sender<Output>,
    streamed: bool,
    prompt_tokens: u32,
    adapter: Option<String>,
    session: Option<Session>,
    /// Whether another server has computed its prompt.
    receives: bool,
}

#[derive(Debug)]
struct State {
    engine: Engine,
    orders: HashMap<u64, Order>,
    /// Requests that the engine has yet to get: they are new, or their adapter has no slot.
    held: VecDeque<Job>,
    /// How many requests in the engine use each adapter that has a slot.
    slots: BTreeMap<String, usize>,
    /// When the cache of each request that waits for one will have crossed the link, in order.
    transfers: VecDeque<(Instant, u64)>,
    readings: Readings,
}

#[derive(Debug)]
pub struct Machine {
    state: Mutex<State>,
    options: Options,
    work: Notify,
    rank: u16,
    pub publisher: Option<Publisher>,
}

impl Machine {
    pub fn new(options: &Options, rank: u16, publisher: Option<Publisher>) -> Self {
        let state = State {
            engine: options.engine(),
            orders: HashMap::default(),
            held: VecDeque::new(),
            slots: BTreeMap::new(),
            transfers: VecDeque::new(),
            readings: Readings::default(),
        };
        Self { state: Mutex::new(state), options: options.clone(), work: Notify::new(), rank, publisher }
    }

    /// The channel closes after the last token, and wakes its reader before that only if the response is streamed.
    /// Dropping the receiver aborts the request.
    pub fn submit(
        &self,
        job: Job,
        adapter: Option<String>,
        session: Option<Session>,
        streamed: bool,
        receives: bool,
    ) -> Result<watch::Receiver<Output>, Refusal> {
        let mut state = self.state.lock();
        let needed = job.kv_tokens();
        let capacity = self.options.context_tokens();
        if needed > capacity {
            let limit = if capacity < self.options.kv_tokens() { "the context" } else { "the KV cache" };
            return Err(Refusal::TooLong { needed, limit, capacity });
        }
        if state.orders.len() >= MAX_REQUESTS {
            return Err(Refusal::Full);
        }
        let (output, receiver) = watch::channel(Output::default());
        state
            .orders
            .insert(job.id, Order { output, streamed, prompt_tokens: job.prompt.tokens(), adapter, session, receives });
        state.held.push_back(job);
        self.work.notify_one();
        Ok(receiver)
    }

    pub fn readings(&self) -> Readings {
        let state = self.state.lock();
        Readings {
            running: state.engine.running(),
            waiting: state.engine.waiting() + state.held.len() as u32,
            kv_usage: state.engine.kv_usage(),
            adapters: state.orders.values().filter_map(|order| order.adapter.clone()).collect(),
            totals: state.engine.totals(),
            ..state.readings
        }
    }

    pub async fn run(&self) -> Infallible {
        let Some(publisher) = &self.publisher else { return self.step().await };
        tokio::select! {
            never = self.step() => never,
            never = publisher.serve() => never,
        }
    }

    async fn step(&self) -> Infallible {
        // Each step is timed from the planned end of the last, so that late timers do not add up to a slower engine.
        let mut clock = Instant::now();
        loop {
            while let Some(fault @ (Fault::Hang | Fault::Sleep)) = self.options.faults.current() {
                tokio::time::sleep(STOPPED_TICK).await;
                clock = Instant::now();
                let engine = &mut self.state.lock().engine;
                if fault == Fault::Sleep && engine.running() + engine.waiting() == 0 {
                    let used = std::mem::replace(engine, self.options.engine()).totals() != Totals::default();
                    let clear = usher_kv_events::encode(&[CacheEvent::Cleared { all_tiers: true }], self.rank);
                    self.publisher
                        .iter()
                        .filter(|_| used)
                        .for_each(|publisher| publisher.publish(clear.clone().into()));
                }
            }
            let step = self.state.lock().begin_step(&self.options);
            if let Some(duration) = step {
                clock += duration;
                tokio::time::sleep_until(clock).await;
                let events = self.state.lock().take_events();
                if let Some(publisher) = self.publisher.as_ref().filter(|_| !events.is_empty()) {
                    publisher.publish(usher_kv_events::encode(&events, self.rank).into());
                }
                self.state.lock().end_step();
            } else {
                let next_transfer = self.state.lock().transfers.front().map(|&(end, _)| end + Server::TRANSFER_DELAY);
                match next_transfer {
                    Some(end) => drop(tokio::time::timeout_at(end, self.work.notified()).await),
                    None => self.work.notified().await,
                }
                clock = Instant::now();
            }
        }
    }
}

impl State {
    fn begin_step(&mut self, options: &Options) -> Option<Duration> {
        let left: Vec<_> =
            self.orders.iter().filter(|(_, order)| order.output.is_closed()).map(|(&id, _)| id).collect();
        for id in left {
            if let Some(place) = self.held.iter().position(|job| job.id == id) {
                self.held.remove(place);
                self.orders.remove(&id);
            } else {
                self.engine.abort(id);
                self.close(id);
            }
        }

        for job in std::mem::take(&mut self.held) {
            if let Some(adapter) = self.orders.get(&job.id).and_then(|order| order.adapter.as_ref()) {
                if self.slots.len() >= options.adapter_slots.into() && !self.slots.contains_key(adapter) {
                    self.held.push_back(job);
                    continue;
                }
                *self.slots.entry(adapter.clone()).or_default() += 1;
            }
            let id = job.id;
            let receives = self.orders.get(&id).is_some_and(|order| order.receives);
            let fits = if receives { self.engine.submit_part(job, Part::Decode) } else { self.engine.submit(job) };
            if !fits {
                self.close(id);
            }
        }

        let now = Instant::now();
        while let Some((_, id)) = self.transfers.pop_front_if(|(end, _)| *end + Server::TRANSFER_DELAY <= now) {
            self.engine.receive(id);
        }
        let step = self.engine.begin_step();
        for (id, tokens) in self.engine.take_wanted() {
            let link_is_free = self.transfers.back().map_or(now, |&(end, _)| end.max(now));
            self.transfers.push_back((link_is_free + options.time_on_link(tokens), id));
        }
        step
    }

    fn take_events(&mut self) -> Vec<CacheEvent> {
        let named = |(job, mut event): (Option<u64>, CacheEvent)| {
            if let CacheEvent::Stored(store) = &mut event {
                store.session = job.and_then(|job| self.orders.get(&job)?.session.clone());
            }
            event
        };
        self.engine.take_events().into_iter().map(named).collect()
    }

    fn end_step(&mut self) {
        let mut made = vec![];
        let decoding: Vec<_> = self.engine.decoding().collect();
        self.engine.end_step(|progress| made.push(progress));
        decoding.into_iter().for_each(|id| self.emit(id, 0));
        for progress in made {
            match progress {
                Progress::FirstToken { id, cached_tokens } => {
                    self.readings.prompt_tokens += self.orders.get(&id).map_or(0, |order| order.prompt_tokens.into());
                    self.readings.cached_tokens += u64::from(cached_tokens);
                    self.emit(id, cached_tokens);
                }
                Progress::Finished { id } => {
                    self.readings.finished += 1;
                    self.close(id);
                }
            }
        }
    }

    fn emit(&mut self, id: u64, cached_tokens: u32) {
        let Some(order) = self.orders.get(&id) else { return };
        self.readings.output_tokens += 1;
        order.output.send_if_modified(|output| {
            output.tokens += 1;
            output.cached_tokens += cached_tokens;
            order.streamed
        });
    }

    /// Forgets a request that was in the engine.
    fn close(&mut self, id: u64) {
        let adapter = self.orders.remove(&id).and_then(|order| order.adapter);
        self.slots.retain(|name, users| {
            *users -= usize::from(adapter.as_ref() == Some(name));
            *users > 0
        });
    }
}
