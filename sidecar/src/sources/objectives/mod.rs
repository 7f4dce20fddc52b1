//! InferenceObjectives and InferenceModelRewrites: follows those that refer to the pool, and adds them to the rules of
//! the config file.

mod book;
mod object;
mod sources;

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use tokio::{sync::oneshot, time::Instant};

use self::{book::Book, object::Pool, sources::Sources};
use crate::{scheduler::Hub, sources::discovery};

/// How often to look for definitions that have been installed or removed.
const SURVEY_PERIOD: Duration = Duration::from_secs(10);
const SURVEY_RETRY: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// Starts following them, and waits a while for the first list: a replica that was ready before it knew the rewrites
/// would send model names that no pod has. Without an InferencePool there is nothing that an object could refer to.
pub async fn load(hub: Arc<Hub>, source: discovery::Args, cluster: Option<discovery::Cluster>) {
    let Some((name, cluster)) = source.pool_name().zip(cluster) else { return };
    let pool = Pool { group: source.pool_group(), name: name.into() };
    let (loading, loaded) = oneshot::channel();
    tokio::spawn(follow(hub, Sources::new(cluster, pool), loading));
    let _ = tokio::time::timeout(LONGEST_WAIT, loaded).await;
}

async fn follow(hub: Arc<Hub>, mut sources: Sources, loading: oneshot::Sender<()>) -> Infallible {
    let (from_file, mut loading) = (hub.intake(), Some(loading));
    let (mut skipped, mut next_survey) = (BTreeSet::new(), Instant::now());
    loop {
        if Instant::now() >= next_survey {
            let pause = if sources.survey().await { SURVEY_PERIOD } else { SURVEY_RETRY };
            next_survey = Instant::now() + pause;
        }
        if let Some(book) = sources.read() {
            for (object, cause) in book.skipped.difference(&skipped) {
                tracing::warn!(object, cause, "object skipped");
            }
            apply(&hub, &book, &from_file);
            skipped = book.skipped;
            loading.take();
        }
        let _ = tokio::time::timeout_at(next_survey, sources.changed()).await;
    }
}

fn apply(hub: &Hub, book: &Book, from_file: &usher_picker::intake::Intake) {
    let intake = book.added_to(from_file);
    if intake != *hub.intake() {
        let (objectives, rewrites) = (intake.classifier.objectives.len(), intake.rewrites.len());
        hub.set_intake(intake);
        tracing::info!(objectives, rewrites, "rules changed");
    }
}
