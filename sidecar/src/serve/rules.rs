//! Gives the scheduler the rules of the config file, followed by those of each InferencePool's objects.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use tokio::sync::watch;
use usher_api::{
    request::{Classifier, Rules, Trusted},
    tenants::ServerKeys,
};

use super::config::Config;
use crate::{
    scheduler::Scheduler,
    sources::{objectives::RuleSet, scrape::Scrapers},
};

pub type Objects = [watch::Receiver<Option<RuleSet>>];

/// Returns whether anything has changed.
pub fn apply(scheduler: &Scheduler, trusted: &[Trusted], config: &Config, objects: &mut Objects) -> bool {
    let needed_key = scheduler.rules().intake.rules.classifier.needs_key;
    let classifier = Classifier {
        trusted: trusted.into(),
        objectives: config.objectives.iter().map(|(name, spec)| (name.clone(), spec.objective())).collect(),
        default_objective: config.default_objective.clone(),
        tenants: config.compiled.tenants.clone(),
        needs_key: config.needs_key(needed_key),
    };
    scheduler.set_limits(&config.compiled.limits);
    let has_changed = scheduler.edit_rules(|rules| {
        rules.overflow_names = config
            .overflows()
            .map(|(name, spec)| (name.clone(), spec.model.as_ref().unwrap_or(name).clone()))
            .collect();
        let rules = &mut rules.intake.rules;
        rules.classifier = classifier;
        rules.rewrites.clone_from(&config.model_rewrites);
        rules.models = config.model_rules();
        objects
            .iter_mut()
            .for_each(|objects| objects.borrow_and_update().iter().for_each(|objects| objects.add_to(rules)));
    });
    let classifier = &scheduler.rules().intake.rules.classifier;
    if has_changed {
        warn_of_idle_rules(classifier);
    }
    if needed_key && !classifier.needs_key {
        tracing::warn!("the config has no tenants any more, so requests need no key");
    }
    has_changed
}

pub fn log(scheduler: &Scheduler) {
    let Rules { classifier, rewrites, .. } = &scheduler.rules().intake.rules;
    tracing::info!(objectives = classifier.objectives.len(), rewrites = rewrites.len(), "rules changed");
}

fn warn_of_idle_rules(classifier: &Classifier) {
    let grants = || classifier.tenants.grants.values().chain([&classifier.tenants.usual_grant]);
    let given: BTreeSet<_> = grants().flat_map(|grant| &grant.objective).chain(&classifier.default_objective).collect();
    if classifier.objectives.keys().any(|name| !given.contains(name)) && !classifier.trusts(Trusted::Objective) {
        tracing::warn!("no request can name an objective without --trust-headers objective");
    }
    if !classifier.tenants.grants.is_empty() && !classifier.knows_tenants() {
        tracing::warn!("no request can be known for a tenant's without keys, or --trust-headers tenant");
    }
}

/// While requests need a tenant's key, the model servers get their own in its place.
pub fn give_server_keys(scheduler: &Scheduler, scrapers: &Scrapers) {
    let rules = &scheduler.rules().intake.rules;
    let keys = if rules.classifier.needs_key { scrapers.api_keys() } else { ServerKeys::default() };
    if *rules.server_keys != keys {
        scheduler.edit_rules(|rules| rules.intake.rules.server_keys = keys.into());
    }
}

/// A key's file may be changed.
pub async fn keep_server_keys(scheduler: Arc<Scheduler>, scrapers: Arc<Scrapers>) -> Infallible {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        give_server_keys(&scheduler, &scrapers);
    }
}
