//! How the requests of each model and objective have fared.

use std::{collections::BTreeMap, sync::Arc};

use usher_scheduler::RequestState;

use super::{
    exposition::Exposition,
    record::{Outcome, Record},
};

/// Objectives and models may come and go. Past so many pairs, the counts start afresh.
const MAX_PAIRS: usize = 2000;
/// In the order of [`Fate`].
const CODES: [&str; 6] = ["on_time", "late", "refused", "overflowed", "failed", "abandoned"];

#[derive(Clone, Copy, Debug)]
enum Fate {
    OnTime,
    Late,
    Refused,
    Overflowed,
    Failed,
    Abandoned,
}

type Name = Option<Arc<str>>;

#[derive(Clone, Debug, Default)]
pub struct Objectives(BTreeMap<(Name, Name), [u64; CODES.len()]>);

impl Objectives {
    /// `model` is the label under which the request's model is counted. A request that was at fault does not count.
    pub fn count(&mut self, model: &Name, tracked: &RequestState, record: &Record) {
        if tracked.objective.is_none() && tracked.request.slo.is_none() {
            return;
        }
        let fate = match record.outcome {
            Some(Outcome::Served) if record.has_overflowed => Fate::Overflowed,
            Some(Outcome::Served) if record.is_on_time == Some(false) => Fate::Late,
            Some(Outcome::Served) => Fate::OnTime,
            Some(Outcome::Refused) => Fate::Refused,
            Some(Outcome::Failed | Outcome::Unreachable) => Fate::Failed,
            Some(Outcome::Abandoned) => Fate::Abandoned,
            Some(Outcome::Rejected) | None => return,
        };
        if self.0.len() > MAX_PAIRS {
            self.0.clear();
        }
        self.0.entry((model.clone(), tracked.objective.clone())).or_default()[fate as usize] += 1;
    }

    pub fn write(&self, out: &mut Exposition) {
        for ((model, objective), counts) in &self.0 {
            let [model, objective] = [model, objective].map(|name| name.as_deref().unwrap_or_default());
            for (result, &count) in CODES.into_iter().zip(counts) {
                let labels = [("model", model), ("objective", objective), ("result", result)];
                out.counter("usher_objective_requests_total", &labels, count, "Requests with an objective or targets.");
            }
        }
    }
}
