//! The Go picker's two sets of names and labels.

use std::collections::BTreeMap;

use super::flow::{Flow, Open};
use crate::observe::telemetry::{
    cardinality::Key,
    exposition::{Exposition, Labels},
    figures::Names,
    histogram::Histogram,
    pool::Pool,
    queue::Queue,
};

/// usher keeps only a hash of a tenant's name, so every request is in the Go picker's default flow.
const FAIRNESS: (&str, &str) = ("fairness_id", "default-flow");

#[derive(Debug)]
pub struct Scheme {
    is_new: bool,
    /// The prefixes of three groups of names.
    request: &'static str,
    pool: &'static str,
    picker: &'static str,
    histograms: Names,
    request_bytes: &'static str,
    response_bytes: &'static str,
    running: &'static str,
    ready: &'static str,
    /// A name, and the label of the endpoint.
    endpoint_queue: (&'static str, &'static str),
}

pub const OLD: Scheme = Scheme {
    is_new: false,
    request: "inference_objective",
    pool: "inference_pool",
    picker: "inference_extension",
    histograms: Names {
        duration: "inference_objective_request_duration_seconds",
        first_token: "inference_objective_request_ttft_seconds",
        time_per_token: "inference_objective_request_tpot_seconds",
        input_tokens: "inference_objective_input_tokens",
        output_tokens: "inference_objective_output_tokens",
        cached_tokens: "inference_objective_prompt_cached_tokens",
    },
    request_bytes: "inference_objective_request_sizes",
    response_bytes: "inference_objective_response_sizes",
    running: "inference_objective_running_requests",
    ready: "inference_pool_ready_pods",
    endpoint_queue: ("inference_pool_per_pod_queue_size", "model_server_pod"),
};

pub const NEW: Scheme = Scheme {
    is_new: true,
    request: "llm_d_epp",
    pool: "llm_d_epp",
    picker: "llm_d_epp",
    histograms: Names {
        duration: "llm_d_epp_request_duration_seconds",
        first_token: "llm_d_epp_request_ttft_seconds",
        time_per_token: "llm_d_epp_request_streaming_tpot_seconds",
        input_tokens: "llm_d_epp_request_input_tokens",
        output_tokens: "llm_d_epp_request_output_tokens",
        cached_tokens: "llm_d_epp_request_cached_tokens",
    },
    request_bytes: "llm_d_epp_request_size_bytes",
    response_bytes: "llm_d_epp_response_size_bytes",
    running: "llm_d_epp_request_running",
    ready: "llm_d_epp_ready_endpoints",
    endpoint_queue: ("llm_d_epp_per_endpoint_queue_size", "model_server_endpoint"),
};

impl Scheme {
    pub fn write_flow(&self, out: &mut Exposition, pool_name: &str, key: &Key, flow: &Flow) {
        let priority = key.priority.to_string();
        let all = labels(key, &priority, pool_name);
        let request = self.request;
        let labels = self.choose(&all[..2], &all[..4]);

        let name = format!("{request}_request_total");
        let count = flow.scheduled;
        out.counter(&name, self.choose(&all[..3], &all[..4]), count, "Requests that have ended, and were not refused.");
        for (code, &count) in &flow.errors {
            let labels = [labels, &[("error_code", code)]].concat();
            out.counter(&format!("{request}_request_error_total"), &labels, count, "Requests that ended in an error.");
        }
        flow.figures.write(out, &self.histograms, labels, self.choose(&[], &[("streaming", "true")]));
        out.histogram(self.request_bytes, labels, &flow.request_bytes, "The size of a request's body, in bytes.");
        out.histogram(
            self.response_bytes,
            labels,
            &flow.response_bytes,
            "The size of a served response's body, in bytes.",
        );
        for (outcome, waits) in &flow.waits {
            let name = format!("{}_flow_control_request_queue_duration_seconds", self.picker);
            let labels = [&all[..], &[("outcome", outcome)]].concat();
            out.histogram(&name, &labels, waits, "Time that a request waited in the picker.");
        }
    }

    /// Only the new names have this counter.
    pub fn write_outcomes<'a>(
        &self,
        out: &mut Exposition,
        pool_name: &str,
        flows: impl Iterator<Item = (Key, &'a Flow)>,
    ) {
        let mut counts = BTreeMap::<_, u64>::new();
        for (key, flow) in flows.filter(|_| self.is_new) {
            flow.waits
                .iter()
                .for_each(|(&outcome, waits)| *counts.entry((key.priority, outcome)).or_default() += waits.count());
        }
        for ((priority, outcome), count) in counts {
            let labels = [("outcome", outcome), ("priority", &priority.to_string()), ("inference_pool", pool_name)];
            out.counter(
                "llm_d_epp_flow_control_requests_total",
                &labels,
                count,
                "Requests by how they left the queue.",
            );
        }
    }

    pub fn write_open(&self, out: &mut Exposition, pool_name: &str, key: &Key, open: &Open) {
        let priority = key.priority.to_string();
        let all = labels(key, &priority, pool_name);
        let help = "This gateway's requests that are on a model server.";
        out.gauge(self.running, self.choose(&all[..1], &all[..4]), f64::from(open.running), help);
        for (suffix, value, help) in [
            ("size", open.queued.into(), "Requests that wait in the picker."),
            ("bytes", open.queued_bytes as f64, "The size of the waiting requests' bodies."),
        ] {
            out.gauge(&format!("{}_flow_control_queue_{suffix}", self.picker), &all, value, help);
        }
    }

    pub fn write_pool(&self, out: &mut Exposition, pool_name: &str, pool: &Pool, queue: &Queue) {
        let name = ("name", pool_name);
        out.gauge(self.ready, &[name], pool.ready.map(|count| count as f64), "Endpoints that can be picked.");
        for (suffix, mean) in [
            ("kv_cache_utilization", pool.mean(|pod| pod.kv_usage)),
            ("queue_size", pool.mean(|pod| pod.waiting)),
            ("running_requests", pool.mean(|pod| pod.running)),
        ] {
            out.gauge(&format!("{}_average_{suffix}", self.pool), &[name], mean, "A mean over the ready endpoints.");
        }
        let (metric, label) = self.endpoint_queue;
        for ports in pool.endpoints.chunk_by(|a, b| a.name == b.name) {
            for (rank, endpoint) in ports.iter().enumerate() {
                let pod = endpoint.name.rsplit('/').next().unwrap_or_default();
                let labels = [(label, &*format!("{pod}-rank-{rank}")), name];
                out.gauge(metric, &labels, endpoint.waiting.map(f64::from), "Requests in an endpoint's own queue.");
            }
        }
        let labels = [("inference_pool", pool_name), ("stage", "effective")];
        let name = format!("{}_flow_control_pool_saturation", self.picker);
        let help = "How full the pool is.";
        out.gauge(&name, self.choose(&labels[..1], &labels), queue.saturation, help);
    }

    /// usher admits, queues and picks in one step, whose time stands for all three of the Go picker's stages.
    pub fn write_picks(&self, out: &mut Exposition, picks: &Histogram) {
        for (stage, labels) in [
            ("scheduler_e2e", &[][..]),
            ("flow_control_dispatch_cycle", &[]),
            ("flow_control_request_enqueue", &[FAIRNESS]),
        ] {
            let name = format!("{}_{stage}_duration_seconds", self.picker);
            out.histogram(&name, labels, picks, "Time taken to decide on a new request.");
        }
    }

    fn choose<'a>(&self, old: Labels<'a>, new: Labels<'a>) -> Labels<'a> {
        if self.is_new { new } else { old }
    }
}

/// Each metric has the first few of these labels.
fn labels<'a>(key: &'a Key, priority: &'a str, pool_name: &'a str) -> [(&'static str, &'a str); 5] {
    [
        ("model_name", key.alias.as_deref().unwrap_or(key.model())),
        ("target_model_name", key.model()),
        ("priority", priority),
        FAIRNESS,
        ("inference_pool", pool_name),
    ]
}
