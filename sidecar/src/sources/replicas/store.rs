//! The stream in Valkey or Redis.

use std::{collections::VecDeque, fmt, time::Duration};

use anyhow::{Context as _, anyhow};
use redis::{
    AsyncConnectionConfig, Client, FromRedisValue, RedisError, Value,
    aio::MultiplexedConnection,
    cmd,
    streams::{StreamId, StreamRangeReply, StreamReadReply},
};

/// What the store spends on an entry beside its value.
const ENTRY_OVERHEAD: u64 = 64;
/// A stream is cut in so many steps.
const MARKS: u64 = 64;
/// A stream that nobody has written to for this long is deleted.
const IDLE_LIFE: Duration = Duration::from_secs(3600);
const FIELD: &str = "batch";

/// A store that takes longer over one command has failed.
const TIMEOUT: Duration = Duration::from_secs(5);
const BLOCK: Duration = Duration::from_secs(1);
/// A read asks for about this many bytes, so that even a slow link delivers them in time.
const PAGE_BYTES: usize = 1 << 20;
const MAX_PAGE_ENTRIES: usize = 128;

pub struct Store {
    client: Client,
    key: String,
}

/// A read that waits holds up its connection, so the writer has another.
#[derive(Debug)]
pub struct Connection<'a> {
    store: &'a Store,
    inner: MultiplexedConnection,
    /// How many entries to ask for, going by the size of the last ones.
    page_entries: usize,
}

#[derive(Debug)]
pub struct Page {
    pub entries: Vec<Vec<u8>>,
    pub is_last: bool,
}

impl Store {
    pub fn new(client: Client, key: String) -> Self {
        Self { client, key }
    }

    /// Another stream in the same store.
    pub fn beside(&self, name: &str) -> Self {
        Self::new(self.client.clone(), format!("{}:{name}", self.key))
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub async fn connect(&self) -> anyhow::Result<Connection<'_>> {
        let config = AsyncConnectionConfig::new().set_connection_timeout(Some(TIMEOUT));
        let config = config.set_response_timeout(Some(TIMEOUT));
        let inner = self.client.get_multiplexed_async_connection_with_config(&config).await;
        let inner = inner.map_err(|error| self.censor(error)).context("cannot connect")?;
        Ok(Connection { store: self, inner, page_entries: 1 })
    }

    /// A server may quote a command that it does not know, and that may be the login.
    fn censor(&self, error: RedisError) -> anyhow::Error {
        match self.client.get_connection_info().redis_settings().password() {
            Some(password) if !password.is_empty() => anyhow!(error.to_string().replace(password, "***")),
            _ => anyhow!(error.to_string()),
        }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} key {}", super::args::public_name(self.client.get_connection_info()), self.key)
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Connection<'_> {
    pub async fn append(&mut self, entry: &[u8]) -> anyhow::Result<()> {
        let key = &self.store.key;
        let mut commands = redis::pipe();
        commands.cmd("XADD").arg(key).arg("*").arg(FIELD).arg(entry);
        commands.cmd("EXPIRE").arg(key).arg(IDLE_LIFE.as_secs());
        self.write(&commands).await
    }

    pub async fn write(&mut self, commands: &redis::Pipeline) -> anyhow::Result<()> {
        commands.exec_async(&mut self.inner).await.map_err(|error| self.store.censor(error)).context("cannot write")
    }

    /// Moves the cursor back if it is past the stream's end: a store that has lost entries may use their ids again.
    pub async fn align(&mut self, cursor: &mut Cursor) -> anyhow::Result<()> {
        let command = cmd("XREVRANGE").arg(&self.store.key).arg(&["+", "-", "COUNT", "1"]).to_owned();
        let newest: StreamRangeReply = self.ask(command).await?;
        let end = newest.ids.first().map(Position::of).transpose()?.unwrap_or_default();
        if end < cursor.at {
            cursor.at = end;
            cursor.marks.retain(|&mark| mark <= end);
        }
        Ok(())
    }

    /// The entries after the cursor. Also trims the stream's oldest entries, if the new ones have made it too large.
    pub async fn read(&mut self, cursor: &mut Cursor, wait: bool) -> anyhow::Result<Page> {
        let mut command = cmd("XREAD");
        if wait {
            command.arg("BLOCK").arg(BLOCK.as_millis() as u64);
        }
        command.arg("COUNT").arg(self.page_entries).arg("STREAMS").arg(&self.store.key).arg(cursor.at.to_string());
        let response: Option<StreamReadReply> = self.ask(command).await?;

        let mut entries = Vec::new();
        for mut entry in response.into_iter().flat_map(|response| response.keys).flat_map(|stream| stream.ids) {
            let value = if let Some(Value::BulkString(value)) = entry.map.remove(FIELD) { value } else { Vec::new() };
            cursor.advance(Position::of(&entry)?, value.len());
            entries.push(value);
        }
        if let Some(start) = cursor.surplus() {
            let trim = cmd("XTRIM").arg(&self.store.key).arg("MINID").arg(start.to_string()).to_owned();
            self.ask::<u64>(trim).await?;
        }
        let is_last = entries.len() < self.page_entries;
        if let Some(largest) = entries.iter().map(Vec::len).max() {
            self.page_entries = (PAGE_BYTES / largest.max(1)).clamp(1, MAX_PAGE_ENTRIES);
        }
        Ok(Page { entries, is_last })
    }

    pub async fn ask<T: FromRedisValue>(&mut self, command: redis::Cmd) -> anyhow::Result<T> {
        command.query_async(&mut self.inner).await.map_err(|error| self.store.censor(error)).context("cannot read")
    }
}

/// The id of an entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Position(u64, u64);

impl Position {
    fn of(entry: &StreamId) -> anyhow::Result<Self> {
        let parts = entry.id.split_once('-').and_then(|(ms, count)| Some(Self(ms.parse().ok()?, count.parse().ok()?)));
        parts.context("an entry has an invalid id")
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0, self.1)
    }
}

/// How far the stream has been read. The store can cap a stream only by its number of entries, whose sizes differ a
/// thousandfold; but every replica reads every entry, and so knows where to cut.
#[derive(Debug)]
pub struct Cursor {
    mark_spacing: u64,
    at: Position,
    /// A position for every `mark_spacing` bytes that were read, oldest first.
    marks: VecDeque<Position>,
    unmarked_bytes: u64,
}

impl Cursor {
    /// The stream is to be cut to about this size.
    pub fn new(max_bytes: u64) -> Self {
        Self { mark_spacing: max_bytes / MARKS, at: Position::default(), marks: VecDeque::new(), unmarked_bytes: 0 }
    }

    fn advance(&mut self, to: Position, bytes: usize) {
        self.at = to;
        self.unmarked_bytes += bytes as u64 + ENTRY_OVERHEAD;
        self.marks.extend(std::iter::repeat_n(to, (self.unmarked_bytes / self.mark_spacing) as usize));
        self.unmarked_bytes %= self.mark_spacing;
    }

    /// Where the stream should now begin, if that has changed.
    fn surplus(&mut self) -> Option<Position> {
        let excess = self.marks.len().saturating_sub(MARKS as usize - 1);
        self.marks.drain(..excess).next_back()
    }
}
