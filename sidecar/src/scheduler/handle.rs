//! The operations on the scheduler. Each holds its lock briefly: whatever takes longer is done on a copy.

use std::{
    convert::Infallible,
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use usher_picker::{
    Event, Explanation, Input, Picker, PoolSnapshot, QueueView, RequestId,
    intake::{Intake, ResponseKey},
};
use usher_wire::{EncodedSettings, Fallback, Head};

use super::{
    arrival::Arrival,
    inflate::Compression,
    model_list,
    notice::Notice,
    observer::Observer,
    reader::Rules,
    request::{Decision, Finish, RequestState},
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
    settings: RwLock<Arc<EncodedSettings>>,
    /// The union of the endpoints' lists of models, and the response to `GET /v1/models` that is made of it.
    listed: RwLock<Option<Arc<str>>>,
    model_list: RwLock<Option<Arc<str>>>,
}

impl Scheduler {
    pub fn new(config: usher_picker::Config, intake: Intake, observers: Vec<Arc<dyn Observer>>) -> Arc<Self> {
        let (picker, wakers) = (Picker::new(config, fastrand::u64(..)), Arc::new(Wakers::default()));
        let rules = Rules { intake, ..Rules::default() };
        Arc::new(Self {
            settings: RwLock::new(settings::encode(&rules, &picker.snapshot(Instant::now())).into()),
            state: Mutex::new(State::new(picker, observers, wakers.clone())),
            wakers,
            rules: RwLock::new(rules.into()),
            listed: RwLock::default(),
            model_list: RwLock::default(),
        })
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
    pub async fn read(&self, head: Head, body: Bytes, body_bytes: u64, annotate: bool) -> Option<Arrival> {
        let (arrived, rules) = (Instant::now(), self.rules());
        let model_list = head.lists_models().then(|| self.model_list.read().clone()).flatten();
        let work = if Compression::of(&body).is_some() {
            usize::MAX
        } else {
            body.len() + model_list.as_deref().map_or(0, str::len)
        };
        offload::if_large(work, move || {
            let mut arrival = rules.read(head, &body, body_bytes, arrived);
            if let Some(draft) = &mut arrival.draft {
                (draft.annotate, draft.route.reply) = (annotate, model_list.as_deref().map(String::from));
            }
            arrival
        })
        .await
    }

    /// Picks and assigns in one step. If the verdict is to wait, `later` makes the callback that gets the real verdict.
    pub fn arrive(&self, id: RequestId, arrival: Arrival, now: Instant, later: impl FnOnce() -> Later) -> Decision {
        self.update(|state| state.arrive(id, arrival, now, later))
    }

    /// A request has left the gateway without this sidecar's verdict: it fell back, or an earlier sidecar routed it.
    pub fn follow(
        &self,
        id: RequestId,
        body_bytes: u64,
        head: Option<&Head>,
        fallback: Option<Fallback>,
        now: Instant,
    ) {
        let tenant = head.and_then(|head| self.rules().intake.classifier.tenant(&head.headers).map(Arc::from));
        self.update(|state| state.follow(id, body_bytes, tenant, fallback, now));
    }

    /// Envoy has sent the request to this endpoint.
    pub fn locate(&self, id: RequestId, address: SocketAddr, now: Instant) {
        self.update(|state| state.locate(id, address, now));
    }

    /// The call to the request's prefiller has ended.
    pub fn prefilled(&self, id: RequestId, finish: Finish, now: Instant) {
        self.update(|state| state.prefilled(id, finish, now));
    }

    pub fn first_byte(&self, id: RequestId, after: Duration, now: Instant) {
        self.update(|state| state.first_byte(id, after, now));
    }

    /// The endpoint stores the request's response under this id.
    pub fn response_id(&self, id: RequestId, response_id: &str) {
        self.update(|state| state.response_id(id, ResponseKey::of(response_id)));
    }

    /// The response ends in the call of a tool. This comes before the request's end.
    pub fn called_tool(&self, id: RequestId, now: Instant) {
        self.update(|state| state.called_tool(id, now));
    }

    pub fn end(&self, id: RequestId, finish: Finish, now: Instant) {
        self.update(|state| state.end(id, finish, now));
    }

    pub fn settings(&self) -> Arc<EncodedSettings> {
        self.settings.read().clone()
    }
}

/// For the sources.
impl Scheduler {
    /// Tells the picker of something that is not one of this gateway's requests.
    pub fn tell(&self, input: impl Into<Input>) {
        self.tell_all([input]);
    }

    /// No pick comes between these inputs.
    pub fn tell_all(&self, inputs: impl IntoIterator<Item = impl Into<Input>>) {
        let now = Instant::now();
        self.update(|state| inputs.into_iter().for_each(|input| state.tell(input, now)));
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
            self.tell(Input::NamedModels(rules.models.iter().map(|model| model.name.as_str().into()).collect()));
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
    pub fn pool(&self) -> PoolSnapshot {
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
        state.find_stored(&mut arrival.tracked);
        state.picker().explain_with(&arrival.tracked.request, &arrival.details, Instant::now())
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
            self.wakers.settings.notified().await;
            offload::paced(|| {
                let (rules, pool, listed) = (self.rules(), self.pool(), self.listed.read().clone());
                replace(&self.settings, settings::encode(&rules, &pool).into());
                replace(&self.model_list, model_list::complete(listed.as_deref(), &rules.intake, pool));
            })
            .await;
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
