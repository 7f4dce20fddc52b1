//! All the usage that a gateway knows of, in memory and on disk.

use std::{ops::RangeInclusive, path::PathBuf, sync::Arc};

use anyhow::Context as _;
use jiff::civil::Date;
use parking_lot::Mutex;

use super::{
    book::Book,
    database::Database,
    report::{Dimension, Line, Sums},
    row::{Key, Rows, Tally},
};
use crate::base::{fault::Fault, offload};

/// Where usage is saved.
#[derive(Clone, Debug)]
pub enum Place {
    Given(PathBuf),
    /// A file that the operator has not named. It is made only once a tenant has used something.
    Default(PathBuf),
    Nowhere,
}

#[derive(Debug)]
pub struct Archive {
    pub(super) book: Arc<Book>,
    place: Place,
    /// A long report must not hold up a save, so each has its own connection.
    writer: Option<Mutex<(Database, Fault)>>,
    reader: Option<Mutex<Database>>,
}

impl Archive {
    pub fn new(book: Arc<Book>, place: Place) -> Arc<Self> {
        let path = if let Place::Given(path) | Place::Default(path) = &place { Some(path) } else { None };
        let writer = path.map(|path| Mutex::new((Database::at(path), Fault::new("saving usage", path.display()))));
        Arc::new(Self { book, writer, reader: path.map(|path| Database::at(path).into()), place })
    }

    /// What cannot be saved stays in memory, for the next time.
    pub(super) async fn save(self: &Arc<Self>) {
        if self.writer.is_some() && !self.book.unsaved.lock().0.is_empty() {
            let this = self.clone();
            offload::always(move || this.write()).await;
        }
    }

    fn write(&self) -> Option<()> {
        let (database, fault) = &mut *self.writer.as_ref()?.lock();
        let rows = self.book.unsaved.lock().clone();
        let has_tenants = rows.0.keys().any(|key| !key.tenant.is_empty());
        (has_tenants || matches!(self.place, Place::Given(_)) || database.exists()).then_some(())?;
        fault.observe(database.merge(&rows))?;
        self.book.unsaved.lock().subtract(&rows);
        Some(())
    }

    /// Whether the last attempt to save has failed.
    pub fn is_failing(&self) -> bool {
        self.writer.as_ref().and_then(Mutex::try_lock).is_some_and(|writer| writer.1.is_active())
    }

    pub(super) async fn rows_of(self: &Arc<Self>, day: Date) -> anyhow::Result<Rows> {
        self.fold(day..=day, true, Rows::default(), |rows, key, tally| rows.merge([(key, tally)])).await
    }

    pub(super) async fn lines(
        self: &Arc<Self>,
        days: RangeInclusive<Date>,
        by: Vec<Dimension>,
    ) -> anyhow::Result<Vec<Line>> {
        let sums = self.fold(days, false, Sums::by(by), |sums, key, tally| sums.add(&key, tally)).await?;
        offload::always(|| sums.into_lines()).await.context("the sidecar is stopping")
    }

    /// Visits the newest copy of each row of these days, or the newest that may leave this sidecar if `only_ripe`.
    async fn fold<T: Send + 'static>(
        self: &Arc<Self>,
        days: RangeInclusive<Date>,
        only_ripe: bool,
        mut value: T,
        visit: fn(&mut T, Key, Tally),
    ) -> anyhow::Result<T> {
        let this = self.clone();
        let fold = move || {
            // In this order, a row that is saved meanwhile is seen twice, and not missed.
            let Rows(mut recent) = if only_ripe { this.book.unsaved.lock().clone() } else { this.book.recent() };
            if let Some(database) = &this.reader {
                database.lock().for_each(&days, |key, saved| {
                    let tally = recent.remove(&key).map_or(saved, |tally| tally.max(saved));
                    visit(&mut value, key, tally);
                })?;
            }
            recent
                .into_iter()
                .filter(|(key, _)| days.contains(&key.day))
                .for_each(|(key, tally)| visit(&mut value, key, tally));
            Ok(value)
        };
        offload::always(fold).await.context("the sidecar is stopping")?
    }
}
