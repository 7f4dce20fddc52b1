//! The file in which usage lasts: an SQLite database with one table.

use std::{
    fs,
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, ensure};
use jiff::civil::Date;
use rusqlite::{Connection, params};

use super::row::{Key, Rows, Tally};

/// The database's `user_version`.
const FORMAT: u32 = 1;
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS usage (
        day TEXT NOT NULL, tenant TEXT NOT NULL, model TEXT NOT NULL, overflow INTEGER NOT NULL, sidecar INTEGER NOT NULL,
        requests INTEGER NOT NULL, input_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL,
        PRIMARY KEY (day, tenant, model, overflow, sidecar)
    ) STRICT, WITHOUT ROWID";
const MERGE: &str = "
    INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
        requests = excluded.requests, input_tokens = excluded.input_tokens,
        cached_tokens = excluded.cached_tokens, output_tokens = excluded.output_tokens
    WHERE excluded.requests > requests";

/// It is opened when it is first needed, and again after a failure. Its methods block.
#[derive(Debug)]
pub struct Database {
    path: PathBuf,
    connection: Option<Connection>,
}

impl Database {
    pub fn at(path: &Path) -> Self {
        Self { path: path.into(), connection: None }
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    pub fn merge(&mut self, rows: &Rows) -> anyhow::Result<()> {
        self.with(|connection| {
            let transaction = connection.transaction()?;
            let mut merge = transaction.prepare(MERGE)?;
            for (Key { day, tenant, model, has_overflowed, sidecar }, tally) in &rows.0 {
                let Tally { requests, input_tokens, cached_tokens, output_tokens } = tally;
                let (day, sidecar) = (day.to_string(), sidecar.cast_signed());
                merge.execute(params![
                    day,
                    tenant,
                    model,
                    has_overflowed,
                    sidecar,
                    requests,
                    input_tokens,
                    cached_tokens,
                    output_tokens
                ])?;
            }
            drop(merge);
            Ok(transaction.commit()?)
        })
    }

    pub fn for_each(&mut self, days: &RangeInclusive<Date>, mut visit: impl FnMut(Key, Tally)) -> anyhow::Result<()> {
        if !self.exists() {
            return Ok(());
        }
        self.with(|connection| {
            let mut select = connection.prepare("SELECT * FROM usage WHERE day BETWEEN ? AND ?")?;
            let mut rows = select.query([days.start().to_string(), days.end().to_string()])?;
            while let Some(row) = rows.next()? {
                let (day, tenant, model, has_overflowed, sidecar, requests, input_tokens, cached_tokens, output_tokens): (String, _, _, _, i64, _, _, _, _) = row.try_into()?;
                let key = Key { day: day.parse()?, tenant, model, has_overflowed, sidecar: sidecar.cast_unsigned() };
                visit(key, Tally { requests, input_tokens, cached_tokens, output_tokens });
            }
            Ok(())
        })
    }

    fn with(&mut self, work: impl FnOnce(&mut Connection) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let attempt = || {
            let mut connection = self.connection.take().map_or_else(|| open(&self.path), Ok)?;
            work(&mut connection).map(|()| self.connection = Some(connection))
        };
        attempt().with_context(|| format!("cannot use {}", self.path.display()))
    }
}

fn open(path: &Path) -> anyhow::Result<Connection> {
    path.parent().into_iter().try_for_each(fs::create_dir_all)?;
    let connection = Connection::open(path)?;
    let format: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(format <= FORMAT, "it has format {format}, from a later release, and this one knows only {FORMAT}");
    // Readers then hold up no writer, and a commit outlives the process without waiting for the disk.
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")?;
    if format == 0 {
        connection.execute_batch(&format!("BEGIN IMMEDIATE; {SCHEMA}; PRAGMA user_version = {FORMAT}; COMMIT"))?;
    }
    Ok(connection)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Date = Date::constant(2030, 1, 31);

    fn row(requests: u64) -> Rows {
        let key = Key { day: DAY, tenant: "'\0é".into(), model: "".into(), has_overflowed: true, sidecar: u64::MAX };
        Rows([(key, Tally { requests, input_tokens: 9 * requests, ..Tally::default() })].into())
    }

    fn read(path: &Path) -> anyhow::Result<Rows> {
        let mut rows = Rows::default();
        Database::at(path).for_each(&(DAY..=DAY), |key, tally| rows.merge([(key, tally)])).map(|()| rows)
    }

    #[test]
    fn the_newest_copy_of_a_row_stays_in_whatever_order_they_come() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("new/usage.db");
        [2, 5, 5, 3].into_iter().for_each(|requests| Database::at(&path).merge(&row(requests)).unwrap());
        assert_eq!(read(&path).unwrap(), row(5));
    }

    #[test]
    fn a_file_that_is_not_of_this_format_is_named_and_left_as_it_is() {
        let dir = tempfile::tempdir().unwrap();
        let [later, text] = ["later.db", "text.db"].map(|name| dir.path().join(name));
        Connection::open(&later).unwrap().pragma_update(None, "user_version", 2).unwrap();
        fs::write(&text, "tenant,tokens\n".repeat(99)).unwrap();
        for (path, cause) in [(later, "format 2"), (text, "not a database")] {
            let before = fs::read(&path).unwrap();
            let error = format!("{:#}", Database::at(&path).merge(&row(1)).unwrap_err());
            assert!(error.contains(cause) && read(&path).is_err() && fs::read(&path).unwrap() == before, "{error}");
        }
    }
}
