//! InferenceObjectives and InferenceModelRewrites: follows those that refer to the pool, and adds them to the rules of
//! the config file.

mod object;
mod rule_set;
mod sources;

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use tokio::{sync::oneshot, time::Instant};

use self::{object::Pool, rule_set::RuleSet, sources::Sources};
use crate::{base::kubernetes::Cluster, scheduler::Scheduler, sources::discovery};

/// How often to look for definitions that have been installed or removed.
const SURVEY_PERIOD: Duration = Duration::from_secs(10);
const SURVEY_RETRY: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// Starts following the objects, and waits a while for the first list: a replica that was ready before it knew the
/// rewrites would send model names that no pod has. Without an InferencePool there is nothing that an object could
/// refer to.
pub async fn load(scheduler: Arc<Scheduler>, source: discovery::Args, cluster: Option<Cluster>) {
    let Some((name, cluster)) = source.pool_name().zip(cluster) else { return };
    let pool = Pool { group: source.pool_group(), name: name.into() };
    let (loading, loaded) = oneshot::channel();
    tokio::spawn(follow(scheduler, Sources::new(cluster, pool), loading));
    let _ = tokio::time::timeout(LONGEST_WAIT, loaded).await;
}

async fn follow(scheduler: Arc<Scheduler>, mut sources: Sources, loading: oneshot::Sender<()>) -> Infallible {
    let (from_file, mut loading) = (scheduler.intake(), Some(loading));
    let (mut skipped, mut next_survey) = (BTreeSet::new(), Instant::now());
    loop {
        if Instant::now() >= next_survey {
            let pause = if sources.survey().await { SURVEY_PERIOD } else { SURVEY_RETRY };
            next_survey = Instant::now() + pause;
        }
        if let Some(rules) = sources.read() {
            for (object, cause) in rules.skipped.difference(&skipped) {
                tracing::warn!(object, cause, "object skipped");
            }
            apply(&scheduler, &rules, &from_file);
            skipped = rules.skipped;
            loading.take();
        }
        let _ = tokio::time::timeout_at(next_survey, sources.changed()).await;
    }
}

fn apply(scheduler: &Scheduler, rules: &RuleSet, from_file: &usher_picker::intake::Intake) {
    let intake = rules.added_to(from_file);
    if intake != *scheduler.intake() {
        let (objectives, rewrites) = (intake.classifier.objectives.len(), intake.rewrites.len());
        scheduler.set_intake(intake);
        tracing::info!(objectives, rewrites, "rules changed");
    }
}
