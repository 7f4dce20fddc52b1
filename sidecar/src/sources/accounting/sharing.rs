//! Shares budgets and usage with the other replicas, through the store.
//!
//! A stream carries the budgets' announcements, and each row of usage as it grows. A hash for each day has the rows too, for
//! replicas that come later. Every replica keeps every row, so those that are running refill a store that has lost its data.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use jiff::{ToSpan as _, civil::Date};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use usher_scheduler::budgets::{Announcement, DAY_S};

use super::{
    archive::Archive,
    row::{Rows, today},
};
use crate::{
    base::fault::Fault,
    scheduler::Scheduler,
    sources::replicas::{Connection, Cursor, Page, Sharing, Store},
};

/// The first byte of each entry, field and value. Those of another version are skipped.
const VERSION: u8 = 1;
const MAX_STREAM_BYTES: u64 = 8 << 20;
/// The store keeps a day's rows for so many days.
const KEPT_DAYS: i32 = 400;
const ROWS_PER_ENTRY: usize = 1000;
/// An announcement that no request waits for goes out within the first, and no two are closer than the second.
const PERIOD: Duration = Duration::from_millis(50);
const PAUSE: Duration = Duration::from_millis(1);
/// A replica that has fallen behind the stream has missed some rows, so it compares its days with the store's this often.
const COMPARISON_PERIOD: Duration = Duration::from_secs(3600);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
enum Entry {
    Announcement(Announcement),
    Rows(Rows),
}

#[derive(Debug)]
pub(super) struct Exchange {
    pub store: Store,
    pub scheduler: Arc<Scheduler>,
    pub archive: Arc<Archive>,
    /// Whether this gateway has all that the store has, and can write to it.
    pub is_level: watch::Sender<bool>,
    /// Rung when rows of today have come that no announcement may cover.
    pub recall: Arc<Notify>,
}

impl Exchange {
    /// A failure of the whole store is logged by the sharing of `picks`.
    pub async fn run(self, picks: watch::Receiver<Sharing>) -> Infallible {
        let fault = Mutex::new(Fault::new("sharing budgets and usage", &self.store));
        let mut cursor = Cursor::new(MAX_STREAM_BYTES);
        let mut failed_alone = false;
        loop {
            let Err(error) = self.session(&mut cursor, &fault).await;
            let is_alone = !self.is_level.send_replace(false) && picks.borrow().is_up;
            if std::mem::replace(&mut failed_alone, is_alone) && is_alone {
                fault.lock().fail(error);
            }
            sleep(RETRY).await;
        }
    }

    async fn session(&self, cursor: &mut Cursor, fault: &Mutex<Fault>) -> anyhow::Result<Infallible> {
        let connect = || self.store.connect();
        let (mut reader, mut writer, mut keeper) = tokio::try_join!(connect(), connect(), connect())?;
        reader.align(cursor).await?;
        while !self.read(&mut reader, cursor, true).await? {}
        self.scheduler.update(|state| state.budgets().announce_all());
        let listen = async {
            loop {
                self.read(&mut reader, cursor, false).await?;
            }
        };
        tokio::select! {
            error = listen => error,
            error = self.announce(&mut writer) => error,
            error = self.keep_rows(&mut keeper, fault) => error,
        }
    }

    /// Returns whether the stream's end has been reached.
    async fn read(&self, reader: &mut Connection<'_>, cursor: &mut Cursor, is_past: bool) -> anyhow::Result<bool> {
        let Page { entries, is_last } = reader.read(cursor, !is_past).await?;
        if entries.is_empty() {
            reader.align(cursor).await?;
        }
        for entry in entries.iter().filter_map(|entry| decode(entry)) {
            match entry {
                Entry::Announcement(it) => {
                    self.scheduler.update(|state| state.budgets().receive(it, is_past, Instant::now()))
                }
                Entry::Rows(rows) => self.take(rows),
            }
        }
        Ok(is_last)
    }

    fn take(&self, Rows(rows): Rows) {
        let book = &self.archive.book;
        book.unsaved.lock().merge(rows.into_iter().filter(|(key, _)| key.sidecar != book.sidecar));
    }

    async fn announce(&self, writer: &mut Connection<'_>) -> anyhow::Result<Infallible> {
        loop {
            if let Some(announcement) = self.scheduler.update(|state| state.budgets().announce(Instant::now())) {
                writer.append(&encode(&Entry::Announcement(announcement))?).await?;
                sleep(PAUSE).await;
            }
            let _ = timeout(PERIOD, self.scheduler.announcement_is_due.notified()).await;
        }
    }

    async fn keep_rows(&self, keeper: &mut Connection<'_>, fault: &Mutex<Fault>) -> anyhow::Result<Infallible> {
        loop {
            for day in today().series(-1.day()).take(KEPT_DAYS as usize) {
                self.compare(keeper, day).await?;
            }
            let compared = Instant::now();
            while compared.elapsed() < COMPARISON_PERIOD {
                if let Some(unshared) = &self.archive.book.unshared {
                    let rows = unshared.lock().clone();
                    self.publish(keeper, &rows).await?;
                    unshared.lock().subtract(&rows);
                }
                if !self.is_level.send_replace(true) {
                    fault.lock().clear();
                }
                sleep(PERIOD * 5).await;
            }
        }
    }

    /// Gives the store what it lacks of one day, and takes what this gateway lacks.
    async fn compare(&self, keeper: &mut Connection<'_>, day: Date) -> anyhow::Result<()> {
        let fields: Vec<(Vec<u8>, Vec<u8>)> = keeper.ask(redis::cmd("HGETALL").arg(self.hash(day)).to_owned()).await?;
        let theirs = Rows(fields.iter().filter_map(|(key, tally)| decode(key).zip(decode(tally))).collect());
        // A file that cannot be read is logged when it is written.
        let ours = self.archive.rows_of(day).await.unwrap_or_default();
        self.take(theirs.newer_than(&ours));
        (day == today()).then(|| self.recall.notify_one());
        self.publish(keeper, &ours.newer_than(&theirs)).await
    }

    async fn publish(&self, keeper: &mut Connection<'_>, rows: &Rows) -> anyhow::Result<()> {
        for some in Vec::from_iter(&rows.0).chunks(ROWS_PER_ENTRY) {
            let mut commands = redis::pipe();
            for of_day in some.chunk_by(|(a, _), (b, _)| a.day == b.day) {
                let day = of_day[0].0.day;
                commands.cmd("HSET").arg(self.hash(day));
                for (key, tally) in of_day {
                    commands.arg(encode(key)?).arg(encode(tally)?);
                }
                let days_left = KEPT_DAYS - (today() - day).get_days();
                commands.cmd("EXPIRE").arg(self.hash(day)).arg(i64::from(days_left) * DAY_S.cast_signed());
            }
            keeper.write(&commands).await?;
            let rows = Rows(some.iter().map(|&(key, tally)| (key.clone(), *tally)).collect());
            keeper.append(&encode(&Entry::Rows(rows))?).await?;
        }
        Ok(())
    }

    fn hash(&self, day: Date) -> String {
        format!("{}:{day}", self.store.key())
    }
}

fn encode(value: &impl Serialize) -> anyhow::Result<Vec<u8>> {
    postcard::to_extend(value, vec![VERSION]).context("cannot encode usage")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes.strip_prefix(&[VERSION])?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::accounting::row::{Key, Tally};

    #[test]
    fn a_row_in_the_store_keeps_its_bytes() {
        let day = Date::constant(2030, 1, 31);
        let key = Key { day, tenant: "t".into(), model: "m".into(), has_overflowed: true, sidecar: 300 };
        assert_eq!(decode(b"\x01\x0a2030-01-31\x01t\x01m\x01\xac\x02"), Some(key));
        let tally = Tally { requests: 1, input_tokens: 4, cached_tokens: 3, output_tokens: 2 };
        assert_eq!([decode(&[1, 1, 4, 3, 2]), decode(&[2, 1, 4, 3, 2])], [Some(tally), None]);
    }
}
