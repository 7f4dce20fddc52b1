//! Finds the pool: in a list, in a file, by a label selector, or through an InferencePool.

mod args;
mod change_log;
mod cluster;
mod entry;
mod list;
mod member;
mod pod;
mod pool;
mod publisher;

use tokio::sync::watch;

pub use self::{
    args::Args,
    member::{Listing, Member},
};
use self::{change_log::Unit, pod::Selection, publisher::Publisher};
use crate::base::kubernetes::{self, Cluster, Events};

/// A source, which runs for as long as the program.
#[derive(Clone, Debug)]
pub struct Discovery {
    pub listing: watch::Receiver<Listing>,
    /// Present if the source is a Kubernetes one.
    pub cluster: Option<Cluster>,
}

/// Starts following the source. Only a mistake in the settings is an error: whatever may mend by itself, such as an
/// API server that is down, is a [`Listing::problem`].
pub async fn start(args: &Args) -> anyhow::Result<Discovery> {
    let (publisher, listing) = Publisher::new(args.to_string());
    let mut cluster = None;
    if let Some(path) = &args.endpoints_file {
        tokio::spawn(list::follow_file(list::File::open(path)?, publisher));
    } else if !args.endpoints.is_empty() {
        tokio::spawn(list::follow(args.endpoints.clone(), publisher));
    } else {
        let client = kubernetes::client().await?;
        let cluster = cluster.insert(Cluster { namespace: args.namespace(client.default_namespace()), client }).clone();
        match (args.pool_name.clone(), args.endpoint_selector.clone()) {
            (Some(name), _) => tokio::spawn(cluster::follow_pool(cluster, args.pool_group, name, publisher)),
            (None, Some(labels)) => {
                let selection = Selection::new(labels, args.endpoint_target_ports.clone());
                tokio::spawn(cluster::follow_pods(cluster, selection, publisher))
            }
            (None, None) => anyhow::bail!("no source of endpoints was given"),
        };
    }

    let unit = if cluster.is_some() { Unit::Pods } else { Unit::Endpoints };
    let events = cluster.as_ref().and_then(|cluster| Events::on_own_pod(&cluster.client));
    tokio::spawn(change_log::announce(listing.clone(), unit, events));
    Ok(Discovery { listing, cluster })
}
