//! Each base model as a pool of its own. The requests for an adapter count towards the model that it adapts.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use usher_picker::RequestId;
use usher_scheduler::RequestState;

use super::{
    endings::Outcomes,
    endpoint::{Endpoint, State},
    exposition::Exposition,
    queue::Queue,
    record::is_unplaced,
};

const MAX_MODELS: usize = 500;

/// The base model of every model that exists.
pub type Bases = BTreeMap<Arc<str>, Arc<str>>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Model {
    pub name: Arc<str>,
    pub ready_pods: usize,
    /// How many of its endpoints are in each state.
    pub endpoints: BTreeMap<State, usize>,
    pub queue: Queue,
    #[serde(default)]
    pub outcomes: Outcomes,
}

/// The models in order of name, without their requests.
pub fn of(bases: &Bases, endpoints: &[Endpoint]) -> Vec<Model> {
    let mut served_by: BTreeMap<_, Vec<&Endpoint>> = bases.values().map(|base| (base, Vec::new())).collect();
    for endpoint in endpoints {
        endpoint.base_models.iter().for_each(|base| served_by.entry(base).or_default().push(endpoint));
    }
    let model = |(name, endpoints): (&Arc<str>, Vec<&Endpoint>)| {
        let count = |state| (state, endpoints.iter().filter(|endpoint| endpoint.state == state).count());
        let ready = || endpoints.iter().filter(|endpoint| endpoint.state == State::Ready);
        let saturations: Vec<_> = ready().filter_map(|endpoint| endpoint.saturation).collect();
        let saturation = (!saturations.is_empty()).then(|| saturations.iter().sum::<f64>() / saturations.len() as f64);
        Model {
            name: name.clone(),
            ready_pods: ready().map(|endpoint| &endpoint.name).collect::<HashSet<_>>().len(),
            endpoints: [State::Ready, State::Failing, State::Ejected].map(count).into(),
            queue: Queue { saturation, ..Queue::default() },
            outcomes: Outcomes::default(),
        }
    };
    served_by.into_iter().take(MAX_MODELS).map(model).collect()
}

/// The base model of a name that a client has sent. SGLang takes an adapter as `base:adapter`.
pub fn base_of<'a>(bases: &'a Bases, name: &str) -> Option<&'a Arc<str>> {
    bases.get(name).or_else(|| bases.get(name.rsplit_once(':')?.0))
}

/// The same models, with this gateway's `open` requests.
pub fn with_requests(
    models: &[Model],
    bases: &Bases,
    open: &[(RequestId, Arc<RequestState>)],
    now: Instant,
) -> Vec<Model> {
    let blank = |model: &Model| Model {
        queue: Queue { saturation: model.queue.saturation, ..Queue::default() },
        ..model.clone()
    };
    let mut models: Vec<_> = models.iter().map(blank).collect();
    for (_, tracked) in open {
        let base = base_of(bases, tracked.request.model.as_deref().unwrap_or_default());
        let Some(at) = base.and_then(|base| models.binary_search_by(|model| model.name.cmp(base)).ok()) else {
            continue;
        };
        let queue = &mut models[at].queue;
        if is_unplaced(tracked) {
            queue.requests += 1;
            queue.bytes = queue.bytes.saturating_add(tracked.request.body_bytes);
            queue.longest_wait_ms = queue.longest_wait_ms.max((now - tracked.arrived).as_millis() as u64);
        } else {
            queue.in_flight += 1;
        }
    }
    models
}

pub fn write(out: &mut Exposition, Model { name, ready_pods, endpoints, queue, .. }: &Model) {
    let model = ("model", &**name);
    for (name, value, help) in [
        ("usher_model_ready_pods", *ready_pods as f64, "Pods with a ready endpoint that serves the model."),
        (
            "usher_model_in_flight_requests",
            queue.in_flight as f64,
            "This gateway's requests for it that are on a server.",
        ),
        ("usher_model_queue_requests", queue.requests as f64, "Requests for it that wait in the picker."),
        ("usher_model_queue_bytes", queue.bytes as f64, "The size of their bodies."),
        ("usher_model_queue_longest_wait_seconds", queue.longest_wait_ms as f64 / 1e3, "The oldest one's age."),
    ] {
        out.gauge(name, &[model], value, help);
    }
    out.gauge(
        "usher_model_saturation_ratio",
        &[model],
        queue.saturation,
        "How full its pods are, where 1 is saturated.",
    );
    for (state, &count) in endpoints {
        out.gauge(
            "usher_model_endpoints",
            &[model, ("state", state.code())],
            count as f64,
            "Its endpoints in each state.",
        );
    }
}
