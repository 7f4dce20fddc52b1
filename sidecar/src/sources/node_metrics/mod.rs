//! Custom usage metrics: values for each pod, such as its GPUs' load, from an exporter on each node.

mod config;
mod exporters;
mod readings;
mod slices;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

pub use config::{ArmadaMetric, Config, Source};
use exporters::Exporters;
use futures::{StreamExt as _, stream::FuturesUnordered};
use tokio::sync::{Notify, watch};

use crate::sources::discovery::{Listing, Member};

/// Changes that come closer together than this are published as one.
const SETTLE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Values {
    /// By member name, then by rule name. Every member has every rule, with `None` for unknown.
    pub by_member: BTreeMap<Arc<str>, BTreeMap<String, Option<f64>>>,
    /// The members with a value above its ceiling.
    pub over_ceiling: BTreeSet<Arc<str>>,
}

/// Keeps the values of the listed members up to date, until every receiver is dropped.
pub fn start(
    sources: Vec<Source>,
    kube: kube::Client,
    mut listing: watch::Receiver<Listing>,
) -> watch::Receiver<Values> {
    let (values, receiver) = watch::channel(Values::default());
    let scraped = Arc::new(Notify::new());
    let mut sources: Vec<_> =
        sources.into_iter().map(|source| Exporters::watch(source, kube.clone(), scraped.clone())).collect();
    tokio::spawn(async move {
        loop {
            let members = listing.borrow_and_update().members.clone().unwrap_or_default();
            let now = evaluate(&mut sources, &members);
            if *values.borrow() != now {
                tracing::trace!(values = ?now, "usage changed");
                values.send_replace(now);
            }
            tokio::time::sleep(SETTLE).await;
            let mut slices: FuturesUnordered<_> = sources.iter_mut().map(|source| source.slices.changed()).collect();
            tokio::select! {
                Ok(()) = listing.changed() => {}
                Some(Ok(())) = slices.next() => {}
                () = scraped.notified() => {}
                () = values.closed() => return,
            }
        }
    });
    receiver
}

/// Rules may share a name, for nodes of different kinds. The last that has a value gives it, and the last ceiling
/// holds.
fn evaluate(sources: &mut [Exporters], members: &[Member]) -> Values {
    let mut by_member = BTreeMap::<Arc<str>, BTreeMap<String, Option<f64>>>::new();
    let mut ceilings = BTreeMap::new();
    for source in sources {
        source.follow(members);
        for (rule, values) in source.values(members) {
            ceilings.extend(rule.ceiling.map(|ceiling| (&rule.name, ceiling)));
            for (member, value) in members.iter().zip(values) {
                let known = by_member.entry(member.name.clone()).or_default().entry(rule.name.clone()).or_default();
                *known = value.or(*known);
            }
        }
    }
    let is_over = |(name, value): (&String, &Option<f64>)| ceilings.get(name).is_some_and(|&most| *value > Some(most));
    let over = by_member.iter().filter(|(_, values)| values.iter().any(is_over));
    Values { over_ceiling: over.map(|(name, _)| name.clone()).collect(), by_member }
}
