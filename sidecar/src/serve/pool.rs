//! Passes each change of the pool to Envoy, the picker and the scrapers, in an order that loses no request.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use tokio::sync::watch;
use usher_picker::{Endpoint, Event};

use crate::{
    base::{
        fault::Fault,
        readiness::{Blocker, Readiness},
    },
    envoy::{Dir, endpoints, health},
    scheduler::Scheduler,
    sources::{
        discovery::{Listing, Member},
        scrape::Scrapers,
    },
};

/// Envoy applies a new endpoints file in about 5 ms, and until then would ignore a pick of a new endpoint.
const ENVOY_CATCHES_UP: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Pool {
    scheduler: Arc<Scheduler>,
    scrapers: Arc<Scrapers>,
    dir: Option<Dir>,
    pickable: Vec<Endpoint>,
    /// What Envoy's file holds, once this sidecar has written it.
    written: Option<Vec<Endpoint>>,
    fault: Fault,
    unlisted: Option<Blocker>,
}

impl Pool {
    /// Until its source gives a complete list, a restarted sidecar picks from the one that Envoy has.
    pub fn resume(scheduler: Arc<Scheduler>, scrapers: Arc<Scrapers>, dir: Option<Dir>, readiness: &Readiness) -> Self {
        let inherited = dir.as_ref().and_then(endpoints::read).unwrap_or_default();
        let fault = Fault::new("telling Envoy the endpoints", "pool");
        let unlisted = Some(readiness.block("waiting for the first list of endpoints"));
        let mut pool = Self { scheduler, scrapers, dir, pickable: Vec::new(), written: None, fault, unlisted };
        pool.pick_from(inherited);
        pool
    }

    /// Follows `source`, and repeats each listing on `applied` once requests are routed by it.
    pub async fn follow(mut self, mut source: watch::Receiver<Listing>, applied: watch::Sender<Listing>) -> Infallible {
        loop {
            let listing = source.borrow_and_update().clone();
            if let Some(members) = &listing.members {
                self.apply(members.iter().filter_map(endpoint).collect()).await;
                self.unlisted = None;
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
        self.pick_from(wanted.clone());
        self.write(wanted);
    }

    fn pick_from(&mut self, endpoints: Vec<Endpoint>) {
        if endpoints != self.pickable {
            self.scheduler.tell(Event::Pool(endpoints.clone()));
            self.scrapers.set(&endpoints);
            self.pickable = endpoints;
        }
    }

    fn write(&mut self, list: Vec<Endpoint>) {
        let Some(dir) = self.dir.as_ref().filter(|_| self.written.as_ref() != Some(&list)) else { return };
        let first = self.written.is_none();
        let result = endpoints::write(dir, &list).and_then(|()| if first { health::write(dir, true) } else { Ok(()) });
        self.written = self.fault.observe(result).map(|()| list);
    }
}

fn endpoint(member: &Member) -> Option<Endpoint> {
    Some(Endpoint { name: member.name.clone(), address: member.eligible()?, incarnation: member.incarnation })
}
