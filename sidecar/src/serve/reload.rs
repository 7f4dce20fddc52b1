//! Runs all that the config file sets, and changes it when the file changes.

use std::{convert::Infallible, path::Path, sync::Arc};

use futures::{FutureExt as _, future};
use serde_json::{Value, json};
use tokio::sync::watch;
use usher_api::request::Trusted;

use super::{
    config::Config,
    config_file::{ConfigFile, Loaded},
    pools::{Flags, Pools},
    rules,
};
use crate::{
    base::kubernetes,
    observe::telemetry::Telemetry,
    scheduler::Scheduler,
    sources::{
        discovery::{Discovery, Listing},
        node_metrics::{self, Values},
        scrape::Scrapers,
    },
};

#[derive(Debug)]
pub struct Reloader {
    pub file: ConfigFile,
    pub loaded: Loaded,
    pub flags: Flags,
    pub trusted: Vec<Trusted>,
    pub pools: Pools,
    /// The sources before a reload. Their pods serve until all the new ones have been listed.
    pub outgoing: Option<Discovery>,
    pub usage: watch::Receiver<Values>,
    pub scheduler: Arc<Scheduler>,
    pub scrapers: Arc<Scrapers>,
    pub telemetry: Arc<Telemetry>,
    /// The pool, as requests are being routed.
    pub applied: watch::Receiver<Listing>,
    pub out: Outputs,
}

/// These outlast any one configuration.
#[derive(Debug, Default)]
pub struct Outputs {
    pub listing: watch::Sender<Listing>,
    pub usage: watch::Sender<Values>,
    pub config: watch::Sender<Value>,
}

impl Reloader {
    pub async fn run(mut self) -> Infallible {
        self.pools.await_objects().await;
        loop {
            self.publish();
            let listing = &mut self.pools.discovery.listing;
            let objects = &mut self.pools.objects;
            let listings = self.outgoing.iter_mut().map(|old| &mut old.listing).chain([listing]);
            let others = listings.map(|listing| change(listing).boxed()).chain([change(&mut self.usage).boxed()]);
            let changes = future::select_all(objects.iter_mut().map(|rules| change(rules).boxed()).chain(others));
            let edited = tokio::select! {
                _ = changes => None,
                path = self.file.changed() => Some(path),
            };
            if let Some(path) = edited {
                let error = self.reload(&path).await.err().map(|error| format!("{error:#}"));
                self.telemetry.config_was_read(error.clone());
                match error {
                    None => tracing::info!(file = %path.display(), "config reloaded"),
                    Some(cause) => tracing::warn!(cause, "config not reloaded: the last good one stays"),
                }
            }
        }
    }

    /// Returns whether the rules have changed.
    pub fn apply_rules(&mut self) -> bool {
        let has_changed = rules::apply(&self.scheduler, &self.trusted, &self.loaded.config, &mut self.pools.objects);
        rules::give_server_keys(&self.scheduler, &self.scrapers);
        has_changed
    }

    fn publish(&mut self) {
        if self.apply_rules() {
            rules::log(&self.scheduler);
        }
        let Listing { members, problem } = self.pools.discovery.listing.borrow_and_update().clone();
        if members.is_some() && self.scrapers.set_accesses(&self.pools.accesses) {
            // The same pods may have to be read in another way.
            self.out.listing.send_modify(|listing| listing.members.clone_from(&members));
        }
        self.outgoing.take_if(|_| members.is_some());
        let members = members.or_else(|| self.outgoing.as_mut()?.listing.borrow_and_update().members.clone());
        update(&self.out.listing, Listing { members, problem });
        update(&self.out.usage, self.usage.borrow_and_update().clone());
    }

    /// Changes nothing unless all of the file is good.
    async fn reload(&mut self, path: &Path) -> anyhow::Result<()> {
        let loaded = Loaded::read(path, Some(&self.loaded))?;
        let config = &loaded.config;
        let old = &self.loaded.config;
        let overflows = config.open_overflows()?;
        let pools = if config.pools == old.pools { None } else { Some(Pools::start(&self.flags, config).await?) };
        if json!(config.usage_sources()) != json!(old.usage_sources()) {
            self.usage = usage(config, &self.applied).await?;
        }
        if let Some(mut pools) = pools {
            pools.await_objects().await;
            self.outgoing.get_or_insert(std::mem::replace(&mut self.pools, pools).discovery);
        }
        self.scheduler.overflows.set_services(overflows);
        self.scrapers.set_config(&config.model_server_metrics);
        self.out.config.send_replace(json!(config));
        self.file.keep(&loaded);
        self.loaded = loaded;
        self.apply_rules();
        Ok(())
    }
}

pub async fn usage(config: &Config, listing: &watch::Receiver<Listing>) -> anyhow::Result<watch::Receiver<Values>> {
    Ok(match config.usage_sources() {
        sources if sources.is_empty() => watch::channel(Values::default()).1,
        sources => node_metrics::start(sources, kubernetes::client().await?, listing.clone()),
    })
}

/// What has no sender any more never changes.
async fn change<T>(value: &mut watch::Receiver<T>) {
    if value.changed().await.is_err() {
        future::pending().await
    }
}

fn update<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    sender.send_if_modified(|current| std::mem::replace(current, value) != *current);
}
