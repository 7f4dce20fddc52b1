//! What a policy's waiting costs, and what it buys: the figures that a single request does not show.

use std::{collections::BTreeMap, time::Duration};

use serde::Serialize;

use super::run::Call;
use crate::{
    Workload,
    stats::{mean, quantile},
    summary::ms,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Delays {
    /// How long requests waited in the picker, whether they were served or not.
    pub wait_p99_ms: f64,
    pub wait_max_ms: f64,
    /// From a conversation's first request to the end of its last response, pauses included. None if requests do not wait
    /// for earlier responses.
    pub conversation_mean_ms: Option<f64>,
}

impl Delays {
    pub(super) fn of(calls: &[Call], workload: &Workload) -> Self {
        let mut waits: Vec<_> = calls.iter().map(|call| ms(call.waited)).collect();
        let mut spans = BTreeMap::<_, (Duration, Duration)>::new();
        for call in calls {
            if let Some(conversation) = workload.clients[call.client].turns[call.turn].prompt.conversation() {
                let end = call.sample.arrived + call.sample.response().map_or(call.waited, |response| response.end);
                spans.entry((call.client, conversation)).or_insert((call.sample.arrived, end)).1 = end;
            }
        }
        Self {
            wait_p99_ms: quantile(&mut waits, 0.99),
            wait_max_ms: waits.into_iter().fold(0.0, f64::max),
            conversation_mean_ms: (!spans.is_empty())
                .then(|| mean(spans.values().map(|&(start, end)| ms(end - start)))),
        }
    }
}
