//! One run: its servers and what happens to them, its gateways, and how its clients behave.

use std::time::Duration;

use usher_picker::{Config, Policy, RemotePrefill, Slo, WhenLate};

use crate::{Fault, Page, Server};

#[derive(Clone, Debug, PartialEq)]
pub struct Setup {
    pub picker: Config,
    /// Never empty.
    pub servers: Vec<Server>,
    /// A pod whose first change is to join is not in the pool until then.
    pub changes: Vec<Change>,
    pub habits: Habits,
    /// The targets of all clients that do not have a negative priority.
    pub targets: Option<(Slo, WhenLate)>,
    /// The gateways refuse a request while they have so many open.
    pub max_in_flight: Option<usize>,
    pub balancer: Balancer,
    /// It matters if a server prefills for others.
    pub remote_prefill: RemotePrefill,
    /// The share of requests whose response comes whole, so that the picker never sees their first token.
    pub non_streamed: f64,
    /// Whether responses say how many tokens they used.
    pub usage: bool,
    /// How many gateways share the requests, at random. At least one.
    pub replicas: usize,
    /// Whether the gateways tell each other of their requests.
    pub shared_store: bool,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Balancer {
    /// With the policy that the picker's settings name.
    Usher,
    /// Envoy without the filter, which takes the less busy of two random pods.
    LeastRequest,
    /// The same, but it ejects pods that keep failing.
    OutlierDetection,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Change {
    pub at: Duration,
    pub pod: usize,
    pub kind: ChangeKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChangeKind {
    Join,
    /// The pod finishes the requests that it has.
    Leave,
    Break(Fault),
    Mend,
    Page(Page),
    /// The pod becomes this many times as fast.
    Speed(f64),
}

/// How all clients behave.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Habits {
    /// How long a client waits for a whole response.
    pub timeout: Option<Duration>,
    /// How often it tries again after a timeout, a 429 or a 5xx, as OpenAI's clients do.
    pub retries: u32,
    /// The share of requests that any server answers with 500.
    pub poison: f64,
}

impl Setup {
    /// One gateway with default settings, in front of reference engines.
    pub fn new(policy: Policy, pods: usize, seed: u64) -> Self {
        Self {
            picker: Config { policy, ..Config::default() },
            servers: vec![Server::default(); pods],
            changes: Vec::new(),
            habits: Habits::default(),
            targets: None,
            max_in_flight: None,
            balancer: Balancer::Usher,
            remote_prefill: RemotePrefill::default(),
            non_streamed: 0.0,
            usage: true,
            replicas: 1,
            shared_store: true,
            seed,
        }
    }

    pub(super) fn has_filter(&self) -> bool {
        self.balancer == Balancer::Usher
    }

    pub(crate) fn is_member_at_first(&self, pod: usize) -> bool {
        let first = self.changes.iter().filter(|change| change.pod == pod).min_by_key(|change| change.at);
        first.is_none_or(|change| change.kind != ChangeKind::Join)
    }

    /// `epp` knows nothing but what it scrapes, so it gets the Go picker's own period.
    pub(super) fn scrape_period(&self) -> Duration {
        Duration::from_millis(if self.picker.policy == Policy::Epp { 50 } else { 500 })
    }
}
