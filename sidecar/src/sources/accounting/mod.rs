//! Keeps what each tenant has used: for the usage report, and so that a day's budget outlives the sidecar.

mod archive;
mod book;
mod database;
mod report;
mod row;
mod sharing;

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant, UNIX_EPOCH},
};

use foldhash::HashMap;
use jiff::civil::Date;
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::{sleep, timeout},
};
use usher_scheduler::budgets::Budgets;

use self::{archive::Archive, sharing::Exchange};
pub use self::{
    archive::Place,
    book::Book,
    report::{Dimension, Line, Report},
    row::{Tally, today},
};
use crate::{scheduler::Scheduler, sources::replicas::Replicas};

/// Usage is saved within two of these. See [`Book::turn`].
const TURN: Duration = Duration::from_millis(500);
/// A sidecar that stops waits this long for the store to have all that it knows.
const HANDOVER: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Accounting {
    archive: Arc<Archive>,
    scheduler: Arc<Scheduler>,
    /// `None` without a store.
    is_level: Option<watch::Receiver<bool>>,
}

impl Accounting {
    /// The scheduler has its limits, and the `book` is one of its observers. When this returns, it knows today's usage.
    pub async fn start(
        book: Arc<Book>,
        place: Place,
        scheduler: Arc<Scheduler>,
        replicas: Option<&Replicas>,
        tasks: &mut JoinSet<Infallible>,
    ) -> Self {
        scheduler.update(|state| {
            let mut budgets = Budgets::new(book.sidecar, replicas.is_some(), Instant::now());
            budgets.set_table(state.budgets().table().clone());
            *state.budgets() = budgets;
        });
        let mut this = Self { archive: Archive::new(book, place), scheduler, is_level: None };
        let recall = Arc::new(Notify::new());
        if let Some(replicas) = replicas {
            let exchange = Exchange {
                store: replicas.store().beside("tenants"),
                scheduler: this.scheduler.clone(),
                archive: this.archive.clone(),
                is_level: watch::Sender::default(),
                recall: recall.clone(),
            };
            this.is_level = Some(exchange.is_level.subscribe());
            tasks.spawn(exchange.run(replicas.sharing()));
        }
        this.set_clock();
        this.recall().await;
        tasks.spawn(this.clone().keep(recall));
        this
    }

    pub async fn report(&self, since: Date, until: Date, by: Vec<Dimension>) -> anyhow::Result<Report> {
        let warnings = [
            (
                self.is_level.as_ref().is_some_and(|it| !*it.borrow()),
                "The store is not in reach, so other replicas' usage may be missing.",
            ),
            (
                self.archive.is_failing(),
                "Usage cannot be saved, so a restart would lose some. The gateway's log has the cause.",
            ),
        ];
        let warnings = warnings.into_iter().filter(|&(applies, _)| applies).map(|(_, text)| text.into()).collect();
        Ok(Report { since, until, rows: self.archive.lines(since..=until, by).await?, warnings })
    }

    /// Saves and shares all that is left.
    pub async fn close(&self) {
        let book = &self.archive.book;
        (0..2).for_each(|_| book.turn());
        self.archive.save().await;
        let Some((is_level, unshared)) = self.is_level.as_ref().zip(book.unshared.as_ref()) else { return };
        let has_tenants = self.scheduler.rules().intake.rules.classifier.knows_tenants();
        let handed_over = async {
            while !(unshared.lock().0.is_empty() && *is_level.borrow()) && (has_tenants || *is_level.borrow()) {
                sleep(TURN / 10).await;
            }
        };
        if timeout(HANDOVER, handed_over).await.is_err() {
            tracing::warn!("stopping before the store has all of this gateway's usage");
        }
    }

    async fn keep(self, recall: Arc<Notify>) -> Infallible {
        let turns = async {
            loop {
                sleep(TURN).await;
                self.set_clock();
                self.archive.book.turn();
                self.archive.save().await;
            }
        };
        let recalls = async {
            loop {
                tokio::select! {
                    () = recall.notified() => {}
                    () = self.scheduler.limits_have_changed.notified() => {}
                }
                self.recall().await;
            }
        };
        tokio::select! {
            never = turns => never,
            never = recalls => never,
        }
    }

    fn set_clock(&self) {
        self.scheduler
            .update(|state| state.budgets().set_clock(Instant::now(), UNIX_EPOCH.elapsed().unwrap_or_default()));
    }

    /// Tells the budgets what has been used today.
    async fn recall(&self) {
        let day = today();
        if !self.scheduler.update(|state| state.budgets().table().has_any()) {
            return;
        }
        let mut sums = HashMap::<_, Tally>::default();
        for (key, tally) in self.archive.rows_of(day).await.unwrap_or_default().0 {
            *sums.entry((key.tenant, key.sidecar)).or_default() += tally;
        }
        for ((tenant, sidecar), sum) in sums.into_iter().take_while(|_| day == today()) {
            let (tenant, used) = (
                Some(tenant).filter(|name| !name.is_empty()),
                (sum.input_tokens + sum.output_tokens, sum.cached_tokens),
            );
            self.scheduler.update(|state| state.budgets().recall(tenant, sidecar, used, Instant::now()));
        }
    }
}
