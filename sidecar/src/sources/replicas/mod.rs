//! Shares picks, first tokens and releases with the gateway's other replicas, through a stream in Valkey or Redis.
//!
//! No request waits for any of this. Without the store, a replica routes on what it sees itself.

mod args;
mod store;

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use scopeguard::ScopeGuard;
use tokio::{sync::watch, time::sleep};
use usher_scheduler::replicas::{Age, Batch};

pub use self::{
    args::Args,
    store::{Connection, Cursor, Page, Store},
};
use crate::{base::fault::Fault, scheduler::Scheduler, sources::discovery::Listing};

/// It holds the fingerprints of some 600 million tokens.
const MAX_STREAM_BYTES: u64 = 64 << 20;
const RETRY: Duration = Duration::from_secs(1);
/// The fault of unreadable entries is over once there has been none for this long.
const UNREADABLE_QUIET: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct Replicas {
    store: Store,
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
        Ok(store.map(|store| Self { store, sharing: watch::Sender::default() }))
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn sharing(&self) -> watch::Receiver<Sharing> {
        self.sharing.subscribe()
    }

    pub async fn share(self, scheduler: Arc<Scheduler>, listing: watch::Receiver<Listing>) -> Infallible {
        await_pool(&scheduler).await;
        Exchange { scheduler, listing, sharing: self.sharing }.stay_connected(&self.store).await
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
    scheduler: Arc<Scheduler>,
    listing: watch::Receiver<Listing>,
    sharing: watch::Sender<Sharing>,
}

/// What outlasts a connection.
struct Reading {
    cursor: Cursor,
    unreadable: Fault,
    last_unreadable: Instant,
}

impl Exchange {
    async fn stay_connected(&self, store: &Store) -> Infallible {
        let mut fault = Fault::new("sharing state", store);
        let unreadable = Fault::new("reading other replicas' entries", store);
        let mut reading =
            Reading { cursor: Cursor::new(MAX_STREAM_BYTES), unreadable, last_unreadable: Instant::now() };
        loop {
            let Err(error) = self.session(store, &mut reading, &mut fault).await;
            fault.fail(error);
            self.sharing.send_modify(|it| *it = Sharing { is_up: false, failures: it.failures + 1, ..*it });
            sleep(RETRY.mul_f64(0.5 + fastrand::f64())).await;
        }
    }

    async fn session(&self, store: &Store, reading: &mut Reading, fault: &mut Fault) -> anyhow::Result<Infallible> {
        let (mut reader, mut writer) = tokio::try_join!(store.connect(), store.connect())?;
        self.catch_up(&mut reader, &mut reading.cursor).await?;
        // A store that is full or read-only can still be read, so only a write shows that it works.
        self.send(&mut writer).await?;
        fault.clear();
        self.sharing.send_modify(|sharing| sharing.is_up = true);
        tracing::debug!(%store, "caught up with the other replicas");
        tokio::select! {
            error = self.listen(&mut reader, reading) => error,
            error = self.publish(&mut writer) => error,
        }
    }

    async fn catch_up(&self, reader: &mut Connection<'_>, cursor: &mut Cursor) -> anyhow::Result<()> {
        reader.align(cursor).await?;
        loop {
            let Page { entries, is_last } = reader.read(cursor, false).await?;
            let servers = incarnations(&self.listing.borrow()).collect();
            for batch in entries.iter().filter_map(|entry| Batch::decode(entry).ok()) {
                self.receive(batch, Age::Past(&servers));
            }
            if is_last {
                return Ok(());
            }
        }
    }

    async fn listen(&self, reader: &mut Connection<'_>, reading: &mut Reading) -> anyhow::Result<Infallible> {
        loop {
            let Page { entries, .. } = reader.read(&mut reading.cursor, true).await?;
            if entries.is_empty() {
                // The stream may have been flushed, and have begun again below the cursor.
                reader.align(&mut reading.cursor).await?;
            }
            for entry in entries {
                match Batch::decode(&entry) {
                    Ok(batch) => self.receive(batch, Age::Fresh),
                    Err(why) => {
                        reading.unreadable.fail(why);
                        reading.last_unreadable = Instant::now();
                    }
                }
            }
            if reading.last_unreadable.elapsed() >= UNREADABLE_QUIET {
                reading.unreadable.clear();
            }
        }
    }

    fn receive(&self, batch: Batch, age: Age<'_>) {
        if self.scheduler.update(|state| state.receive(batch, age, Instant::now())) {
            self.sharing.send_modify(|sharing| sharing.received += 1);
        }
    }

    async fn publish(&self, writer: &mut Connection<'_>) -> anyhow::Result<Infallible> {
        loop {
            self.scheduler.batch_is_due.notified().await;
            self.send(writer).await?;
        }
    }

    /// What the store does not take is sent later, also if this is cancelled.
    async fn send(&self, writer: &mut Connection<'_>) -> anyhow::Result<()> {
        let mut batch = self.scheduler.update(|state| state.take_batch(Instant::now()));
        batch.name_servers(|address| Some(incarnations(&self.listing.borrow()).find(|it| it.0 == address)?.1));
        let entry = batch.encode();
        let unsent = scopeguard::guard(batch, |batch| self.scheduler.update(|state| state.put_back(batch)));
        writer.append(&entry).await?;
        ScopeGuard::into_inner(unsent);
        self.sharing.send_modify(|sharing| sharing.sent += 1);
        Ok(())
    }
}

fn incarnations(listing: &Listing) -> impl Iterator<Item = (SocketAddr, u64)> {
    listing.members.iter().flatten().filter_map(|member| Some((member.eligible()?, member.incarnation)))
}
