//! Gives the scheduler the rules of the config file, followed by those of each InferencePool's objects.

use tokio::sync::watch;
use usher_picker::intake::{Classifier, Intake, Trusted};

use super::config::Config;
use crate::{scheduler::Scheduler, sources::objectives::RuleSet};

pub type Objects = [watch::Receiver<Option<RuleSet>>];

/// Returns whether anything has changed.
pub fn apply(scheduler: &Scheduler, trusted: &[Trusted], config: &Config, objects: &mut Objects) -> bool {
    let classifier = Classifier { trusted: trusted.into(), objectives: config.objectives.clone() };
    let mut intake = Intake { classifier, rewrites: config.model_rewrites.clone() };
    for objects in objects {
        if let Some(objects) = &*objects.borrow_and_update() {
            intake = objects.added_to(&intake);
        }
    }
    scheduler.edit_rules(|rules| (rules.intake, rules.models) = (intake, config.model_rules()))
}

pub fn log(scheduler: &Scheduler) {
    let Intake { classifier, rewrites } = &scheduler.rules().intake;
    tracing::info!(objectives = classifier.objectives.len(), rewrites = rewrites.len(), "rules changed");
}
