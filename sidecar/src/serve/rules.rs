//! Gives the scheduler the rules of the config file, followed by those of each InferencePool's objects.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::{FutureExt as _, future};
use tokio::sync::watch;
use usher_picker::intake::{Classifier, Intake, Trusted};

use super::config::Config;
use crate::{scheduler::Scheduler, sources::objectives::RuleSet};

const LONGEST_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct RuleSources {
    pub trusted: Vec<Trusted>,
    pub config: watch::Receiver<Arc<Config>>,
    pub objects: Vec<watch::Receiver<Option<RuleSet>>>,
}

impl RuleSources {
    /// Waits a while for the first lists: a replica that was ready before it knew the rewrites would send model names
    /// that no pod has.
    pub async fn load(&mut self, scheduler: &Scheduler) {
        let lists = self.objects.iter_mut().map(async |rules| rules.wait_for(Option::is_some).await.is_ok());
        let _ = tokio::time::timeout(LONGEST_WAIT, future::join_all(lists)).await;
        self.announce(scheduler);
    }

    pub async fn follow(mut self, scheduler: Arc<Scheduler>) -> Infallible {
        loop {
            let objects = self.objects.iter_mut().map(|rules| rules.changed().boxed());
            if future::select_all(objects.chain([self.config.changed().boxed()])).await.0.is_err() {
                return future::pending().await;
            }
            self.announce(&scheduler);
        }
    }

    /// Returns whether anything has changed.
    pub fn apply(&mut self, scheduler: &Scheduler) -> bool {
        let config = self.config.borrow_and_update().clone();
        let classifier = Classifier { trusted: self.trusted.clone(), objectives: config.objectives.clone() };
        let mut intake = Intake { classifier, rewrites: config.model_rewrites.clone() };
        for objects in &mut self.objects {
            if let Some(objects) = &*objects.borrow_and_update() {
                intake = objects.added_to(&intake);
            }
        }
        scheduler.edit_rules(|rules| (rules.intake, rules.models) = (intake, config.model_rules()))
    }

    fn announce(&mut self, scheduler: &Scheduler) {
        if self.apply(scheduler) {
            let Intake { classifier, rewrites } = &scheduler.rules().intake;
            tracing::info!(objectives = classifier.objectives.len(), rewrites = rewrites.len(), "rules changed");
        }
    }
}
