//! The state machine: it hands each event to the part that it concerns.

mod background;
mod blame;
mod dispatch;
mod fallback;
mod models;
mod pair;
mod prefills;
mod reports;
mod verdict;

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    time::Instant,
};

use foldhash::HashMap;

use crate::{
    Config, Effect, Endpoint, EndpointView, Event, Metrics, QueueView, RequestId, Snapshot,
    clock::{Clock, Moment},
    endpoint::{EndpointState, Failure},
    impatience::Impatience,
    in_flight::InFlight,
    lookup::Lookup,
    pool::Pool,
    queue::Queue,
    ranking::Rankings,
    retries::Retries,
};

const MAX_RANKS: usize = 256;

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
///         ├─ Effect::Refuse            the picker has forgotten the request
///         └─ End                       the client left while the request waited
/// ```
///
/// 1. [`Event::Arrive`] gets one verdict, [`Effect::Route`] or [`Effect::Refuse`], unless the request ends or is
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
    seed: u64,
    clock: Clock,
    pool: Pool,
    requests: HashMap<RequestId, InFlight>,
    detached: VecDeque<InFlight>,
    /// By the id of the request that each is for.
    prefills: BTreeMap<RequestId, InFlight>,
    queue: Queue,
    lookup: Lookup,
    impatience: Impatience,
    retries: Retries,
    next_sweep: Moment,
    /// How many requests have been routed.
    turn: u64,
    /// When the queue was last gone through, and when time alone next makes that worthwhile.
    last_pass: Moment,
    next_pass: Option<Moment>,
    ranking: Rankings,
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
            detached: VecDeque::new(),
            prefills: BTreeMap::new(),
            queue: Queue::default(),
            lookup: Lookup::default(),
            impatience: Impatience::default(),
            retries: Retries::default(),
            next_sweep: Moment::default(),
            turn: 0,
            last_pass: Moment::default(),
            next_pass: None,
            ranking: Rankings::default(),
            effects: Vec::new(),
        }
    }

    /// Any event may decide any waiting request.
    pub fn handle(&mut self, event: Event, now: Instant) -> impl Iterator<Item = Effect> + '_ {
        let now = self.clock.advance(now);
        self.sweep(now);
        match event {
            Event::Endpoints(endpoints) => self.set_pool(endpoints, now),
            Event::Scraped { address, pages } => self.scraped(address, pages, now),
            Event::Cache { address, rank, news } => self.pool.hear(address, rank, news, now),
            Event::Refusing { address, refusing } => self.set_refusing(address, refusing, now),
            Event::Models { address, models } => self.listed(address, models, now),
            Event::NamedModels(names) => self.pool.name_models(names, &mut self.effects),
            Event::Avoid(addresses) => self.pool.avoid(addresses),
            Event::Arrive { id, request } => self.arrive(id, request, now),
            Event::Adopt { id, address, request, is_remote } => self.adopt(id, address, request, is_remote, now),
            Event::Served { id, address, may_have_failed } => {
                self.served(id, address, if may_have_failed { Failure::Broken } else { Failure::NoConnection }, now);
            }
            Event::Prefilled { id, outcome } => self.prefilled(id, &outcome, now),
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

    pub fn snapshot(&self, now: Instant) -> Snapshot {
        let now = self.clock.read(now);
        let view = |rank: &EndpointState| rank.view(self.pool.estimates(rank.family()), now);
        let servers = self.pool.members().chunk_by(|a, b| a.address() == b.address());
        Snapshot {
            endpoints: servers.map(|ranks| EndpointView::of_ranks(ranks.iter().map(view).collect())).collect(),
            routes_by_model: self.pool.routes_by_model(),
            is_mixed: self.pool.is_mixed(),
            absent: self.pool.absent().clone(),
        }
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

    /// The endpoints that take clients' requests, in order. If some list the `model`, those that list only others are
    /// left out.
    pub fn addresses(&self, model: Option<&str>) -> impl Iterator<Item = SocketAddr> {
        let takes = move |endpoint: &&EndpointState| {
            let lists =
                |model: &str| !endpoint.models().is_known() || endpoint.models().names().any(|own| **own == *model);
            endpoint.rank() == 0
                && endpoint.role().decodes()
                && model.is_none_or(|it| lists(it) || !self.pool.serves(it))
        };
        self.pool.members().iter().filter(takes).map(EndpointState::address)
    }

    /// False when any endpoint will do for every model.
    pub fn routes_by_model(&self) -> bool {
        self.pool.routes_by_model()
    }

    /// How many requests are tracked, other replicas' and those on departed endpoints included.
    pub fn in_flight(&self) -> usize {
        self.requests.len() + self.prefills.len()
    }

    fn set_pool(&mut self, endpoints: Vec<Endpoint>, now: Moment) {
        self.pool.replace(endpoints, now, &mut self.effects);
        self.pool.review_all(now, &mut self.effects);
        // After a restart, requests are adopted before their endpoints are discovered.
        let mut unplaced: Vec<_> = self.requests.iter_mut().filter(|(_, in_flight)| !in_flight.is_placed()).collect();
        unplaced.sort_unstable_by_key(|(id, _)| **id);
        unplaced.into_iter().for_each(|(_, in_flight)| in_flight.place(&mut self.pool, now));
        self.reconsider_stranded(now);
    }

    /// There is a page for each rank.
    fn scraped(&mut self, address: SocketAddr, mut pages: Vec<Metrics>, now: Moment) {
        pages.truncate(MAX_RANKS);
        let Some(metrics) = pages.first() else { return };
        let has_new_models = self.pool.update_models(address, &mut self.effects, |models| {
            models.set_labels(&metrics.models) | models.expire_denials(now)
        });
        let has_new_ranks = self.pool.positions(address).len() != pages.len();
        self.pool.set_ranks(address, pages.len() as u16, now, &mut self.effects);
        let (asleep, staleness) = (pages.iter().any(|page| page.asleep), self.config.metrics_staleness);
        let mut has_woken = false;
        self.update_ranks(address, now, |rank, endpoint, estimates| {
            let Some(metrics) = pages.get_mut(rank).map(std::mem::take) else { return };
            has_woken |= endpoint.health().is_asleep() && !asleep;
            endpoint.scraped(Metrics { asleep, ..metrics }, estimates, now, staleness);
        });
        if has_new_models || has_new_ranks || has_woken {
            self.reconsider_stranded(now);
        }
        self.mark_dirty(address, now);
    }
}
