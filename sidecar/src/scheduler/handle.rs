//! The operations on the scheduler. Each holds its lock briefly: whatever takes longer is done on a copy.

use std::{
    convert::Infallible,
    fmt,
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant, UNIX_EPOCH},
};

use anyhow::anyhow;
use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard, RwLock};
use tokio::sync::{Notify, oneshot, watch};
use usher_api::request::{Compression, Occasion};
use usher_picker::{Event, Explanation, QueueView, RequestId, Snapshot};
use usher_scheduler::{
    Action, Arrival, Decision, Incoming, Parcel, RequestState, Rules, State, budgets::LimitTable,
    model_list::ModelLists, settings,
};
use usher_wire::{EncodedSettings, Report};

use super::{inflater::Inflater, notice::Notice, observer::Observer, overflow::Overflows};
use crate::base::offload;

/// Takes the verdict on a request that had to wait. It is called under the scheduler's lock.
type Later = Box<dyn FnOnce(Decision) + Send>;

pub struct Scheduler {
    this: Weak<Self>,
    pub overflows: Arc<Overflows>,
    state: Mutex<State>,
    /// Locked only while the state is.
    waiting: Mutex<HashMap<RequestId, Later>>,
    /// Each is dropped when its server is picked.
    idle_servers: Mutex<HashMap<SocketAddr, oneshot::Sender<Infallible>>>,
    metrics_staleness: Duration,
    observers: Vec<Arc<dyn Observer>>,
    alarm_has_moved: Notify,
    settings_are_stale: Notify,
    pub batch_is_due: Notify,
    pub announcement_is_due: Notify,
    pub limits_have_changed: Notify,
    model_refresh: watch::Sender<()>,
    /// Only the main thread changes these.
    rules: RwLock<Arc<Rules>>,
    /// `None` until the first rules have been applied.
    settings: watch::Sender<Option<Arc<EncodedSettings>>>,
    inflater: Inflater,
    /// Each request's own number is the sum of these. The first is secret.
    occasions: (u128, AtomicU64),
    /// The union of the endpoints' lists of models, and the lists for clients that are made of it.
    listed: RwLock<ModelLists>,
    model_lists: RwLock<ModelLists>,
}

impl Scheduler {
    /// `shares` says whether anything takes batches for other replicas.
    pub fn new(
        config: usher_picker::Config,
        shares: bool,
        observers: Vec<Arc<dyn Observer>>,
    ) -> anyhow::Result<Arc<Self>> {
        let secret = || {
            let mut bytes = [0; 16];
            getrandom::fill(&mut bytes)
                .map(|()| bytes)
                .map_err(|error| anyhow!("the system gives no random numbers: {error}"))
        };
        let mut rules = Rules::default();
        rules.intake.rules.secret = secret()?;
        let config = usher_picker::Config { seed: fastrand::u64(..), ..config };
        let occasions = (u128::from_le_bytes(secret()?), AtomicU64::default());
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            overflows: Arc::default(),
            metrics_staleness: config.metrics_staleness,
            state: Mutex::new(State::new(config, shares.then(|| fastrand::u64(..)), Instant::now())),
            waiting: Mutex::default(),
            idle_servers: Mutex::default(),
            observers,
            alarm_has_moved: Notify::new(),
            settings_are_stale: Notify::new(),
            batch_is_due: Notify::new(),
            announcement_is_due: Notify::new(),
            limits_have_changed: Notify::new(),
            model_refresh: watch::Sender::default(),
            rules: RwLock::new(rules.into()),
            settings: watch::Sender::default(),
            inflater: Inflater::default(),
            occasions,
            listed: RwLock::default(),
            model_lists: RwLock::default(),
        }))
    }

    /// Changes the state, and carries out what follows. The log is written once the lock is released.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let notices: Vec<_> = state.actions().filter_map(|action| self.carry_out(action)).collect();
        // A thread that takes the lock again and again must not keep a pick waiting.
        MutexGuard::unlock_fair(state);
        notices.into_iter().for_each(Notice::log);
        result
    }

    fn carry_out(&self, action: Action) -> Option<Notice> {
        match action {
            Action::Deliver(id, decision) => self.waiting.lock().remove(&id)?(decision),
            Action::Overflow(id, parcel) => self.this.upgrade()?.overflow(id, parcel),
            Action::ResetAlarm => self.alarm_has_moved.notify_one(),
            Action::SendBatch => self.batch_is_due.notify_one(),
            Action::Announce => self.announcement_is_due.notify_one(),
            Action::UpdateSettings => self.settings_are_stale.notify_one(),
            Action::RefreshModels => self.model_refresh.send_replace(()),
            Action::Charged(charge) => self.observers.iter().for_each(|observer| observer.charged(&charge)),
            Action::ServerChanged { name, address, change } => return Some(Notice::Change(name, address, change)),
            Action::Picked(tracked) => {
                for address in tracked.endpoint.iter().chain(tracked.prefill.as_ref().map(|it| &it.on.address)) {
                    self.idle_servers.lock().remove(address);
                }
                return tracing::enabled!(tracing::Level::TRACE).then_some(Notice::Picked(tracked));
            }
            Action::Finished(id, tracked, finish) => {
                self.waiting.lock().remove(&id);
                tracked.request.may_overflow.then(|| self.overflows.end(id));
                self.observers.iter().for_each(|observer| observer.finished(id, &tracked, &finish));
                return tracing::enabled!(tracing::Level::TRACE).then(|| Notice::Ended(tracked, finish));
            }
        }
        None
    }

    fn overflow(self: Arc<Self>, id: RequestId, parcel: Parcel) {
        let call = self.overflows.clone().begin(id, parcel, self.occasion(false).random());
        tokio::spawn(async move {
            match call.await {
                Some(ticket) => self.update(|state| state.overflowed(id, &ticket, Instant::now())),
                None => self.update(|state| state.overflow_failed(id, Instant::now())),
            }
        });
    }
}

/// For the front ends.
impl Scheduler {
    /// Reads a request, on a helper thread if that takes long. `None` if the runtime is shutting down.
    pub async fn read(self: &Arc<Self>, incoming: Incoming) -> Option<Arrival> {
        let arrived = Instant::now();
        let this = self.clone();
        let rules = self.rules();
        let occasion = self.occasion(incoming.hides_response);
        let lists = incoming.head.listing().map(|_| self.model_lists.read().clone()).unwrap_or_default();
        // The hashes of an abridged body take a part of the time of its text.
        let work = incoming.body.len().max(incoming.body_bytes as usize / 4) + lists.bytes();
        let read = move |incoming: Incoming, inflated: Result<Option<_>, _>| {
            let substitute = lists.substitute(&rules.intake.rules, &incoming.head);
            let mut arrival = match inflated {
                Ok(inflated) => {
                    rules.read(incoming, inflated, occasion, arrived, |key| Ok(this.state.lock().writer_of(key)))
                }
                Err(refusal) => rules.refuse(incoming, refusal, arrived),
            };
            if let Ok(draft) = &mut arrival.draft {
                draft.substitute = substitute;
            }
            this.overflows.consider(&mut arrival);
            arrival
        };
        match Compression::of(&incoming.body) {
            Some(format) => {
                self.inflater.read(format, incoming, move |incoming, inflated| read(incoming, inflated.map(Some))).await
            }
            None => offload::if_large(work, move || read(incoming, Ok(None))).await,
        }
    }

    pub fn occasion(&self, hides_response: bool) -> Occasion {
        let (first, count) = &self.occasions;
        let unique = first.wrapping_add(count.fetch_add(1, Ordering::Relaxed).into());
        Occasion { unique, now: UNIX_EPOCH.elapsed().unwrap_or_default(), hides_response }
    }

    /// Picks and assigns in one step. If the verdict is to wait, `later` makes the callback that gets the real verdict.
    pub fn arrive(&self, id: RequestId, arrival: Arrival, now: Instant, later: impl FnOnce() -> Later) -> Decision {
        self.update(|state| {
            let started = arrival.draft.is_ok().then(Instant::now);
            let decision = state.arrive(id, arrival, now);
            if let Some(took) = started.map(|started| started.elapsed()) {
                self.observers.iter().for_each(|observer| observer.decided(took));
            }
            if decision.is_to_wait() {
                self.waiting.lock().insert(id, later());
            }
            decision
        })
    }

    pub fn report(&self, id: RequestId, report: &Report, now: Instant) {
        self.update(|state| state.report(id, report, now));
    }

    pub fn forget(&self, id: RequestId, now: Instant) {
        self.update(|state| state.forget(id, now));
    }

    /// False when any endpoint will do for every model.
    pub fn routes_by_model(&self) -> bool {
        self.state.lock().picker().routes_by_model()
    }

    pub fn settings(&self) -> watch::Receiver<Option<Arc<EncodedSettings>>> {
        self.settings.subscribe()
    }
}

/// For the sources.
impl Scheduler {
    /// Tells the picker of something that is not one of this gateway's requests.
    pub fn tell(&self, event: Event) {
        let now = Instant::now();
        self.update(|state| state.tell(event, now));
    }

    /// Puts off the next scrape of a server that has shown no requests, which is due after an `interval`, until the server
    /// is picked. It waits two more intervals at most, and not so long that the metrics would go stale.
    pub async fn rest_while_idle(&self, address: SocketAddr, interval: Duration) {
        let (sender, picked) = oneshot::channel();
        {
            let state = self.state.lock();
            if state.picker().is_in_use(address) {
                return;
            }
            self.idle_servers.lock().insert(address, sender);
        }
        scopeguard::defer! { self.idle_servers.lock().remove(&address); }
        let longest = (interval * 2).min((self.metrics_staleness * 3 / 4).saturating_sub(interval));
        let _ = tokio::time::timeout(longest, picked).await;
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.rules.read().clone()
    }

    /// Returns whether the rules have changed.
    pub fn edit_rules(&self, edit: impl FnOnce(&mut Rules)) -> bool {
        let old = self.rules();
        let mut rules = Rules::clone(&old);
        edit(&mut rules);
        let changed = rules != *old;
        if changed {
            self.tell(Event::NamedModels(rules.intake.rules.named_models().into_iter().map(Arc::from).collect()));
            replace(&self.rules, rules.into());
            self.settings_are_stale.notify_one();
        }
        changed
    }

    pub fn set_limits(&self, table: &Arc<LimitTable>) {
        let old = self.update(|state| state.budgets().table().clone());
        if !Arc::ptr_eq(&old, table) {
            self.update(|state| state.budgets().set_table(table.clone()));
            self.limits_have_changed.notify_one();
        }
    }

    /// Changes whenever the endpoints should be asked for their models again.
    pub fn model_refreshes(&self) -> watch::Receiver<()> {
        self.model_refresh.subscribe()
    }

    pub fn set_model_lists(&self, lists: ModelLists) {
        replace(&self.listed, lists);
        self.settings_are_stale.notify_one();
    }
}

/// For readers.
impl Scheduler {
    pub fn pool(&self) -> Snapshot {
        self.state.lock().picker().snapshot(Instant::now())
    }

    /// The queue, and how many of this gateway's requests are open, those in the queue included.
    pub fn queue(&self) -> (QueueView, usize) {
        let state = self.state.lock();
        (state.picker().queue(Instant::now()), state.requests().len())
    }

    pub fn open_requests(&self) -> usize {
        self.state.lock().requests().len()
    }

    /// This gateway's requests that have not ended.
    pub fn requests(&self) -> Vec<(RequestId, Arc<RequestState>)> {
        self.state.lock().requests().iter().map(|(&id, tracked)| (id, tracked.clone())).collect()
    }

    pub fn explain(&self, arrival: &mut Arrival) -> Explanation {
        self.state.lock().explain(arrival, Instant::now())
    }
}

/// The scheduler's own tasks.
impl Scheduler {
    /// Gives the state its ticks.
    pub async fn keep_time(self: Arc<Self>) -> Infallible {
        loop {
            let deadline = self.state.lock().set_alarm();
            let rung = self.alarm_has_moved.notified();
            let Some(deadline) = deadline else {
                rung.await;
                continue;
            };
            if tokio::time::timeout_at(deadline.into(), rung).await.is_err() {
                self.update(|state| state.tick(Instant::now()));
            }
        }
    }

    /// Keeps [`Self::settings`] and the list of models up to date. Run it away from the front ends' thread.
    pub async fn keep_settings(self: Arc<Self>) -> Infallible {
        loop {
            offload::paced(|| {
                let rules = self.rules();
                let pool = self.pool();
                let listed = self.listed.read().clone();
                let settings = Some(Arc::new(settings::encode(&rules, &pool)));
                self.settings.send_if_modified(|old| std::mem::replace(old, settings) != *old);
                replace(&self.model_lists, listed.completed(&rules.intake.rules, &pool));
            })
            .await;
            self.settings_are_stale.notified().await;
        }
    }
}

/// Frees the old value, which may be large, after the lock is released.
fn replace<T>(slot: &RwLock<T>, value: T) {
    let _old = std::mem::replace(&mut *slot.write(), value);
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduler").finish_non_exhaustive()
    }
}
