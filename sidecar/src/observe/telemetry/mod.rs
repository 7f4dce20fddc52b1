//! What usher remembers of its requests and its pool, for Prometheus and the debug listener.
//!
//! A request's end is recorded under the scheduler's lock, so recording only adds to plain numbers and overwrites an
//! old record. Names, labels and text are made when someone asks for them.

mod cardinality;
mod compat;
mod divergence;
mod endings;
mod endpoint;
mod exposition;
mod figures;
mod histogram;
mod history;
mod leaving;
mod limits;
mod models;
mod native;
mod objectives;
mod pool;
mod queue;
mod reason;
mod record;
mod roles;
mod split;
mod surprises;
mod tenant;
mod tenants;
mod times;
mod totals;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use foldhash::HashSet;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::watch;
use usher_picker::{RequestId, intake::Outline};
use usher_scheduler::{Charge, Finish, RequestState};

use self::{
    compat::{Compat, Names},
    divergence::Divergence,
    history::History,
    native::Native,
    totals::Window,
};
pub use self::{
    divergence::Part,
    endings::{Ending, Endings, Fate, Outcomes},
    endpoint::{Endpoint, Rank, State},
    exposition::Exposition,
    history::{Found, Search},
    models::{Model, base_of},
    pool::Pool,
    queue::Queue,
    record::{Record, clip, milliseconds},
    surprises::Surprises,
    tenant::{Tenant, by_tenant},
    times::{Times, spoken},
    totals::{Recent, Totals},
};
use crate::{
    scheduler::{Observer, Scheduler},
    sources::replicas::Sharing,
};

#[derive(Clone, Debug, Default, clap::Args, Serialize)]
#[serde(rename_all = "camelCase")]
#[group(skip)]
#[command(next_help_heading = "Sidecar")]
pub struct Args {
    /// Also export the Go endpoint picker's metrics, under its old names, its new ones, or both
    #[arg(long, value_name = "NAMES")]
    compat_metrics: Option<Names>,
}

#[derive(Debug)]
pub struct Telemetry {
    stats: Mutex<Stats>,
    /// The pool as of the last refresh, and the models that it lists.
    pool: Mutex<Arc<Pool>>,
    listed: Mutex<Arc<HashSet<Arc<str>>>>,
    scrape_failures: AtomicU64,
    config_error: Mutex<Option<String>>,
    sharing: OnceLock<watch::Receiver<Sharing>>,
}

/// The lock on these may be taken under the scheduler's, and never the other way round.
#[derive(Debug)]
struct Stats {
    native: Native,
    compat: Option<Compat>,
    history: History,
    endings: Endings,
    divergence: Divergence,
    surprises: Surprises,
    window: Window,
}

impl Telemetry {
    /// `pool_name` is the name of the InferencePool, if there is one.
    pub fn new(args: &Args, pool_name: Option<&str>) -> Arc<Self> {
        let compat = args.compat_metrics.map(|names| Compat::new(names, pool_name.unwrap_or("usher")));
        let stats = Stats {
            native: Native::default(),
            compat,
            history: History::default(),
            endings: Endings::default(),
            divergence: Divergence::default(),
            surprises: Surprises::default(),
            window: Window::new(Instant::now()),
        };
        Arc::new(Self {
            stats: Mutex::new(stats),
            pool: Mutex::default(),
            listed: Mutex::default(),
            scrape_failures: AtomicU64::new(0),
            config_error: Mutex::default(),
            sharing: OnceLock::new(),
        })
    }

    pub fn scrape_failed(&self) {
        self.scrape_failures.fetch_add(1, Ordering::Relaxed);
    }

    pub fn config_was_read(&self, error: Option<String>) {
        *self.config_error.lock() = error;
    }

    /// Why the config file was not reloaded, while it has that mistake.
    pub fn config_error(&self) -> Option<String> {
        self.config_error.lock().clone()
    }

    pub fn follow_sharing(&self, sharing: watch::Receiver<Sharing>) {
        self.sharing.get_or_init(|| sharing);
    }

    /// `None` without a state store.
    pub fn sharing(&self) -> Option<Sharing> {
        self.sharing.get().map(|sharing| *sharing.borrow())
    }

    /// Sets the pool's gauges, and which models are known to be real.
    pub fn refresh(&self, pool: Pool) {
        let listed = Arc::new(pool.model_names());
        let now = Instant::now();
        *self.pool.lock() = Arc::new(pool);
        // The old list may be long, so it is freed here and not under the lock of the stats.
        let _old = std::mem::replace(&mut *self.listed.lock(), listed.clone());
        let mut stats = self.stats.lock();
        let Stats { native, compat, surprises, window, .. } = &mut *stats;
        surprises.review(now);
        window.note(native.totals, now);
        native.models.review(&listed, now);
        let has_overflowed = native.tenants.review(now);
        if let Some(compat) = compat {
            compat.flows.review(&listed, now);
        }
        drop(stats);
        if has_overflowed {
            tracing::warn!(
                limit = tenants::MAX_ACCOUNTS,
                "too many pairs of a tenant and a model: the rest are counted as the tenant other"
            );
        }
    }

    /// Its part of the page at `/metrics`.
    pub fn metrics(&self, scheduler: &Scheduler) -> Exposition {
        // Copies, so that no request waits for the page to be written.
        let (native, compat) = {
            let stats = self.stats.lock();
            (stats.native.clone(), stats.compat.clone())
        };
        let mut out = Exposition::default();
        let pool = self.pool.lock().clone();
        let queue = Queue::read(scheduler);
        native.write(&mut out);
        native::write_process(&mut out, self.scrape_failures.load(Ordering::Relaxed));
        native::write_config(&mut out, self.config_error().is_none());
        native::write_sharing(&mut out, self.sharing());
        native::write_queue(&mut out, &queue);
        native::write_pool(&mut out, &pool);
        roles::write(&mut out, &pool);
        limits::write(&mut out, scheduler);
        models::with_requests(&pool.models, &pool.bases, &scheduler.requests(), Instant::now())
            .iter()
            .for_each(|model| models::write(&mut out, model));
        if let Some(compat) = compat {
            let open = compat.count_in_flight(scheduler.requests().iter().map(|(_, tracked)| &**tracked));
            compat.write(&mut out, &open, &pool, &queue, &native.pick_time);
        }
        out
    }

    /// Where the turns of conversations have lately differed before their messages.
    pub fn divergence(&self) -> Vec<Part> {
        self.stats.lock().divergence.parts().collect()
    }

    pub fn endings(&self) -> Endings {
        self.stats.lock().endings.clone()
    }

    pub fn surprises(&self) -> Surprises {
        self.stats.lock().surprises.clone()
    }

    /// What the client of one request could mend.
    pub fn note_on(&self, outline: &Outline) -> Option<&'static str> {
        self.stats.lock().divergence.of(outline)?.map(Part::note)
    }

    pub fn totals(&self) -> (Totals, Recent) {
        let Stats { native, window, .. } = &mut *self.stats.lock();
        (native.totals, window.recent(native.totals, Instant::now()))
    }

    /// Open requests and remembered ones, newest first.
    pub fn picks(&self, scheduler: &Scheduler, search: &Search) -> Found {
        // In this order, a request that ends in between is in both copies and not in neither.
        let open = scheduler.requests();
        let ended = self.stats.lock().history.records();
        search.run(open, ended)
    }
}

impl Observer for Telemetry {
    fn decided(&self, took: Duration) {
        self.stats.lock().native.pick_time.observe(took.as_secs_f64());
    }

    fn charged(&self, charge: &Charge) {
        self.stats.lock().native.charge(charge);
    }

    fn finished(&self, id: RequestId, tracked: &RequestState, finish: &Finish) {
        let Stats { native, compat, history, endings, divergence, surprises, .. } = &mut *self.stats.lock();
        let note = divergence.observe(&tracked.outline).map(Part::note);
        let record = history.remember(id, tracked, finish, note);
        native.count(tracked, record);
        endings.add(tracked, record);
        surprises.observe(record);
        if let Some(compat) = compat {
            compat.count(tracked, finish, record);
        }
    }
}
