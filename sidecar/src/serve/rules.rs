//! Gives the scheduler the rules of the config file, followed by those of each InferencePool's objects.

use tokio::sync::watch;
use usher_api::request::{Classifier, Rules, Trusted};

use super::config::Config;
use crate::{scheduler::Scheduler, sources::objectives::RuleSet};

pub type Objects = [watch::Receiver<Option<RuleSet>>];

/// Returns whether anything has changed.
pub fn apply(scheduler: &Scheduler, trusted: &[Trusted], config: &Config, objects: &mut Objects) -> bool {
    let classifier = Classifier {
        trusted: trusted.into(),
        objectives: config.objectives.iter().map(|(name, spec)| (name.clone(), spec.objective())).collect(),
        default_objective: config.default_objective.clone(),
    };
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
    let has_others = classifier.objectives.len() > classifier.default_objective.iter().len();
    if has_changed && has_others && !classifier.trusts(Trusted::Objective) {
        tracing::warn!("no request can name an objective without --trust-headers objective");
    }
    has_changed
}

pub fn log(scheduler: &Scheduler) {
    let Rules { classifier, rewrites, .. } = &scheduler.rules().intake.rules;
    tracing::info!(objectives = classifier.objectives.len(), rewrites = rewrites.len(), "rules changed");
}
