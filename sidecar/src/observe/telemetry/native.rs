//! The metrics whose names begin with `usher_`.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use usher_picker::RefusalReason;
use usher_scheduler::{Charge, RequestState};
use usher_wire::Unpicked;

use super::{
    cardinality::{CardinalityLimiter, Key},
    endpoint::{Endpoint, State},
    exposition::Exposition,
    figures::{Figures, Names},
    histogram::{ERROR, Histogram, LATENCY, PICK_TIME, SHARE},
    objectives::Objectives,
    pool::Pool,
    queue::Queue,
    record::{Outcome, Record, milliseconds},
    tenants::Tenants,
    totals::Totals,
};
use crate::sources::replicas::Sharing;

const NAMES: Names = Names {
    duration: "usher_request_duration_seconds",
    first_token: "usher_time_to_first_token_seconds",
    time_per_token: "usher_time_per_output_token_seconds",
    input_tokens: "usher_request_input_tokens",
    output_tokens: "usher_request_output_tokens",
    cached_tokens: "usher_request_cached_tokens",
};

#[derive(Clone, Debug)]
pub struct Native {
    pub models: CardinalityLimiter<Figures>,
    pub tenants: Tenants,
    objectives: Objectives,
    pub pick_time: Histogram,
    pub totals: Totals,
    wait: Histogram,
    deferred: u64,
    refused: BTreeMap<&'static str, u64>,
    unpicked: BTreeMap<&'static str, u64>,
    prefills: BTreeMap<&'static str, u64>,
    predicted: Hits,
    reported: Hits,
    prediction_error: Histogram,
    first_token_error: Histogram,
    per_token_error: Histogram,
}

#[derive(Clone, Copy, Debug, Default)]
struct Hits {
    prompt_tokens: u64,
    cached_tokens: u64,
}

impl Hits {
    /// Gives the share of this prompt that was cached, if both counts are known.
    fn add(&mut self, prompt_tokens: Option<u32>, cached_tokens: Option<u32>) -> Option<f64> {
        let prompt_tokens = prompt_tokens.filter(|&tokens| tokens > 0)?;
        let cached_tokens = cached_tokens?.min(prompt_tokens);
        self.prompt_tokens += u64::from(prompt_tokens);
        self.cached_tokens += u64::from(cached_tokens);
        Some(f64::from(cached_tokens) / f64::from(prompt_tokens))
    }
}

impl Default for Native {
    fn default() -> Self {
        use {RefusalReason::*, Unpicked::*};
        // Each counter starts at zero, since `rate` cannot see the step from no series to 1.
        let refused = [NoEndpoints, QueueFull, QueueTimeout, Shed, Late].map(|reason| (reason.code(), 0));
        let unpicked = [TooLarge, BufferFull, SidecarFailed, SidecarBypassed, VersionMismatch];
        Self {
            models: CardinalityLimiter::default(),
            tenants: Tenants::default(),
            objectives: Objectives::default(),
            pick_time: Histogram::new(PICK_TIME),
            totals: Totals::default(),
            wait: Histogram::new(LATENCY),
            deferred: 0,
            refused: refused.into(),
            unpicked: unpicked.map(|reason| (reason.code(), 0)).into(),
            prefills: ["served", "failed", "abandoned"].map(|outcome| (outcome, 0)).into(),
            predicted: Hits::default(),
            reported: Hits::default(),
            prediction_error: Histogram::new(SHARE),
            first_token_error: Histogram::new(ERROR),
            per_token_error: Histogram::new(ERROR),
        }
    }
}

impl Native {
    pub fn charge(&mut self, charge: &Charge) {
        self.tenants.charge(self.label(&charge.model), charge, Instant::now());
    }

    /// The name under which a model is counted.
    fn label(&self, model: &Option<Arc<str>>) -> Option<Arc<str>> {
        let key = Key { model: model.clone(), ..Key::default() };
        if self.models.has_series(&key) { key.model } else { Key::other().model }
    }

    pub fn count(&mut self, tracked: &RequestState, record: &Record) {
        let key = Key { model: tracked.request.model.clone(), ..Key::default() };
        self.models.count(key, record.is_served(), |figures| figures.count(record));
        let model = self.label(&tracked.request.model);
        self.objectives.count(&model, tracked, record);
        self.tenants.count(model, record);
        if let Some(reason) = record.refusal {
            *self.refused.entry(reason.code()).or_default() += 1;
        }
        match record.unpicked {
            Some(reason) => *self.unpicked.entry(reason.code()).or_default() += 1,
            None => self.wait.observe(record.waited.as_secs_f64()),
        }
        self.deferred += u64::from(record.was_deferred);
        if let Some(outcome) = record.prefill_state() {
            *self.prefills.entry(outcome).or_default() += 1;
        }
        if record.is_served() {
            let predicted = self.predicted.add(record.prompt_tokens, record.predicted_cached_tokens());
            let reported = self.reported.add(record.usage.prompt_tokens, record.usage.cached_tokens);
            self.prediction_error.observe(predicted.zip(reported).map(|(guess, truth)| (guess - truth).abs()));
        }
        if let Some(error) = record.prediction_error {
            self.first_token_error.observe(error.first_token.abs());
            self.per_token_error.observe(error.per_token.map(f64::abs));
        }
        self.totals = Totals {
            requests: self.totals.requests + 1,
            errors: self.totals.errors + u64::from(record.outcome.is_some_and(Outcome::is_error)),
            ttft_count: self.totals.ttft_count + u64::from(record.first_token.is_some()),
            ttft_sum_ms: self.totals.ttft_sum_ms + record.first_token.map_or(0.0, milliseconds),
            estimated_prompt_tokens: self.predicted.prompt_tokens,
            predicted_cached_tokens: self.predicted.cached_tokens,
            reported_prompt_tokens: self.reported.prompt_tokens,
            reported_cached_tokens: self.reported.cached_tokens,
        };
    }

    pub fn write(&self, out: &mut Exposition) {
        for (key, figures) in self.models.iter() {
            let model = ("model", key.model());
            for (outcome, count) in Outcome::ALL.into_iter().zip(figures.outcomes) {
                let labels = [model, ("outcome", outcome.code())];
                out.counter("usher_requests_total", &labels, count, "Requests that have ended.");
            }
            figures.write(out, &NAMES, &[model], &[]);
        }
        self.tenants.write(out);
        self.objectives.write(out);
        let help = "Requests that waited for a cache with room for their conversation.";
        out.counter("usher_deferred_requests_total", &[], self.deferred, help);
        for (name, reasons, help) in [
            ("usher_refused_requests_total", &self.refused, "Requests that the picker turned away."),
            ("usher_unpicked_requests_total", &self.unpicked, "Requests that went on without a pick."),
        ] {
            reasons.iter().for_each(|(reason, &count)| out.counter(name, &[("reason", reason)], count, help));
        }
        for (outcome, &count) in &self.prefills {
            let help = "Prefills on another pod than that of their request.";
            out.counter("usher_remote_prefills_total", &[("outcome", outcome)], count, help);
        }
        for (source, hits) in [("predicted", self.predicted), ("reported", self.reported)] {
            let labels = [("source", source)];
            let help = "Prompt tokens of served requests, by the picker's estimate or the responses' own counts.";
            out.counter("usher_cache_query_tokens_total", &labels, hits.prompt_tokens, help);
            let help = "Those of usher_cache_query_tokens_total that were cached.";
            out.counter("usher_cache_hit_tokens_total", &labels, hits.cached_tokens, help);
        }
        let help = "The gap between the predicted and the reported share of a prompt that was cached.";
        out.histogram("usher_cache_prediction_error_ratio", &[], &self.prediction_error, help);
        let help = "The gap between a stream's predicted and real time to its first token, as a share of the real one.";
        out.histogram("usher_ttft_prediction_error_ratio", &[], &self.first_token_error, help);
        let help = "The same as usher_ttft_prediction_error_ratio, for the mean time of a stream's later tokens.";
        out.histogram("usher_tpot_prediction_error_ratio", &[], &self.per_token_error, help);
        out.histogram("usher_queue_wait_seconds", &[], &self.wait, "Time that a request waited in the picker.");
        out.histogram("usher_pick_duration_seconds", &[], &self.pick_time, "Time taken to decide on a new request.");
    }
}

pub fn write_process(out: &mut Exposition, scrape_failures: u64) {
    out.gauge("usher_build_info", &[("version", env!("CARGO_PKG_VERSION"))], 1.0, "The sidecar's version.");
    out.counter("usher_scrape_failures_total", &[], scrape_failures, "Scrapes of a model server that failed.");
}

pub fn write_config(out: &mut Exposition, is_good: bool) {
    let help = "0 while the config file has a mistake, and the last good one is in use.";
    out.gauge("usher_config_last_reload_successful", &[], f64::from(is_good), help);
}

pub fn write_sharing(out: &mut Exposition, sharing: Option<Sharing>) {
    out.gauge("usher_sharing_enabled", &[], f64::from(sharing.is_some()), "1 if there is a state store.");
    let Some(Sharing { is_up, failures, sent, received }) = sharing else { return };
    out.gauge("usher_sharing_up", &[], f64::from(is_up), "1 while the state store can be read and written.");
    out.counter("usher_sharing_failures_total", &[], failures, "Attempts to use the state store that failed.");
    for (direction, count) in [("sent", sent), ("received", received)] {
        let help = "Batches of changes that were exchanged with other replicas.";
        out.counter("usher_sharing_batches_total", &[("direction", direction)], count, help);
    }
}

pub fn write_queue(out: &mut Exposition, queue: &Queue) {
    for (name, value, help) in [
        ("usher_in_flight_requests", queue.in_flight as f64, "This gateway's requests that are on a model server."),
        ("usher_queue_requests", queue.requests as f64, "Requests that wait in the picker."),
        ("usher_queue_bytes", queue.bytes as f64, "The size of the waiting requests' bodies."),
        ("usher_queue_longest_wait_seconds", queue.longest_wait_ms as f64 / 1e3, "The oldest waiting request's age."),
    ] {
        out.gauge(name, &[], value, help);
    }
    out.gauge("usher_pool_saturation_ratio", &[], queue.saturation, "How full the pool is, where 1 is saturated.");
}

pub fn write_pool(out: &mut Exposition, pool: &Pool) {
    for state in State::ALL {
        let count = pool.total.map(|_| pool.count(state) as f64);
        out.gauge("usher_pool_endpoints", &[("state", state.code())], count, "Endpoints in each state.");
    }
    for (name, value, help) in [
        ("usher_pool_ready_pods", pool.ready_pods().map(|count| count as f64), "Pods with an endpoint that is ready."),
        ("usher_pool_mean_waiting_requests", pool.mean(|pod| pod.waiting), "The mean of the model servers' queues."),
        ("usher_pool_mean_running_requests", pool.mean(|pod| pod.running), "The mean of their running requests."),
        ("usher_pool_mean_kv_usage_ratio", pool.mean(|pod| pod.kv_usage), "The mean of their KV cache usage."),
        (
            "usher_discovery_problem",
            Some(pool.problem.is_some().into()),
            "1 if the list is incomplete, empty or stale.",
        ),
    ] {
        out.gauge(name, &[], value, help);
    }
    for (model, pods) in &pool.needed {
        let help = "How many of the model's servers this gateway's present traffic needs.";
        out.gauge("usher_model_needed_pods", &[("model", model)], *pods, help);
    }
    pool.endpoints.iter().for_each(|endpoint| write_endpoint(out, endpoint));
    // Custom usage metrics belong to a pod, which may have several endpoints.
    for ports in pool.endpoints.chunk_by(|a, b| a.name == b.name) {
        for (name, &value) in &ports[0].custom {
            let labels = [("endpoint", &*ports[0].name), ("name", name)];
            out.gauge("usher_endpoint_custom_usage", &labels, value, "A configured usage metric of a pod.");
        }
    }
}

fn write_endpoint(out: &mut Exposition, pod: &Endpoint) {
    let address = pod.address.map(|address| address.to_string()).unwrap_or_default();
    let age = pod.metrics_age_ms.map(|ms| ms as f64 / 1e3);
    for (name, value, help) in [
        (
            "usher_endpoint_ready",
            Some((pod.state == State::Ready).into()),
            "1 unless it is failing, ejected or excluded.",
        ),
        ("usher_endpoint_in_flight_requests", pod.in_flight.map(f64::from), "Requests that are in flight on it."),
        ("usher_endpoint_waiting_requests", pod.waiting.map(f64::from), "Requests in its own queue."),
        ("usher_endpoint_running_requests", pod.running.map(f64::from), "Requests that it is running."),
        ("usher_endpoint_kv_usage_ratio", pod.kv_usage, "The share of its KV cache that is in use."),
        ("usher_endpoint_cache_hit_ratio", pod.cache_hit_ratio, "The share of recent prompts expected in its cache."),
        (
            "usher_endpoint_cache_known",
            pod.cache.as_ref().map(|cache| cache.known.into()),
            "1 if KV events tell its cache.",
        ),
        (
            "usher_endpoint_cache_prediction_error_ratio",
            pod.cache.as_ref().and_then(|cache| cache.prediction_error),
            "The gap between predicted and reported cached tokens, as a share of its recent prompts.",
        ),
        ("usher_endpoint_metrics_age_seconds", age, "The age of its last good page of metrics."),
    ] {
        out.gauge(name, &[("address", &address), ("endpoint", &pod.name)], value, help);
    }
}
