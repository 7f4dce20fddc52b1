//! The state machine: it hands each event to the part that it concerns.

mod dispatch;
mod lookup;
mod reports;
mod verdict;

use std::{net::SocketAddr, sync::Arc, time::Instant};

use foldhash::HashMap;

use self::lookup::Lookup;
pub use self::lookup::{MODEL_REFRESH_GAP, MODEL_WAIT};
use crate::{
    Config, Effect, Endpoint, EndpointView, Event, Metrics, Model, QueueView, RequestId,
    clock::{Clock, Moment},
    in_flight::InFlight,
    pool::Pool,
    queue::Queue,
    ranking::Ranking,
};

/// Decides where requests go, and when.
#[derive(Debug)]
pub struct Picker {
    config: Config,
    seed: u64,
    clock: Clock,
    pool: Pool,
    requests: HashMap<RequestId, InFlight>,
    queue: Queue,
    lookup: Lookup,
    /// How many requests have been routed.
    turn: u64,
    /// The highest priority seen lately, and when that lapses.
    top_priority: (i32, Moment),
    /// When the queue was last gone through, and when time alone next makes that worthwhile.
    last_pass: Moment,
    next_pass: Option<Moment>,
    ranking: Ranking,
    effects: Vec<Effect>,
}

impl Picker {
    /// The seed only breaks ties.
    pub fn new(config: Config, seed: u64) -> Self {
        Self {
            config,
            seed: fastrand::Rng::with_seed(seed).u64(..),
            clock: Clock::default(),
            pool: Pool::default(),
            requests: HashMap::default(),
            queue: Queue::default(),
            lookup: Lookup::default(),
            turn: 0,
            top_priority: (i32::MIN, Moment::default()),
            last_pass: Moment::default(),
            next_pass: None,
            ranking: Ranking::default(),
            effects: Vec::new(),
        }
    }

    /// Any event may decide any waiting request.
    pub fn handle(&mut self, event: Event, now: Instant) -> impl Iterator<Item = Effect> + '_ {
        let now = self.clock.advance(now);
        match event {
            Event::Pool(endpoints) => self.set_pool(endpoints, now),
            Event::Scraped { address, metrics } => self.scraped(address, metrics, now),
            Event::Refusing { address, refusing } => {
                self.update_health(address, now, |health| health.set_refusing(refusing))
            }
            Event::Models { address, models } => self.listed(address, models, now),
            Event::Avoid(addresses) => self.pool.avoid(addresses),
            Event::Arrive { id, request } => self.arrive(id, request, now),
            Event::Adopt { id, address, load } => self.adopt(id, address, load, now),
            Event::Served { id, address } => self.served(id, address, now),
            Event::FirstByte { id, after } => self.first_byte(id, after, now),
            Event::End { id, outcome } => self.end(id, &outcome, now),
            Event::Tick => {}
        }
        self.settle_lookups(now);
        self.dispatch(now);
        self.effects.drain(..)
    }

    /// When to send [`Event::Tick`], unless another event comes first.
    pub fn next_deadline(&self) -> Option<Instant> {
        let waiter = self.queue.first_deadline().map(|(deadline, _)| deadline);
        self.clock.instant([waiter, self.next_pass, self.lookup.deadline()].into_iter().flatten().min()?)
    }

    /// In order of address.
    pub fn endpoints(&self, now: Instant) -> Vec<EndpointView> {
        let now = self.clock.read(now);
        self.pool.members().iter().map(|endpoint| endpoint.view(&self.pool.estimates, now)).collect()
    }

    pub fn queue(&self, now: Instant) -> QueueView {
        let now = self.clock.read(now);
        let saturations = self.pool.members().iter().filter_map(|endpoint| endpoint.saturation(now));
        let (sum, count) = saturations.fold((0.0, 0.0), |(sum, count), saturation| (sum + saturation, count + 1.0));
        let first = self.queue.first_arrival().into_iter().chain(self.lookup.first_arrival()).min();
        QueueView {
            requests: self.queue.len() + self.lookup.len(),
            bytes: self.queue.bytes().saturating_add(self.lookup.bytes()),
            longest_wait: now.since(first.unwrap_or(now)),
            saturation: (count > 0.0).then(|| sum / count),
        }
    }

    /// The requests in the ledger, other replicas' and those on departed endpoints included.
    pub fn in_flight(&self) -> usize {
        self.requests.len()
    }

    /// The endpoints for each model, in order of name. Empty when any endpoint will do for every model.
    pub fn model_map(&self) -> Vec<(Arc<str>, Vec<SocketAddr>)> {
        self.pool.catalog.map().to_vec()
    }

    fn set_pool(&mut self, endpoints: Vec<Endpoint>, now: Moment) {
        self.pool.replace(endpoints, now);
        self.pool.rebuild_catalog(&mut self.effects);
        self.pool.review_all(now, &mut self.effects);
        // After a restart, requests are adopted before their endpoints are discovered.
        let mut unplaced: Vec<_> = self.requests.iter_mut().filter(|(_, in_flight)| !in_flight.is_placed()).collect();
        unplaced.sort_unstable_by_key(|(id, _)| **id);
        unplaced.into_iter().for_each(|(_, in_flight)| in_flight.place(&mut self.pool, now));
        self.reconsider_stranded(now);
    }

    fn scraped(&mut self, address: SocketAddr, metrics: Metrics, now: Moment) {
        let Some((endpoint, estimates)) = self.pool.at(address) else { return };
        let changed = endpoint.models.set_labels(&metrics.models) | endpoint.models.expire_denials(now);
        endpoint.scraped(metrics, estimates, now, self.config.metrics_staleness);
        if changed {
            self.pool.rebuild_catalog(&mut self.effects);
        }
        self.mark_dirty(address, now);
    }

    fn listed(&mut self, address: SocketAddr, models: Option<Vec<Model>>, now: Moment) {
        let Some((endpoint, _)) = self.pool.at(address) else { return };
        if endpoint.models.set_list(models, now) | endpoint.models.expire_denials(now) {
            self.pool.rebuild_catalog(&mut self.effects);
        }
        self.lookup.note_news();
    }
}
