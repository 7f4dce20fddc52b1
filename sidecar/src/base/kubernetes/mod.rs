//! Talks to the Kubernetes API server.

mod cluster;
mod events;
mod problem;
mod watch;

use std::time::Duration;

use anyhow::{Context as _, anyhow};

pub use self::{
    cluster::Cluster,
    events::{Events, Severity},
    problem::Problem,
    watch::{Objects, Watch},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A client from the user's kubeconfig, or else from the pod's service account. It does not connect yet.
pub async fn client() -> anyhow::Result<kube::Client> {
    // kube's messages repeat their sources, so only the outermost is kept.
    let mut config = kube::Config::infer()
        .await
        .map_err(|error| anyhow!("found no Kubernetes credentials: set KUBECONFIG, or run in a pod ({error})"))?;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    // Callers pace their own retries. Hidden ones would turn an overloaded server's answer into a timeout.
    config.default_retry = false;
    kube::Client::try_from(config).context("cannot use the Kubernetes credentials")
}
