//! The sources of endpoints that the flags and the config file name, while they run.

use std::{sync::Arc, time::Duration};

use futures::future;
use tokio::sync::watch;

use super::config::Config;
use crate::{
    base::client::Trust,
    sources::{
        discovery::{self, Discovery},
        objectives::{self, RuleSet},
        scrape::{self, Access},
    },
};

const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// What the command line says of the pools.
#[derive(Clone, Debug)]
pub struct Flags {
    pub source: discovery::Args,
    pub scrape: scrape::Args,
    /// If usher has configured Envoy: how that verifies the servers, if it speaks TLS to them.
    pub envoy_tls: Option<Option<Trust>>,
}

/// Dropping this stops them.
#[derive(Debug)]
pub struct Pools {
    pub sources: Vec<discovery::Args>,
    pub discovery: Discovery,
    pub accesses: Vec<Arc<Access>>,
    pub objects: Vec<watch::Receiver<Option<RuleSet>>>,
}

impl Pools {
    pub async fn start(flags: &Flags, config: &Config) -> anyhow::Result<Self> {
        let (sources, scrapes) = config.sources(&flags.source, &flags.scrape)?;
        let access = |args: scrape::Args| match &flags.envoy_tls {
            Some(tls) => Access::new(&args.behind(tls.clone())),
            None => Access::new(&args),
        };
        let accesses = scrapes.into_iter().map(|args| access(args).map(Arc::new)).collect::<Result<_, _>>()?;
        let discovery = Discovery::start(&sources).await?;
        let clusters = sources.iter().zip(discovery.clusters.clone());
        let objects = clusters.filter_map(|(source, cluster)| objectives::start(source, cluster)).collect();
        Ok(Self { sources, discovery, accesses, objects })
    }

    /// Waits a while for the first lists of objects: without the rewrites, requests would name models that no pod has.
    pub async fn await_objects(&mut self) {
        let lists = self.objects.iter_mut().map(async |rules| rules.wait_for(Option::is_some).await.is_ok());
        let _ = tokio::time::timeout(LONGEST_WAIT, future::join_all(lists)).await;
    }
}
