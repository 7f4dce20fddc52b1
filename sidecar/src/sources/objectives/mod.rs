//! InferenceObjectives and InferenceModelRewrites: follows those that refer to the pool.

mod object;
mod rule_set;
mod sources;

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use tokio::{sync::watch, time::Instant};

pub use self::rule_set::RuleSet;
use self::{object::Pool, sources::Sources};
use crate::{base::kubernetes::Cluster, sources::discovery};

/// How often to look for definitions that have been installed or removed.
const SURVEY_PERIOD: Duration = Duration::from_secs(10);
const SURVEY_RETRY: Duration = Duration::from_secs(1);

/// Follows the objects until the receiver is dropped. They are `None` until their first list. Without an InferencePool
/// there is nothing that an object could refer to.
pub fn start(source: &discovery::Args, cluster: Option<Cluster>) -> Option<watch::Receiver<Option<RuleSet>>> {
    let (name, cluster) = source.pool_name().zip(cluster)?;
    let pool = Pool { group: source.pool_group(), name: name.into() };
    let (sender, rules) = watch::channel(None);
    tokio::spawn(async move {
        tokio::select! {
            never = follow(Sources::new(cluster, pool), &sender) => match never {},
            () = sender.closed() => {}
        }
    });
    Some(rules)
}

async fn follow(mut sources: Sources, sender: &watch::Sender<Option<RuleSet>>) -> Infallible {
    let mut skipped = BTreeSet::new();
    let mut next_survey = Instant::now();
    loop {
        if Instant::now() >= next_survey {
            let pause = if sources.survey().await { SURVEY_PERIOD } else { SURVEY_RETRY };
            next_survey = Instant::now() + pause;
        }
        if let Some(rules) = sources.read() {
            for (object, cause) in rules.skipped.difference(&skipped) {
                tracing::warn!(object, cause, "object skipped");
            }
            skipped.clone_from(&rules.skipped);
            sender.send_replace(Some(rules));
        }
        let _ = tokio::time::timeout_at(next_survey, sources.changed()).await;
    }
}
