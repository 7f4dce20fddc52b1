//! `--compat-metrics`: the Go endpoint picker's metrics that its dashboard, alerts and autoscaling guides read.

mod flow;
mod scheme;

use std::time::Duration;

use foldhash::HashMap;
use serde::Serialize;
use usher_picker::RefusalReason;
use usher_scheduler::{Finish, RequestState};

use self::{
    flow::{Flow, Open},
    scheme::{NEW, OLD, Scheme},
};
use super::{
    cardinality::{CardinalityLimiter, Key, MAX_UNLISTED},
    exposition::Exposition,
    histogram::{Histogram, LATENCY},
    pool::Pool,
    queue::Queue,
    record::{Outcome, Record, is_unplaced},
};

/// A refusal that comes sooner did not wait for a pod.
const AT_ONCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Names {
    Old,
    New,
    Both,
}

#[derive(Clone, Debug)]
pub struct Compat {
    schemes: &'static [Scheme],
    pool_name: String,
    pub flows: CardinalityLimiter<Flow>,
}

impl Compat {
    pub fn new(names: Names, pool_name: &str) -> Self {
        let schemes: &[Scheme] = match names {
            Names::Old => &[OLD],
            Names::New => &[NEW],
            Names::Both => &[OLD, NEW],
        };
        Self { schemes, pool_name: pool_name.into(), flows: CardinalityLimiter::default() }
    }

    pub fn count(&mut self, tracked: &RequestState, finish: &Finish, record: &Record) {
        self.flows.count(key(tracked), record.is_served(), |flow| {
            flow.figures.count(record);
            flow.request_bytes.observe(record.body_bytes as f64);
            flow.response_bytes.observe(record.is_served().then_some(finish.response_bytes as f64));
            if let Some(code) = error_code(record) {
                *flow.errors.entry(code).or_default() += 1;
            }
            flow.scheduled += u64::from(record.refusal.is_none());
            let waits = flow.waits.entry(queue_outcome(tracked, record)).or_insert_with(|| Histogram::new(LATENCY));
            waits.observe(record.waited.as_secs_f64());
        });
    }

    /// A model needs no series of its own to be named here: an autoscaler must see its queue while no pod lists or
    /// serves it.
    pub fn count_in_flight<'a>(&self, requests: impl Iterator<Item = &'a RequestState>) -> HashMap<Key, Open> {
        let mut exact = HashMap::<Key, Open>::default();
        let other = Key::other();
        for tracked in requests {
            let key = Some(key(tracked)).filter(Key::is_short).unwrap_or_else(|| other.clone());
            let queued = is_unplaced(tracked);
            let queued_bytes = if queued { tracked.request.body_bytes } else { 0 };
            exact.entry(key).or_default().add(Open { running: (!queued).into(), queued: queued.into(), queued_bytes });
        }
        exact
    }

    pub fn write(
        &self,
        out: &mut Exposition,
        open: &HashMap<Key, Open>,
        pool: &Pool,
        queue: &Queue,
        picks: &Histogram,
    ) {
        let open = self.cap(open);
        for scheme in self.schemes {
            self.flows.iter().for_each(|(key, flow)| scheme.write_flow(out, &self.pool_name, &key, flow));
            scheme.write_outcomes(out, &self.pool_name, self.flows.iter());
            open.iter().for_each(|(key, open)| scheme.write_open(out, &self.pool_name, key, open));
            scheme.write_pool(out, &self.pool_name, pool, queue);
            scheme.write_picks(out, picks);
        }
    }

    /// Every key with a series, at zero if need be, and the busiest of the others.
    fn cap(&self, open: &HashMap<Key, Open>) -> HashMap<Key, Open> {
        let mut capped: HashMap<_, _> = self.flows.iter().map(|(key, _)| (key, Open::default())).collect();
        let room = capped.len() + MAX_UNLISTED;
        let mut open: Vec<_> = open.iter().collect();
        open.sort_unstable_by_key(|(_, open)| std::cmp::Reverse(open.running + open.queued));
        for (key, &open) in open {
            let is_named = self.flows.has_series(key) || (capped.len() < room && key.is_printable());
            capped.entry(if is_named { key.clone() } else { Key::other() }).or_default().add(open);
        }
        capped
    }
}

fn key(tracked: &RequestState) -> Key {
    let model = tracked.request.model.clone();
    let alias = tracked.asked_model.as_ref().filter(|&asked| Some(asked) != model.as_ref()).cloned();
    Key { model, alias, priority: tracked.request.priority }
}

fn error_code(record: &Record) -> Option<&'static str> {
    match record.outcome? {
        Outcome::Served | Outcome::Abandoned => None,
        Outcome::Refused if record.status == Some(429) => Some("ResourceExhausted"),
        Outcome::Refused | Outcome::Unreachable => Some("ServiceUnavailable"),
        Outcome::Rejected | Outcome::Failed => Some("ModelServerError"),
    }
}

fn queue_outcome(tracked: &RequestState, record: &Record) -> &'static str {
    match record.refusal {
        Some(RefusalReason::QueueFull | RefusalReason::Shed | RefusalReason::Late) => "RejectedCapacity",
        Some(RefusalReason::QueueTimeout) => "EvictedTTL",
        Some(RefusalReason::NoEndpoints) if record.waited < AT_ONCE => "RejectedNoEndpoints",
        Some(RefusalReason::NoEndpoints) => "EvictedNoEndpoints",
        None if is_unplaced(tracked) => "EvictedContextCancelled",
        None => "Dispatched",
    }
}
