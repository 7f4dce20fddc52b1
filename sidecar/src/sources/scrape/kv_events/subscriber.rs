//! Follows the events of one rank, and makes sure that none is missed or told twice.

use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use anyhow::Context as _;
use tokio::time::timeout;
use usher_kv_events::{decode, zmtp};
use usher_picker::cache::{News, Tagging};
use xxhash_rust::xxh3::xxh3_64;

use crate::{base::zeromq::Socket, sources::scrape::settings::Feed};

const PAUSE_PER_FEED: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// How long a replay may take to begin, and then to go on.
const REPLAY_START: Duration = Duration::from_secs(5);
const REPLAY_SILENCE: Duration = Duration::from_millis(500);

/// How many ranks this process follows.
static FEEDS: AtomicU32 = AtomicU32::new(0);

/// A busy engine publishes at each step, and to wake for each batch costs more than to read it. So a few feeds are read
/// at once, and many are read several batches at a time.
fn read_pause() -> Duration {
    (PAUSE_PER_FEED * FEEDS.load(Relaxed)).min(LONGEST_PAUSE)
}

#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub ip: IpAddr,
    pub feed: Feed,
    pub tagging: Tagging,
    pub clears_all_tiers: bool,
}

/// How a replay has ended.
enum Replay {
    Whole,
    /// An engine drops what a reader has not taken in time, even the mark of the end.
    CutShort,
    /// The batch that was asked for again is not what it was.
    OtherHistory,
}

/// It outlasts its connections.
#[derive(Debug, Default)]
pub struct Subscriber {
    /// The number of the last batch, and a hash of it.
    last: Option<(u64, u64)>,
    has_begun: bool,
}

impl Subscriber {
    pub async fn follow(&mut self, source: Source, tell: &impl Fn(News)) -> anyhow::Result<Infallible> {
        let mut socket = Socket::connect(SocketAddr::new(source.ip, source.feed.port), "SUB").await?;
        socket.send(&zmtp::subscription()).await?;
        FEEDS.fetch_add(1, Relaxed);
        scopeguard::defer! { FEEDS.fetch_sub(1, Relaxed); }
        if !std::mem::replace(&mut self.has_begun, true) {
            // A pod that comes back to the pool has its old mirror, and a new subscriber.
            tell(News::Gap);
        }
        if !self.catch_up(source, tell).await && self.last.take().is_some() {
            tell(News::Gap);
        }
        tell(News::Following(source.tagging));
        loop {
            socket.pause = read_pause();
            let message = socket.receive().await?;
            let Some((number, payload)) = message.batch() else { continue };
            if self.last.is_some_and(|(last, _)| number > last.saturating_add(1)) {
                self.catch_up(source, tell).await;
            }
            self.take(number, payload, source.clears_all_tiers, tell);
        }
    }

    /// Returns whether the engine answered. One that has restarted is replayed from its start.
    async fn catch_up(&mut self, source: Source, tell: &impl Fn(News)) -> bool {
        let Some(address) = source.feed.replay_port.map(|port| SocketAddr::new(source.ip, port)) else { return false };
        loop {
            match self.replay(address, source.clears_all_tiers, tell).await {
                Ok(Replay::Whole) => return true,
                Ok(Replay::CutShort) => {}
                Ok(Replay::OtherHistory) => {
                    self.last = None;
                    tell(News::Restarted);
                }
                Err(error) => {
                    tracing::debug!(%address, cause = format!("{error:#}"), "KV events were not replayed");
                    return false;
                }
            }
        }
    }

    /// Asks for the last batch again, and all after it.
    async fn replay(
        &mut self,
        address: SocketAddr,
        clears_all_tiers: bool,
        tell: &impl Fn(News),
    ) -> anyhow::Result<Replay> {
        let mut socket = Socket::connect(address, "DEALER").await?;
        let before = self.last;
        let mut expected = before;
        socket.send(&zmtp::message(&[&[], &expected.map_or(0, |(number, _)| number).to_be_bytes()])).await?;
        loop {
            // Only a replay that has brought news is asked for again, so the asking ends.
            let has_news = self.last != before;
            let message = match timeout(if has_news { REPLAY_SILENCE } else { REPLAY_START }, socket.receive()).await {
                Err(_) if has_news => return Ok(Replay::CutShort),
                message => message.context("the replay fell silent")??,
            };
            let Some((number, payload)) = message.batch() else { continue };
            match expected.take() {
                Some((last, hash)) if payload.is_empty() || (number == last && xxh3_64(payload) != hash) => {
                    return Ok(Replay::OtherHistory);
                }
                _ if payload.is_empty() => return Ok(Replay::Whole),
                _ if has_news && self.last.is_some_and(|(last, _)| number > last.saturating_add(1)) => {
                    return Ok(Replay::CutShort);
                }
                _ => self.take(number, payload, clears_all_tiers, tell),
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn take(&mut self, number: u64, payload: &[u8], clears_all_tiers: bool, tell: &impl Fn(News)) {
        match self.last {
            Some((last, _)) if number <= last => return,
            Some((last, _)) if number > last + 1 => tell(News::Gap),
            _ => {}
        }
        self.last = Some((number, xxh3_64(payload)));
        match decode(payload, clears_all_tiers) {
            Ok(events) => News::of_batch(events).into_iter().for_each(tell),
            Err(_) => tell(News::Gap),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use usher_picker::cache::CacheEvent;

    use super::*;

    #[test]
    fn a_large_batch_is_told_in_pieces_so_that_picks_can_come_between() {
        // In MessagePack: `[0, [["BlockRemoved", [1, 1, ...]]]]`.
        let payload = [&b"\x92\x00\x91\x92\xacBlockRemoved\xdc\xea\x60"[..], &[1; 60_000]].concat();
        let sizes = RefCell::new(Vec::new());
        Subscriber::default().take(0, &payload, false, &|news| {
            let News::Events(events) = news else { panic!("{news:?}") };
            let size =
                |event: &CacheEvent| if let CacheEvent::Removed { hashes, .. } = event { hashes.len() } else { 0 };
            sizes.borrow_mut().push(events.iter().map(size).sum::<usize>());
        });
        let sizes = sizes.into_inner();
        assert_eq!(sizes.iter().sum::<usize>(), 60_000);
        assert!(sizes.iter().all(|&size| size <= 2048), "{sizes:?}");
    }
}
