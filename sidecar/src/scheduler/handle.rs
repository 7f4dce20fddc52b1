//! The operations on the scheduler. Each holds its lock briefly: whatever takes longer is done on a copy.

use std::{
    convert::Infallible,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Instant, UNIX_EPOCH},
};

use anyhow::anyhow;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use usher_api::request::{Compression, Occasion};
use usher_picker::{Event, Explanation, Picker, QueueView, RequestId, Snapshot};
use usher_wire::{EncodedSettings, Report};

use super::{
    arrival::{Arrival, Decision},
    inflater::Inflater,
    model_list,
    notice::Notice,
    observer::Observer,
    reader::{Incoming, Rules},
    request::RequestState,
    settings,
    state::{Later, State, Wakers},
    stored::StoredResponse,
};
use crate::base::offload;

pub struct Scheduler {
    state: Mutex<State>,
    wakers: Arc<Wakers>,
    /// Only the main thread changes these.
    rules: RwLock<Arc<Rules>>,
    /// `None` until the first rules have been applied.
    settings: watch::Sender<Option<Arc<EncodedSettings>>>,
    inflater: Inflater,
    /// Each request's own number is the sum of these. The first is secret.
    occasions: (u128, AtomicU64),
    /// The union of the endpoints' lists of models, and the response to `GET /v1/models` that is made of it.
    listed: RwLock<Option<Arc<str>>>,
    model_list: RwLock<Option<Arc<str>>>,
}

impl Scheduler {
    pub fn new(config: usher_picker::Config, observers: Vec<Arc<dyn Observer>>) -> anyhow::Result<Arc<Self>> {
        let secret = || {
            let mut bytes = [0; 16];
            getrandom::fill(&mut bytes)
                .map(|()| bytes)
                .map_err(|error| anyhow!("the system gives no random numbers: {error}"))
        };
        let wakers = Arc::new(Wakers::default());
        let mut rules = Rules::default();
        rules.intake.rules.secret = secret()?;
        Ok(Arc::new(Self {
            state: Mutex::new(State::new(
                Picker::new(usher_picker::Config { seed: fastrand::u64(..), ..config }),
                observers,
                wakers.clone(),
            )),
            wakers,
            rules: RwLock::new(rules.into()),
            settings: watch::Sender::default(),
            inflater: Inflater::default(),
            occasions: (u128::from_le_bytes(secret()?), AtomicU64::default()),
            listed: RwLock::default(),
            model_list: RwLock::default(),
        }))
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let (result, notices) = (change(&mut state), state.take_notices());
        drop(state);
        notices.into_iter().for_each(Notice::log);
        result
    }
}

/// For the front ends.
impl Scheduler {
    /// Reads a request, on a helper thread if that takes long. `None` if the runtime is shutting down.
    pub async fn read(self: &Arc<Self>, incoming: Incoming) -> Option<Arrival> {
        let (this, rules, arrived) = (self.clone(), self.rules(), Instant::now());
        let occasion = self.occasion(incoming.hides_response);
        let model_list = incoming.head.lists_models().then(|| self.model_list.read().clone()).flatten();
        let work = incoming.body.len() + model_list.as_deref().map_or(0, str::len);
        let read = move |incoming, inflated: Result<Option<_>, _>| {
            let mut arrival = match inflated {
                Ok(inflated) => rules
                    .read(incoming, inflated, (occasion, arrived), |key| Ok(this.state.lock().stored().writer(key))),
                Err(refusal) => rules.refuse(incoming, refusal, arrived),
            };
            arrival.draft.iter_mut().for_each(|draft| draft.reply = model_list.as_deref().map(String::from));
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
        self.update(|state| state.arrive(id, arrival, now, later))
    }

    /// Takes all that a front end knows of a request. It may repeat itself, but says nothing after the request's end.
    pub fn report(&self, id: RequestId, report: &Report, now: Instant) {
        self.update(|state| state.report(id, report, now));
    }

    /// The front end has lost sight of the request.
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
        self.tell_all([event]);
    }

    /// No pick comes between these events.
    pub fn tell_all(&self, events: impl IntoIterator<Item = Event>) {
        let now = Instant::now();
        self.update(|state| events.into_iter().for_each(|event| state.tell(event, now)));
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
            self.tell(Event::NamedModels(
                rules.intake.rules.models.iter().map(|model| model.name.as_str().into()).collect(),
            ));
            replace(&self.rules, rules.into());
            self.wakers.settings.notify_one();
        }
        changed
    }

    /// Another replica has seen these responses stored.
    pub fn remember(&self, responses: Vec<StoredResponse>) {
        if !responses.is_empty() {
            self.update(|state| responses.into_iter().for_each(|response| state.remember(response)));
        }
    }

    /// Changes whenever the endpoints should be asked for their models again.
    pub fn model_refreshes(&self) -> watch::Receiver<()> {
        self.wakers.model_refresh.subscribe()
    }

    pub fn set_model_list(&self, body: Option<Arc<str>>) {
        replace(&self.listed, body);
        self.wakers.settings.notify_one();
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
        self.state.lock().requests().map(|(&id, tracked)| (id, tracked.clone())).collect()
    }

    pub fn explain(&self, arrival: &mut Arrival) -> Explanation {
        let state = self.state.lock();
        state.stored().bind(&mut arrival.tracked, state.picker());
        state.picker().explain(&arrival.tracked.request, Instant::now())
    }
}

/// The scheduler's own tasks.
impl Scheduler {
    /// Gives the picker its ticks.
    pub async fn keep_time(self: Arc<Self>) -> Infallible {
        loop {
            let deadline = self.state.lock().set_alarm();
            let rung = self.wakers.alarm.notified();
            let Some(deadline) = deadline else {
                rung.await;
                continue;
            };
            if tokio::time::timeout_at(deadline.into(), rung).await.is_err() {
                self.tell(Event::Tick);
            }
        }
    }

    /// Keeps [`Self::settings`] and the list of models up to date. Run it away from the front ends' thread.
    pub async fn keep_settings(self: Arc<Self>) -> Infallible {
        loop {
            offload::paced(|| {
                let (rules, pool, listed) = (self.rules(), self.pool(), self.listed.read().clone());
                let settings = Some(Arc::new(settings::encode(&rules, &pool)));
                self.settings.send_if_modified(|old| std::mem::replace(old, settings) != *old);
                replace(&self.model_list, model_list::complete(listed.as_deref(), &rules.intake.rules.rewrites, &pool));
            })
            .await;
            self.wakers.settings.notified().await;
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
