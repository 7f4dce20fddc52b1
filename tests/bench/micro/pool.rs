//! A picker in the state that it has under load.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    net::SocketAddr,
    time::{Duration, Instant},
};

use usher_picker::{
    BLOCK_BYTES, Config, Effect, Ending, Endpoint, Event, Metrics, Outcome, Picker, Prompt, QueueLimits, Request,
    RequestId,
    cache::{CacheEvent, News, Session, Store, Tag, Tagging, Tier},
};

/// 100,000 tokens.
pub const PROMPT_BYTES: usize = 400_000;
const BLOCKS: u64 = PROMPT_BYTES as u64 / BLOCK_BYTES as u64;
/// A system prompt that every pod has, so that no pod is ruled out by its first block.
const SHARED_BLOCKS: u64 = 16;

pub struct Pool {
    picker: Picker,
    now: Instant,
    serial: u64,
    open: VecDeque<RequestId>,
    most_open: usize,
    /// The blocks that each engine has stored, oldest first, if the engines publish events.
    caches: Option<HashMap<SocketAddr, Vec<u64>>>,
    routed_to: Option<SocketAddr>,
}

impl Pool {
    fn new(pods: usize) -> Self {
        let never = Duration::from_secs(1 << 30);
        let queue = QueueLimits { max_requests: usize::MAX, max_wait: never, ..QueueLimits::default() };
        let picker = Picker::new(Config { metrics_staleness: never, queue, seed: 1, ..Config::default() });
        let mut pool = Self {
            picker,
            now: Instant::now(),
            serial: 0,
            open: VecDeque::new(),
            most_open: pods / 2,
            caches: None,
            routed_to: None,
        };
        let addresses = (1..=pods as u16).map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        let endpoint = |address: SocketAddr| Endpoint::new(address.to_string(), address);
        pool.tell(Event::Endpoints(addresses.clone().map(endpoint).collect()));
        for address in addresses {
            let (waiting, running) = (Some(0), Some(0));
            let metrics =
                Metrics { waiting, running, kv_usage: Some(0.0), kv_tokens: Some(467_280), ..Metrics::default() };
            pool.tell(Event::Scraped { address, pages: vec![metrics] });
        }
        pool
    }

    /// Every index is full, and half of the pods are decoding.
    pub fn warm(pods: usize, has_events: bool) -> Self {
        let mut pool = Self::new(pods);
        pool.caches = has_events.then(HashMap::new);
        for address in Vec::from_iter(pool.picker.addresses(None).filter(|_| has_events)) {
            pool.tell(Event::Cache { address, rank: 0, news: News::Following(Tagging::Header) });
        }
        for _ in 0..pods * 40 {
            pool.time_a_pick();
        }
        pool
    }

    pub fn saturated(waiting: usize) -> Self {
        let mut pool = Self::new(8);
        for address in Vec::from_iter(pool.picker.addresses(None)) {
            for waiting in [20, 21, 20, 21] {
                pool.now += Duration::from_millis(500);
                let metrics = Metrics { waiting: Some(waiting), running: Some(8), ..Metrics::default() };
                pool.tell(Event::Scraped { address, pages: vec![metrics] });
            }
        }
        while pool.picker.queue(pool.now).requests < waiting {
            let (id, event) = pool.arrival(4);
            if !pool.tell(event) {
                pool.open.push_back(id);
            }
        }
        pool
    }

    /// The pick and its assignment. Every second prompt continues an earlier one.
    pub fn time_a_pick(&mut self) -> Duration {
        let (id, prompt, took) = loop {
            self.now += Duration::from_secs(10);
            let (id, event) = self.arrival(BLOCKS);
            let Event::Arrive { request: Request { prompt, .. }, .. } = &event else { unreachable!() };
            let (prompt, started) = (prompt.clone(), Instant::now());
            if self.tell(event) {
                break (id, prompt, started.elapsed());
            }
            // It would wait for its pod, so nothing was assigned.
            self.tell(Event::End { id, outcome: Outcome::default() });
        };

        self.publish(&prompt);
        self.tell(Event::FirstByte { id, after: None });
        self.open.push_back(id);
        if self.open.len() > self.most_open {
            self.end_oldest(Ending::Served);
        }
        took
    }

    pub fn one_comes_and_one_leaves(&mut self) {
        self.now += Duration::from_millis(10);
        let (id, event) = self.arrival(4);
        assert!(!self.tell(event), "the pool is no longer saturated");
        self.open.push_back(id);
        self.end_oldest(Ending::Abandoned);
    }

    fn arrival(&mut self, blocks: u64) -> (RequestId, Event) {
        self.serial += 1;
        let continues = self.serial.is_multiple_of(2);
        let chat = if continues { self.serial.saturating_sub(self.most_open as u64 * 2 + 1) } else { self.serial };
        let owner = |block: u64| match block {
            _ if block + 2 >= blocks => self.serial,
            ..SHARED_BLOCKS => 0,
            _ => chat,
        };
        let prompt = Prompt::chain(0, (0..blocks).map(|block| (owner(block), BLOCK_BYTES))).into();
        let id = RequestId { origin: 0, serial: self.serial };
        (id, Event::Arrive { id, request: Request { prompt, streamed: true, ..Request::default() } })
    }

    /// The engine that was last picked stores what is new of the prompt, with a block for each block of text.
    fn publish(&mut self, prompt: &Prompt) {
        let Some((address, caches)) = self.routed_to.zip(self.caches.as_mut()) else { return };
        let (cache, hashes) =
            (caches.entry(address).or_default(), Vec::from_iter(prompt.blocks().iter().map(|it| it.hash)));
        let (own, before): (HashSet<_>, HashSet<_>) =
            (hashes.iter().copied().collect(), cache.iter().copied().collect());
        let hit = hashes.iter().take_while(|hash| before.contains(hash)).count();
        cache.retain(|hash| !own.contains(hash));
        cache.extend(hashes.iter().rev());
        let evicted = cache.drain(..cache.len().saturating_sub(467_280 / 128)).collect();
        let (parent, session) = (hashes[..hit].last().copied(), Tag::of(prompt).map(Session::Tag));
        let store = Store { hashes: hashes[hit..].into(), parent, block_tokens: 128, session, ..Store::default() };
        let events =
            vec![CacheEvent::Removed { hashes: evicted, tier: Tier::Gpu, group: 0 }, CacheEvent::Stored(store)];
        self.tell(Event::Cache { address, rank: 0, news: News::Events(events) });
    }

    fn end_oldest(&mut self, ending: Ending) {
        let id = self.open.pop_front().unwrap();
        self.tell(Event::End { id, outcome: ending.into() });
    }

    /// Says whether anything was routed.
    fn tell(&mut self, input: Event) -> bool {
        let routes = self.picker.handle(input, self.now).filter_map(|output| match output {
            Effect::Route { pick, .. } => Some(pick.candidates[0].address),
            _ => None,
        });
        self.routed_to = routes.last();
        self.routed_to.is_some()
    }
}
