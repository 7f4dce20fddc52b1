//! The sources that need no cluster: a fixed list, and a file.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, ensure};
use futures::{StreamExt as _, stream};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::{
    Member,
    entry::Entry,
    file::{self, Entries},
    publisher::Publisher,
};
use crate::base::{fault::Fault, text};

const RESOLVE_PERIOD: Duration = Duration::from_secs(5);
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(10);
const LOOKUPS_AT_ONCE: usize = 16;
/// The file is read rather than watched, which also follows renames, a ConfigMap's links and network file systems.
const FILE_PERIOD: Duration = Duration::from_millis(200);
const MAX_FILE_BYTES: u64 = 1 << 20;

/// What the user asks for.
#[derive(Clone, Debug)]
struct Wanted {
    /// `None` while a file that was empty at the start may still be being written.
    entries: Option<Entries>,
    /// Why these are not the file's latest entries.
    problem: Option<String>,
}

pub async fn follow(entries: Entries, publisher: Publisher) {
    let (_unchanging, wanted) = watch::channel(Wanted { entries: Some(entries), problem: None });
    resolve(wanted, publisher, look_up).await;
}

pub async fn follow_file(file: File, publisher: Publisher) {
    let wanted = file.wanted.subscribe();
    tokio::join!(file.reload(), resolve(wanted, publisher, look_up));
}

#[derive(Debug)]
pub struct File {
    path: PathBuf,
    wanted: watch::Sender<Wanted>,
}

impl File {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let wanted = Wanted { entries: read(path).context("--endpoints-file")?, problem: None };
        Ok(Self { path: path.into(), wanted: watch::Sender::new(wanted) })
    }

    async fn reload(self) {
        let mut fault = Fault::new("reloading the endpoints file", self.path.display());
        let mut previous = None;
        let mut last_filled = Instant::now();
        loop {
            sleep(FILE_PERIOD).await;
            let path = self.path.clone();
            let Ok(reading) = tokio::task::spawn_blocking(move || read(&path)).await else { return };
            let reading = reading.map_err(|error| format!("{error:#}; the last good list stays in use"));
            if reading != Ok(None) {
                last_filled = Instant::now();
            }
            // A file that is written in place is partial for a moment, so it must read the same twice.
            let has_stood = previous.replace(reading.clone()).as_ref() == Some(&reading);
            if !has_stood || (reading == Ok(None) && last_filled.elapsed() < text::BLANK_GRACE) {
                continue;
            }
            let problem = reading.as_ref().err().cloned();
            let entries = fault.observe(reading).map(|entries| Some(entries.unwrap_or_default()));
            self.wanted.send_if_modified(|wanted| {
                let entries = entries.filter(|entries| *entries != wanted.entries);
                let edited = entries.map(|entries| wanted.entries = entries).is_some();
                std::mem::replace(&mut wanted.problem, problem) != wanted.problem || edited
            });
        }
    }
}

/// `None` if the file is blank.
fn read(path: &Path) -> anyhow::Result<Option<Entries>> {
    let shown = path.display();
    if let Ok(metadata) = path.metadata() {
        ensure!(metadata.is_file(), "{shown} is not a regular file");
        ensure!(metadata.len() <= MAX_FILE_BYTES, "{shown} is larger than {MAX_FILE_BYTES} bytes");
    }
    let text = text::read(path)?;
    (!text.trim().is_empty()).then(|| file::parse(&text).context(shown.to_string())).transpose()
}

/// An entry, and the addresses that it last stood for.
struct Host {
    entry: Entry,
    addresses: Vec<SocketAddr>,
    failure: Option<String>,
    fault: Fault,
}

impl Host {
    fn new(entry: &Entry) -> Self {
        Self {
            entry: entry.clone(),
            addresses: Vec::new(),
            failure: None,
            fault: Fault::new("resolving a name", entry),
        }
    }

    /// A failure keeps the last addresses: the servers are more likely to be there still than not.
    async fn refresh(mut self, look_up: impl Future<Output = Found>) -> Self {
        let found = look_up.await;
        self.failure = found.as_ref().err().map(|error| format!("cannot resolve {}: {error}", self.entry));
        if let Some(addresses) = self.fault.observe(found) {
            self.addresses = addresses;
        }
        self
    }

    fn members(&self) -> Vec<Member> {
        let member =
            |address, excluded| Member { name: self.entry.name().clone(), address, excluded, ..Member::default() };
        if self.addresses.is_empty() {
            return vec![member(None, self.failure.clone())];
        }
        self.addresses.iter().map(|&address| member(Some(address), None)).collect()
    }
}

type Found = anyhow::Result<Vec<SocketAddr>>;

async fn look_up(entry: Entry) -> Found {
    if let Some(address) = entry.address() {
        return Ok(vec![address]);
    }
    let found = timeout(RESOLVE_TIMEOUT, tokio::net::lookup_host(&**entry.name())).await.context("no answer")??;
    let addresses = one_family(found.collect());
    ensure!(!addresses.is_empty(), "it has no address");
    Ok(addresses)
}

/// A server with both kinds of address is still one server.
fn one_family(mut addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    if addresses.iter().any(SocketAddr::is_ipv4) {
        addresses.retain(SocketAddr::is_ipv4);
    }
    addresses.sort();
    addresses.dedup();
    addresses
}

async fn resolve<F: Future<Output = Found>>(
    mut wanted: watch::Receiver<Wanted>,
    mut publisher: Publisher,
    look_up: impl Fn(Entry) -> F,
) {
    let mut hosts = BTreeMap::<Entry, Host>::new();
    let mut listed = false;
    loop {
        let Wanted { entries, problem } = wanted.borrow_and_update().clone();
        let Some(entries) = entries else {
            publisher.stall(problem);
            let _ = wanted.changed().await;
            continue;
        };
        let kept: Vec<_> =
            entries.keys().map(|entry| hosts.remove(entry).unwrap_or_else(|| Host::new(entry))).collect();
        let refreshed = stream::iter(kept).map(|host| {
            let found = look_up(host.entry.clone());
            host.refresh(found)
        });
        let refreshed = refreshed.buffer_unordered(LOOKUPS_AT_ONCE);
        hosts = refreshed.map(|host| (host.entry.clone(), host)).collect().await;

        let problem = problem.or_else(|| hosts.values().find_map(|host| host.failure.clone()));
        // A start while DNS is down must not empty the list that Envoy has.
        listed |= hosts.is_empty() || hosts.values().any(|host| !host.addresses.is_empty());
        if listed {
            let members = hosts.values().zip(entries.values()).flat_map(|(host, labels)| {
                let role = publisher.roles.of(labels, "");
                host.members().into_iter().map(move |member| member.cast(role, labels))
            });
            publisher.publish(members.collect(), problem, "the file lists no endpoints");
        } else {
            publisher.stall(problem);
        }
        let _ = timeout(RESOLVE_PERIOD, wanted.changed()).await;
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;

    fn parse(list: &str) -> Vec<SocketAddr> {
        list.split(' ').map(|address| address.parse().unwrap()).collect()
    }

    #[test]
    fn a_name_gives_each_address_of_one_family_once() {
        assert_eq!(one_family(parse("[::1]:1 10.0.0.2:1 10.0.0.1:1 10.0.0.2:1")), parse("10.0.0.1:1 10.0.0.2:1"));
        assert_eq!(one_family(parse("[fd00::2]:1 [fd00::1]:1")), parse("[fd00::1]:1 [fd00::2]:1"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_name_is_followed_and_a_dns_outage_empties_nothing() {
        let (one, two) = (Some("10.0.0.1:1"), Some("10.0.0.2:1 10.0.0.3:1"));
        let answers = Mutex::new([None, one, two, None, one].into_iter());
        let look_up = move |_| std::future::ready(answers.lock().next().flatten().map(parse).context("DNS is down"));
        let (_entries, wanted) = watch::channel(Wanted { entries: file::parse("vllm:1").ok(), problem: None });
        let (publisher, mut listing) = Publisher::new("test".into());
        tokio::spawn(resolve(wanted, publisher, look_up));

        for (expected, is_stale) in [(None, true), (one, false), (two, false), (two, true), (one, false)] {
            listing.changed().await.unwrap();
            let listing = listing.borrow_and_update();
            let pool = listing.members.as_ref().map(|members| members.iter().filter_map(Member::eligible).collect());
            assert_eq!((pool, listing.problem.is_some()), (expected.map(parse), is_stale));
        }
    }
}
