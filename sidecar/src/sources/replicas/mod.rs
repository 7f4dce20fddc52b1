//! Shares picks, first tokens and releases with the gateway's other replicas, through a stream in Valkey or Redis.
//!
//! No request waits for any of this. Without the store, a replica routes on what it sees itself.

mod args;
mod batch;
mod outbox;
mod peers;
mod store;

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use scopeguard::ScopeGuard;
use tokio::{
    sync::watch,
    time::{sleep, timeout_at},
};

pub use self::args::Args;
use self::{
    batch::{Batch, Change, Extras, Stored},
    outbox::Outbox,
    peers::{Age, HEARTBEAT_PERIOD, Incarnations, Peers},
    store::{Connection, Cursor, Page, Store},
};
use crate::{
    base::fault::Fault,
    scheduler::{Observer, Scheduler, StoredResponse},
    sources::discovery::Listing,
};

/// The least time between two batches. A change that comes after a pause leaves at once.
const BATCH_PERIOD: Duration = Duration::from_millis(5);
const RETRY: Duration = Duration::from_secs(1);
/// The fault of unreadable entries is over once there has been none for this long.
const UNREADABLE_QUIET: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct Replicas {
    store: Store,
    outbox: Arc<Outbox>,
    sharing: watch::Sender<Sharing>,
}

/// How the sharing goes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sharing {
    pub is_up: bool,
    pub failures: u64,
    /// Batches.
    pub sent: u64,
    pub received: u64,
}

impl Replicas {
    /// `None` without `--state-url`. `pool` names the pool alike on all its replicas, and no other pool.
    pub fn new(args: &Args, pool: &str) -> anyhow::Result<Option<Self>> {
        let store = args.client()?.map(|client| Store::new(client, args.key(pool)));
        Ok(store.map(|store| Self { store, outbox: Arc::default(), sharing: watch::Sender::default() }))
    }

    /// For the scheduler that is then given to [`Self::share`].
    pub fn observer(&self) -> Arc<dyn Observer> {
        self.outbox.clone()
    }

    pub fn sharing(&self) -> watch::Receiver<Sharing> {
        self.sharing.subscribe()
    }

    pub async fn share(self, scheduler: Arc<Scheduler>, listing: watch::Receiver<Listing>) -> Infallible {
        await_pool(&scheduler).await;
        let exchange = Exchange {
            replica: fastrand::u64(..),
            scheduler,
            listing,
            outbox: self.outbox,
            sharing: self.sharing,
            peers: Mutex::default(),
            unreadable: Mutex::new((Fault::new("reading other replicas' entries", &self.store), Instant::now())),
        };
        tokio::select! {
            never = exchange.stay_connected(&self.store) => never,
            never = exchange.sweep() => never,
        }
    }
}

/// The stream's past entries can only be filed under endpoints that are known, and how many fit depends on those
/// endpoints' metrics.
async fn await_pool(scheduler: &Scheduler) {
    const LOOK: Duration = Duration::from_millis(50);
    let mut looks_left = 20;
    while looks_left > 0 {
        let endpoints = scheduler.pool().endpoints;
        if !endpoints.is_empty() {
            if endpoints.iter().all(|endpoint| endpoint.metrics_age.is_some()) {
                return;
            }
            looks_left -= 1;
        }
        sleep(LOOK).await;
    }
}

struct Exchange {
    replica: u64,
    scheduler: Arc<Scheduler>,
    listing: watch::Receiver<Listing>,
    outbox: Arc<Outbox>,
    sharing: watch::Sender<Sharing>,
    peers: Mutex<Peers>,
    /// The fault of entries that cannot be read, and when the last of them came.
    unreadable: Mutex<(Fault, Instant)>,
}

impl Exchange {
    async fn stay_connected(&self, store: &Store) -> Infallible {
        let (mut fault, mut cursor) = (Fault::new("sharing state", store), Cursor::default());
        loop {
            let Err(error) = self.session(store, &mut cursor, &mut fault).await;
            fault.fail(error);
            self.sharing.send_modify(|it| (it.is_up, it.failures) = (false, it.failures + 1));
            sleep(RETRY.mul_f64(0.5 + fastrand::f64())).await;
        }
    }

    async fn session(&self, store: &Store, cursor: &mut Cursor, fault: &mut Fault) -> anyhow::Result<Infallible> {
        let (mut reader, mut writer) = tokio::try_join!(store.connect(), store.connect())?;
        self.catch_up(&mut reader, cursor).await?;
        // A store that is full or read-only can still be read, so only a write shows that it works.
        self.send(&mut writer, self.next_batch(true), self.outbox.take_extras()).await?;
        fault.clear();
        self.sharing.send_modify(|sharing| sharing.is_up = true);
        tracing::debug!(%store, "caught up with the other replicas");
        tokio::select! {
            error = self.listen(&mut reader, cursor) => error,
            error = self.publish(&mut writer) => error,
        }
    }

    async fn catch_up(&self, reader: &mut Connection<'_>, cursor: &mut Cursor) -> anyhow::Result<()> {
        reader.align(cursor).await?;
        loop {
            let Page { entries, is_last } = reader.read(cursor, false).await?;
            let servers = self.incarnations();
            for batch in entries.iter().filter_map(|entry| Batch::decode(entry).ok()) {
                self.receive(batch, Age::Past(&servers));
            }
            if is_last {
                return Ok(());
            }
        }
    }

    async fn listen(&self, reader: &mut Connection<'_>, cursor: &mut Cursor) -> anyhow::Result<Infallible> {
        loop {
            let Page { entries, .. } = reader.read(cursor, true).await?;
            if entries.is_empty() {
                // The stream may have been flushed, and have begun again below the cursor.
                reader.align(cursor).await?;
            }
            for entry in entries {
                match Batch::decode(&entry) {
                    Ok(batch) => self.receive(batch, Age::Fresh),
                    Err(why) => {
                        let (fault, last) = &mut *self.unreadable.lock();
                        fault.fail(why);
                        *last = Instant::now();
                    }
                }
            }
        }
    }

    fn receive(&self, (batch, extras): (Batch, Extras), age: Age<'_>) {
        if batch.replica != self.replica {
            let events = self.peers.lock().receive(batch, extras.notes, age, Instant::now());
            // Together, so that no pick sees a request that both began and ended in this batch.
            self.scheduler.tell_all(events);
            let stored = |Stored { key, address, prompt, output_tokens }| StoredResponse {
                key,
                address,
                prompt,
                output_tokens,
                model: None,
            };
            self.scheduler.remember(extras.stored.into_iter().map(stored).collect());
            self.sharing.send_modify(|sharing| sharing.received += 1);
        }
    }

    /// An idle replica writes nothing, so that it does not push older entries out of the stream.
    async fn publish(&self, writer: &mut Connection<'_>) -> anyhow::Result<Infallible> {
        let mut next_heartbeat = Instant::now() + HEARTBEAT_PERIOD;
        loop {
            let _ = timeout_at(next_heartbeat.into(), self.outbox.filled.notified()).await;
            let heartbeat_is_due = Instant::now() >= next_heartbeat;
            if heartbeat_is_due {
                next_heartbeat = Instant::now() + HEARTBEAT_PERIOD;
            }
            let (batch, extras) = (self.next_batch(heartbeat_is_due), self.outbox.take_extras());
            if !batch.changes.is_empty()
                || extras != Extras::default()
                || batch.in_flight.as_ref().is_some_and(|in_flight| !in_flight.is_empty())
            {
                let pause = sleep(BATCH_PERIOD);
                self.send(writer, batch, extras).await?;
                pause.await;
            }
        }
    }

    /// What the store does not take is sent later, also if this is cancelled.
    async fn send(&self, writer: &mut Connection<'_>, batch: Batch, extras: Extras) -> anyhow::Result<()> {
        let entry = batch.encode(&extras);
        let unsent =
            scopeguard::guard((batch.changes, extras), |(changes, extras)| self.outbox.put_back(changes, extras));
        writer.append(&entry).await?;
        ScopeGuard::into_inner(unsent);
        self.sharing.send_modify(|sharing| sharing.sent += 1);
        Ok(())
    }

    fn next_batch(&self, with_in_flight: bool) -> Batch {
        let (mut changes, in_flight) = if with_in_flight {
            let (changes, in_flight) = self.outbox.take_with_in_flight();
            (changes, Some(in_flight))
        } else {
            (self.outbox.take(), None)
        };
        let listing = self.listing.borrow();
        for change in &mut changes {
            if let Change::Assigned { load, incarnation, .. } = change {
                let member = listing.members.iter().flatten().find(|member| member.eligible() == Some(load.address));
                *incarnation = member.map(|member| member.incarnation);
            }
        }
        Batch { replica: self.replica, changes, in_flight }
    }

    fn incarnations(&self) -> Incarnations {
        let listing = self.listing.borrow();
        listing.members.iter().flatten().filter_map(|member| Some((member.eligible()?, member.incarnation))).collect()
    }

    /// Goes on while the store is away, when every other replica falls silent.
    async fn sweep(&self) -> Infallible {
        loop {
            sleep(HEARTBEAT_PERIOD / 2).await;
            let events = self.peers.lock().sweep(Instant::now());
            self.scheduler.tell_all(events);
            let (fault, last) = &mut *self.unreadable.lock();
            if last.elapsed() >= UNREADABLE_QUIET {
                fault.clear();
            }
        }
    }
}
