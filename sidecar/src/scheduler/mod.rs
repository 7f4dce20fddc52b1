//! The picker with a clock and a lock around it. Every front door, the scrapers and other replicas meet it here.

mod desk;
mod journey;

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
use usher_wire::{Directions, Edit, Head, Route};
use xxhash_rust::xxh3::xxh3_64;

pub use self::{
    desk::{Desk, Later},
    journey::{Finish, Journey},
};
use crate::sources::scrape::Scrapers;

/// A body up to this size is fingerprinted in about a tenth of a millisecond. A larger one would hold up other calls.
const INLINE_BODY_BYTES: usize = 512 << 10;

/// Follows requests. It is called under the picker's lock, so it must not wait.
pub trait Observer: Send + Sync {
    /// The picker took this long over a request that has just arrived.
    fn decided(&self, _took: std::time::Duration) {}
    /// The request is now booked on its `endpoint`.
    fn booked(&self, _id: RequestId, _journey: &Journey) {}
    fn first_byte(&self, _id: RequestId, _journey: &Journey) {}
    fn finished(&self, id: RequestId, journey: &Journey, finish: &Finish);
}

pub struct Hub {
    desk: Mutex<Desk>,
    intake: RwLock<Arc<Intake>>,
    shared: Arc<Shared>,
}

/// What the desk needs beside its own state.
#[derive(Default)]
struct Shared {
    observers: Vec<Arc<dyn Observer>>,
    scrapers: OnceLock<Arc<Scrapers>>,
    /// Rung when the picker wants a tick sooner than the alarm is set for.
    alarm: Notify,
}

/// A request that is ready for the picker.
#[derive(Debug)]
pub struct Ticket {
    pub journey: Journey,
    /// Its verdict, but for the destinations.
    route: Route,
    annotate: bool,
}

impl Hub {
    pub fn new(config: usher_picker::Config, intake: Intake, observers: Vec<Arc<dyn Observer>>) -> Arc<Self> {
        let shared = Arc::new(Shared { observers, ..Shared::default() });
        let desk = Desk::new(Picker::new(config, fastrand::u64(..)), shared.clone());
        let hub = Arc::new(Self { desk: Mutex::new(desk), intake: RwLock::default(), shared });
        hub.set_intake(intake);
        hub
    }

    /// The scrapers report to the hub, so they can only be made after it.
    pub fn attach(&self, scrapers: Arc<Scrapers>) {
        self.shared.scrapers.get_or_init(|| scrapers);
    }

    /// Locks the picker. Every request waits for as long as this is held.
    pub fn desk(&self) -> MutexGuard<'_, Desk> {
        self.desk.lock()
    }

    /// Tells the picker of something that is not one of this gateway's requests.
    pub fn tell(&self, event: Event) {
        self.desk().tell(event, Instant::now());
    }

    pub fn intake(&self) -> Arc<Intake> {
        self.intake.read().clone()
    }

    pub fn set_intake(&self, intake: Intake) {
        self.desk().want_headers(intake.classifier.headers().map(String::from).collect());
        *self.intake.write() = intake.into();
    }

    /// Reads a request, outside any lock.
    pub fn ticket(&self, head: Head, body: &[u8], body_bytes: u64, annotate: bool) -> Ticket {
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
        let journey = Journey {
            request_id: head.request_id,
            path: head.path,
            asked_model: prepared.asked_model,
            ..Journey::new(prepared.request, arrived)
        };
        Ticket { journey, route, annotate }
    }

    /// [`Hub::ticket`], on another thread if the body is large. `None` if the runtime is shutting down.
    pub async fn read(self: &Arc<Self>, head: Head, body: bytes::Bytes, size: u64, annotate: bool) -> Option<Ticket> {
        if body.len() <= INLINE_BODY_BYTES {
            return Some(self.ticket(head, &body, size, annotate));
        }
        let hub = self.clone();
        tokio::task::spawn_blocking(move || hub.ticket(head, &body, size, annotate)).await.ok()
    }

    /// Gives the picker its ticks.
    pub async fn keep_time(self: Arc<Self>) -> Infallible {
        loop {
            let deadline = self.desk().set_alarm();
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

fn directions(headers: Vec<String>, picker: &Picker) -> Directions {
    let texts = |addresses: Vec<_>| addresses.iter().map(ToString::to_string).collect();
    let models = picker.model_map().into_iter().map(|(model, addresses)| (model.to_string(), texts(addresses)));
    let directions = Directions { version: 0, headers, models: models.collect() };
    Directions { version: xxh3_64(&postcard::to_stdvec(&directions).unwrap_or_default()), ..directions }
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub").finish_non_exhaustive()
    }
}
