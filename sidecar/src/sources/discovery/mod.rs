//! Finds the pool: in a list, in a file, by a label selector, or through an InferencePool.

mod args;
mod change_log;
mod cluster;
mod entry;
mod file;
mod list;
mod member;
mod merge;
mod pod;
mod pool;
mod publisher;
mod roles;
mod selector;
mod spec;

use futures::FutureExt as _;
use tokio::{sync::watch, task::JoinSet};

pub use self::{
    args::Args,
    member::{Listing, Member},
    spec::PoolSpec,
};
use self::{change_log::Unit, pod::Selection, publisher::Publisher};
use crate::base::kubernetes::{self, Cluster, Events};

/// The sources, which run until this is dropped.
#[derive(Debug)]
pub struct Discovery {
    pub listing: watch::Receiver<Listing>,
    /// For each source, if it is a Kubernetes one.
    pub clusters: Vec<Option<Cluster>>,
    _tasks: JoinSet<()>,
}

impl Discovery {
    /// Starts following the sources. Only a mistake in the settings is an error: whatever may mend by itself, such as an
    /// API server that is down, is a [`Listing::problem`].
    pub async fn start(sources: &[Args]) -> anyhow::Result<Self> {
        let mut listings = Vec::new();
        let mut clusters = Vec::new();
        let mut tasks = JoinSet::new();
        for args in sources {
            let (publisher, listing) = Publisher::new(args.to_string());
            let publisher = publisher.with_roles(args.roles.clone());
            clusters.push(follow(args, publisher, &mut tasks).await?);
            listings.push(listing);
        }
        let listing = if let [only] = &listings[..] { only.clone() } else { merge::merge(listings, &mut tasks) };
        Ok(Self { listing, clusters, _tasks: tasks })
    }

    /// Logs the changes of `listing` from now on, and makes Events of them if these sources are in a cluster.
    pub fn announce(&self, listing: watch::Receiver<Listing>) {
        let cluster = self.clusters.iter().flatten().next();
        let unit = if cluster.is_some() { Unit::Pods } else { Unit::Endpoints };
        let events = cluster.and_then(|cluster| Events::on_own_pod(&cluster.client));
        tokio::spawn(change_log::announce(listing, unit, events));
    }
}

async fn follow(args: &Args, publisher: Publisher, tasks: &mut JoinSet<()>) -> anyhow::Result<Option<Cluster>> {
    if let Some(path) = &args.endpoints_file {
        tasks.spawn(list::follow_file(list::File::open(path)?, publisher).map(drop));
        return Ok(None);
    }
    if !args.endpoints.is_empty() {
        tasks.spawn(list::follow(args.entries(), publisher).map(drop));
        return Ok(None);
    }
    let client = kubernetes::client().await?;
    let cluster = Cluster { namespace: args.namespace(client.default_namespace()), client };
    match (args.pool_name.clone(), args.endpoint_selector.clone()) {
        (Some(name), _) => {
            tasks.spawn(cluster::follow_pool(cluster.clone(), args.pool_group, name, publisher).map(drop))
        }
        (None, Some(labels)) => {
            let selection = Selection::new(labels, args.endpoint_target_ports.clone());
            tasks.spawn(cluster::follow_pods(cluster.clone(), selection, publisher).map(drop))
        }
        (None, None) => anyhow::bail!("no source of endpoints was given"),
    };
    Ok(Some(cluster))
}
