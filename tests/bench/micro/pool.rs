//! A picker in the state that it has under load.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    time::{Duration, Instant},
};

use usher_picker::{
    Config, Effect, Ending, Endpoint, Event, Metrics, Outcome, Picker, Prompt, QueueLimits, Request, RequestId,
    prompt::BLOCK_BYTES,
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
}

impl Pool {
    fn new(pods: usize, kv_usage: f64) -> Self {
        let never = Duration::from_secs(1 << 30);
        let queue = QueueLimits { max_requests: usize::MAX, max_wait: never, ..QueueLimits::default() };
        let picker = Picker::new(Config { metrics_staleness: never, queue, ..Config::default() }, 1);
        let mut pool = Self { picker, now: Instant::now(), serial: 0, open: VecDeque::new(), most_open: pods / 2 };
        let addresses = (1..=pods as u16).map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        let endpoint = |address: SocketAddr| Endpoint { name: address.to_string().into(), address, incarnation: 0 };
        pool.tell(Event::Pool(addresses.clone().map(endpoint).collect()));
        for address in addresses {
            let (waiting, running) = (Some(0), Some(0));
            let metrics =
                Metrics { waiting, running, kv_usage: Some(kv_usage), kv_tokens: Some(467_280), ..Metrics::default() };
            pool.tell(Event::Scraped { address, metrics });
        }
        pool
    }

    /// Every index is full, and half of the pods are decoding.
    pub fn warm(pods: usize) -> Self {
        let mut pool = Self::new(pods, 0.0);
        for _ in 0..pods * 40 {
            pool.time_a_pick();
        }
        pool
    }

    pub fn saturated(waiting: usize) -> Self {
        let mut pool = Self::new(8, 1.0);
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
        let (id, took) = loop {
            self.now += Duration::from_secs(10);
            let (id, event) = self.arrival(BLOCKS);
            let started = Instant::now();
            if self.tell(event) {
                break (id, started.elapsed());
            }
            // It would wait for its pod, so nothing was assigned.
            self.tell(Event::End { id, outcome: Outcome::default() });
        };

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

    fn end_oldest(&mut self, ending: Ending) {
        let id = self.open.pop_front().unwrap();
        self.tell(Event::End { id, outcome: Outcome { ending, ..Outcome::default() } });
    }

    /// Says whether anything was routed.
    fn tell(&mut self, event: Event) -> bool {
        self.picker.handle(event, self.now).filter(|effect| matches!(effect, Effect::Route { .. })).count() > 0
    }
}
