//! The state machine: it hands each event to the part that it concerns.

mod background;
mod config;
mod dispatch;
mod effect;
mod event;
mod models;
mod pool;
mod pools;
mod prefills;
mod reports;
mod snapshot;

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    time::{Duration, Instant},
};

use foldhash::HashMap;

pub use self::{config::*, effect::*, event::Event, snapshot::*};
use self::{pool::ModelPool, pools::Pools};
use crate::{
    base::{Clock, Endpoint, Metrics, Moment, RequestId},
    health::Failure,
    models::Lookup,
    server::{InFlight, Source},
};

const MAX_RANKS: usize = 256;
const SWEEP_PERIOD: Duration = Duration::from_millis(250);

/// Decides where requests go, and when.
///
/// The picker does no IO and reads no clock. Its caller passes each [`Event`] to [`handle`](Self::handle), carries out
/// every [`Effect`] that comes back, and then sets a timer from [`next_deadline`](Self::next_deadline).
///
/// # The caller's duties
///
/// - **Time.** Pass the time with each event. A time that runs backwards is read as no time passing. Send
///   [`Event::Tick`] at the deadline, which any event may move. An early tick does no harm, and a late one only delays
///   the requests that wait.
/// - **Effects.** Any event may decide any waiting request, so look for verdicts after every event.
/// - **Endpoints.** Name an endpoint in [`Event::Endpoints`] before sending events about it: those about an unknown address
///   are dropped. Change its `incarnation` when another server takes the address, and send nothing more about the old
///   server. Report only successful scrapes: the picker notices by itself that metrics have gone stale.
/// - **Pairs.** Report the end of each call to a prefiller with [`Event::Prefilled`]. A request's times count from before
///   that call.
/// - **Requests.** Give each request an id that no other has had, and end each request exactly once.
///
/// # A request's events
///
/// ```text
/// Arrive ─┬─ Effect::Route ─┬─ [Served] ─ [FirstByte] ─ End
///         │         Adopt ──┘
///         ├─ Effect::Refuse, Overflow  the picker has forgotten the request
///         └─ End                       the client left while the request waited
/// ```
///
/// 1. [`Event::Arrive`] gets one verdict, [`Effect::Route`], [`Effect::Refuse`] or [`Effect::Overflow`], unless the request ends or is
///    adopted first. A routed request is load on its first candidate from that moment.
/// 2. [`Event::Adopt`] starts a request that reached an endpoint without this picker's verdict.
/// 3. [`Event::Served`] names the endpoint that took a routed request. If that is not the first candidate, the first
///    is blamed. So do not send it for a request that ignored its verdict: end that one, and adopt it.
/// 4. [`Event::FirstByte`] says that the endpoint has done the request's prefill, and that of the requests that it was
///    given earlier. For a streamed request its time teaches the endpoint's speed, once the request has ended well.
/// 5. [`Event::End`] releases the request. No timeout does, so a caller that loses track of a request must end it as
///    [`Abandoned`](crate::Ending::Abandoned).
///
/// An event that is repeated, or is about an unknown request, changes nothing. But `Arrive` or `Adopt` after `End`
/// starts a new request, so a caller whose messages can be reordered must drop those.
#[derive(Debug)]
pub struct Picker {
    config: Config,
    clock: Clock,
    pools: Pools,
    lookup: Lookup,
    requests: HashMap<RequestId, InFlight>,
    /// By the id of the request that each is for.
    prefills: BTreeMap<RequestId, InFlight>,
    /// The background requests that engines go on with, oldest first.
    detached: VecDeque<InFlight>,
    next_sweep: Moment,
    effects: Vec<Effect>,
}

impl Picker {
    pub fn new(config: Config) -> Self {
        Self {
            config: Config { seed: fastrand::Rng::with_seed(config.seed).u64(..), ..config },
            clock: Clock::default(),
            pools: Pools::new(),
            lookup: Lookup::default(),
            requests: HashMap::default(),
            prefills: BTreeMap::new(),
            detached: VecDeque::new(),
            next_sweep: Moment::default(),
            effects: Vec::new(),
        }
    }

    /// Any event may decide any waiting request.
    pub fn handle(&mut self, event: Event, now: Instant) -> impl Iterator<Item = Effect> + '_ {
        let now = self.clock.advance(now);
        self.sweep(now);
        match event {
            Event::Endpoints(endpoints) => self.set_endpoints(endpoints, now),
            Event::Scraped { address, pages } => self.scraped(address, pages, now),
            Event::Cache { address, rank, news } => self.pools.fleet(address).hear(address, rank, news, now),
            Event::Refusing { address, refusing } => self.pools.fleet(address).set_refusing(address, refusing, now),
            Event::Models { address, models } => self.listed(address, models, now),
            Event::Described { address, abilities } => {
                self.pools.fleet(address).member_mut(address).into_iter().for_each(|it| it.abilities = abilities);
            }
            Event::NamedModels(names) => self.pools.name_models(names, now),
            Event::DepartedModels(models) => self.pools.recall_models(&models, now),
            Event::Avoid(addresses) => self.pools.avoid(addresses),
            Event::Arrive { id, request } => self.arrive(id, request, now),
            Event::Adopt { id, address, request, is_remote } => {
                self.adopt(id, address, request, if is_remote { Source::Remote } else { Source::Adopted }, now);
            }
            Event::Served { id, address, may_have_failed } => {
                self.served(id, address, if may_have_failed { Failure::Broken } else { Failure::NoConnection }, now);
            }
            Event::Prefilled { id, outcome } => self.prefilled(id, &outcome, now),
            Event::FirstByte { id, after } => self.first_byte(id, after, now),
            Event::End { id, outcome } => self.end(id, &outcome, now),
            Event::Tick => {}
        }
        if self.lookup.deadline().is_some_and(|deadline| deadline <= now) {
            self.effects.extend(self.lookup.take_refresh(now).then_some(Effect::RefreshModels));
            self.review_parked(now);
        }
        self.dispatch(now);
        self.effects.extend(std::mem::take(&mut self.pools.map_has_changed).then_some(Effect::ModelMapChanged));
        for (Endpoint { name, address, .. }, change) in
            self.pools.all.iter_mut().flat_map(|pool| pool.fleet.changes.drain(..))
        {
            self.effects.push(Effect::Changed { name, address, change });
        }
        self.effects.drain(..)
    }

    /// When to send [`Event::Tick`], unless another event comes first.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.clock
            .instant(self.pools.all.iter().filter_map(ModelPool::next_deadline).chain(self.lookup.deadline()).min()?)
    }

    /// It needs no timer, since what it finds matters only to the next event, and scrapes keep those coming.
    fn sweep(&mut self, now: Moment) {
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_PERIOD;
            self.pools.sweep(now);
            self.end_detached(now);
            self.end_unseen_prefills(now);
        }
    }

    fn set_endpoints(&mut self, endpoints: Vec<Endpoint>, now: Moment) {
        self.pools.replace(endpoints, now);
        // After a restart, requests are adopted before their endpoints are discovered.
        let mut unplaced: Vec<_> = self.requests.iter_mut().filter(|(_, in_flight)| !in_flight.is_placed()).collect();
        unplaced.sort_unstable_by_key(|(id, _)| **id);
        unplaced.into_iter().for_each(|(_, in_flight)| in_flight.place(self.pools.fleet(in_flight.address), now));
    }

    fn scraped(&mut self, address: SocketAddr, mut pages: Vec<Metrics>, now: Moment) {
        pages.truncate(MAX_RANKS);
        let Some(Metrics { models: labels, .. }) = pages.first() else { return };
        self.pools.update_models(address, now, |models| models.set_labels(labels) | models.expire_denials(now));
        let Some(server) = self.pools.fleet(address).member(address) else { return };
        let id = server.id();
        let wakes = server.health.is_asleep && !pages.iter().any(|page| page.asleep);
        if server.ranks.len() != pages.len() {
            self.pools.set_ranks(address, pages.len() as u16, now);
        } else if wakes {
            self.pools.reconsider_stranded(now);
        }
        let pool = self.pools.at(address);
        pool.fleet.scraped(id, pages, now, self.config.metrics_staleness);
        pool.mark_dirty(address, now);
    }
}
