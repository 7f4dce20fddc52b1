//! Passes each change of the pool to Envoy, the picker and the scrapers, in an order that loses no request.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use tokio::sync::watch;
use usher_picker::{Endpoint, Event};

use super::rules;
use crate::{
    base::{
        fault::Fault,
        readiness::{Blocker, Readiness},
    },
    envoy::{Dir, endpoints},
    scheduler::Scheduler,
    sources::{
        discovery::{Listing, Member},
        scrape::Scrapers,
    },
};

/// Envoy applies a new endpoints file in about 5 ms, and until then would ignore a pick of a new endpoint.
const ENVOY_CATCHES_UP: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(1);
const UNTOLD: &str = "Envoy does not know it, because the endpoints file cannot be written";

#[derive(Debug)]
pub struct Pool {
    scheduler: Arc<Scheduler>,
    scrapers: Arc<Scrapers>,
    dir: Option<Dir>,
    pickable: Vec<Endpoint>,
    /// The source of each address. That of an inherited one is unknown, and taken to be the first.
    sources: BTreeMap<SocketAddr, usize>,
    /// What Envoy's file holds, once this sidecar has written it.
    written: Option<Vec<Endpoint>>,
    /// The addresses in that file, whoever wrote it. Envoy ignores a pick of any other.
    in_envoy: BTreeSet<SocketAddr>,
    has_written: watch::Sender<bool>,
    fault: Fault,
    unlisted: Option<Blocker>,
}

impl Pool {
    /// Until its source gives a complete list, a restarted sidecar picks from the one that Envoy has.
    pub fn resume(scheduler: Arc<Scheduler>, scrapers: Arc<Scrapers>, dir: Option<Dir>, readiness: &Readiness) -> Self {
        let inherited = dir.as_ref().and_then(endpoints::read).unwrap_or_default();
        let fault = Fault::new("telling Envoy the endpoints", "pool");
        let unlisted = Some(readiness.block("waiting for the first list of endpoints"));
        let in_envoy = addresses(&inherited);
        let has_written = watch::Sender::new(false);
        let mut pool = Self {
            scheduler,
            scrapers,
            dir,
            pickable: Vec::new(),
            sources: BTreeMap::new(),
            written: None,
            in_envoy,
            has_written,
            fault,
            unlisted,
        };
        pool.pick_from(inherited);
        pool
    }

    /// Becomes true when Envoy has been given a list.
    pub fn has_written(&self) -> watch::Receiver<bool> {
        self.has_written.subscribe()
    }

    /// Follows `source`, and repeats each listing on `applied` once requests are routed by it.
    pub async fn follow(mut self, mut source: watch::Receiver<Listing>, applied: watch::Sender<Listing>) -> Infallible {
        loop {
            let mut listing = source.borrow_and_update().clone();
            if let Some(members) = &mut listing.members {
                self.sources = members.iter().filter_map(|member| Some((member.eligible()?, member.source))).collect();
                self.apply(members.iter().filter_map(endpoint).collect()).await;
                self.unlisted = None;
                let is_untold = |member: &&mut Member| member.eligible().is_some_and(|address| !self.is_told(address));
                for member in members.iter_mut().filter(is_untold) {
                    member.excluded = Some(UNTOLD.into());
                    listing.problem.get_or_insert_with(|| "the endpoints file cannot be written".into());
                }
            }
            applied.send_replace(listing);
            tokio::select! {
                Ok(()) = source.changed() => {}
                () = tokio::time::sleep(RETRY), if self.fault.is_active() => {}
                else => std::future::pending().await,
            }
        }
    }

    /// Envoy hears of a new endpoint before the picker does, and of a leaving one after.
    async fn apply(&mut self, wanted: Vec<Endpoint>) {
        let both: BTreeMap<_, _> = self.pickable.iter().chain(&wanted).map(|one| (one.address, one.clone())).collect();
        if self.dir.is_some() && both.len() > self.pickable.len() {
            self.write(if both.len() == wanted.len() { wanted.clone() } else { both.into_values().collect() });
            tokio::time::sleep(ENVOY_CATCHES_UP).await;
        }
        self.pick_from(wanted.iter().filter(|endpoint| self.is_told(endpoint.address)).cloned().collect());
        self.write(wanted);
    }

    fn is_told(&self, address: SocketAddr) -> bool {
        self.dir.is_none() || self.in_envoy.contains(&address)
    }

    fn pick_from(&mut self, endpoints: Vec<Endpoint>) {
        if endpoints != self.pickable {
            self.scheduler.tell(Event::Endpoints(endpoints.clone()));
            self.pickable = endpoints;
        }
        self.scrapers.set(&self.pickable, |address| self.sources.get(&address).copied().unwrap_or(0));
        rules::give_server_keys(&self.scheduler, &self.scrapers);
    }

    fn write(&mut self, list: Vec<Endpoint>) {
        let Some(dir) = self.dir.as_ref().filter(|_| self.written.as_ref() != Some(&list)) else { return };
        let is_written = self.fault.observe(endpoints::write(dir, &list)).is_some();
        if is_written {
            self.in_envoy = addresses(&list);
            self.has_written.send_replace(true);
        }
        self.written = is_written.then_some(list);
    }
}

fn addresses(endpoints: &[Endpoint]) -> BTreeSet<SocketAddr> {
    endpoints.iter().map(|endpoint| endpoint.address).collect()
}

fn endpoint(member @ Member { name, incarnation, role, revision, .. }: &Member) -> Option<Endpoint> {
    Some(Endpoint {
        name: name.clone(),
        address: member.eligible()?,
        incarnation: *incarnation,
        role: *role,
        revision: revision.clone(),
    })
}
