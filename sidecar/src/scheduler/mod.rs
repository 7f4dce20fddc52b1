//! The picker with a clock and a lock around it. Every front end, the scrapers and other replicas meet it here.

mod request;
mod state;

use std::{
    convert::Infallible,
    fmt,
    sync::{Arc, OnceLock},
    time::Instant,
};

use parking_lot::{Mutex, MutexGuard, RwLock};
use tokio::sync::Notify;
use usher_picker::{
    Event, Picker, RequestId,
    intake::{Intake, Raw},
};
use usher_wire::{Edit, FilterSettings, Head, Route};
use xxhash_rust::xxh3::xxh3_64;

pub use self::{
    request::{Finish, RequestState},
    state::{Later, State},
};
use crate::sources::scrape::Scrapers;

/// A body up to this size is fingerprinted in about a tenth of a millisecond. A larger one would hold up other calls.
const INLINE_BODY_BYTES: usize = 512 << 10;

/// Follows requests. It is called under the picker's lock, so it must not wait.
pub trait Observer: Send + Sync {
    /// The picker took this long over a request that has just arrived.
    fn decided(&self, _took: std::time::Duration) {}
    /// The request is now assigned to its `endpoint`.
    fn assigned(&self, _id: RequestId, _tracked: &RequestState) {}
    fn first_byte(&self, _id: RequestId, _tracked: &RequestState) {}
    fn finished(&self, id: RequestId, tracked: &RequestState, finish: &Finish);
}

pub struct Scheduler {
    state: Mutex<State>,
    intake: RwLock<Arc<Intake>>,
    shared: Arc<Shared>,
}

/// What the state needs beside its own state.
#[derive(Default)]
struct Shared {
    observers: Vec<Arc<dyn Observer>>,
    scrapers: OnceLock<Arc<Scrapers>>,
    /// Rung when the picker wants a tick sooner than the alarm is set for.
    alarm: Notify,
}

/// A request that is ready for the picker.
#[derive(Debug)]
pub struct Arrival {
    pub tracked: RequestState,
    /// Its verdict, but for the destinations.
    route: Route,
    annotate: bool,
}

impl Scheduler {
    pub fn new(config: usher_picker::Config, intake: Intake, observers: Vec<Arc<dyn Observer>>) -> Arc<Self> {
        let shared = Arc::new(Shared { observers, ..Shared::default() });
        let state = State::new(Picker::new(config, fastrand::u64(..)), shared.clone());
        let scheduler = Arc::new(Self { state: Mutex::new(state), intake: RwLock::default(), shared });
        scheduler.set_intake(intake);
        scheduler
    }

    /// The scrapers report to the scheduler, so they can only be made after it.
    pub fn attach(&self, scrapers: Arc<Scrapers>) {
        self.shared.scrapers.get_or_init(|| scrapers);
    }

    /// Locks the picker. Every request waits for as long as this is held.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Tells the picker of something that is not one of this gateway's requests.
    pub fn tell(&self, event: Event) {
        self.lock().tell(event, Instant::now());
    }

    pub fn intake(&self) -> Arc<Intake> {
        self.intake.read().clone()
    }

    pub fn set_intake(&self, intake: Intake) {
        self.lock().want_headers(intake.classifier.headers().map(String::from).collect());
        *self.intake.write() = intake.into();
    }

    /// Reads a request, outside any lock.
    pub fn arrival(&self, head: Head, body: &[u8], body_bytes: u64, annotate: bool) -> Arrival {
        let arrived = Instant::now();
        let raw = Raw { path: &head.path, headers: &head.headers, body, body_bytes };
        let prepared = self.intake().prepare(raw, fastrand::u64(..));
        let lists_models = head.method == "GET" && head.path.trim_end_matches('/').ends_with("/v1/models");
        let union = self.shared.scrapers.get().filter(|_| lists_models).and_then(|scrapers| scrapers.models_union());
        let route = Route {
            edit: prepared.edit.map(|(span, text)| Edit { start: span.start, end: span.end, text }),
            read_usage: prepared.expects_usage,
            reply: union.and_then(|body| String::from_utf8(body.into()).ok()),
            ..Route::default()
        };
        let tracked = RequestState {
            request_id: head.request_id,
            path: head.path,
            asked_model: prepared.asked_model,
            ..RequestState::new(prepared.request, arrived)
        };
        Arrival { tracked, route, annotate }
    }

    /// [`Scheduler::arrival`], on another thread if the body is large. `None` if the runtime is shutting down.
    pub async fn read(self: &Arc<Self>, head: Head, body: bytes::Bytes, size: u64, annotate: bool) -> Option<Arrival> {
        if body.len() <= INLINE_BODY_BYTES {
            return Some(self.arrival(head, &body, size, annotate));
        }
        let scheduler = self.clone();
        tokio::task::spawn_blocking(move || scheduler.arrival(head, &body, size, annotate)).await.ok()
    }

    /// Gives the picker its ticks.
    pub async fn keep_time(self: Arc<Self>) -> Infallible {
        loop {
            let deadline = self.lock().set_alarm();
            let rung = self.shared.alarm.notified();
            let Some(deadline) = deadline else {
                rung.await;
                continue;
            };
            if tokio::time::timeout_at(deadline.into(), rung).await.is_err() {
                self.tell(Event::Tick);
            }
        }
    }
}

fn settings(headers: Vec<String>, picker: &Picker) -> FilterSettings {
    let texts = |addresses: Vec<_>| addresses.iter().map(ToString::to_string).collect();
    let models = picker.model_map().into_iter().map(|(model, addresses)| (model.to_string(), texts(addresses)));
    let settings = FilterSettings { version: 0, headers, models: models.collect() };
    FilterSettings { version: xxh3_64(&postcard::to_stdvec(&settings).unwrap_or_default()), ..settings }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduler").finish_non_exhaustive()
    }
}
