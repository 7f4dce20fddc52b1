//! The flags that describe the pods and the gateways.

use clap::value_parser;
use usher_picker::{Policy, RemotePrefill, Role};
use usher_sim::{
    Server, Setup,
    engine::{Hardware, Profile},
};

use super::{
    engine::parse_profile,
    numbers::{KV_TOKENS, parse_share, parse_speed},
};
use crate::cli::base_url::BaseUrl;

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "The pool")]
pub struct Args {
    /// Copy the speeds and cache sizes that a running gateway has learnt. Give the URL of its debug listener
    #[arg(long, value_name = "URL", conflicts_with_all = ["engine", "prefill_speed", "decode_speed", "kv_tokens", "ranks"])]
    pub engine_from: Option<BaseUrl>,
    /// The pods' step times: a shipped profile, or a file from `usher profile`. Pods take turns at a list's values
    #[arg(long, value_name = "NAME|FILE,...", default_value = Profile::REFERENCE_NAME, value_delimiter = ',')]
    #[arg(value_parser = parse_profile)]
    engine: Vec<&'static Profile>,
    /// How fast pods read prompts, as a multiple of their profile's speed, likewise
    #[arg(long, value_name = "X,...", default_value = "1", value_delimiter = ',', value_parser = parse_speed)]
    prefill_speed: Vec<f64>,
    /// How fast pods write responses, likewise
    #[arg(long, value_name = "X,...", default_value = "1", value_delimiter = ',', value_parser = parse_speed)]
    decode_speed: Vec<f64>,
    /// The size of the pods' KV caches, likewise [default: their profile's]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    #[arg(value_parser = value_parser!(u64).range(KV_TOKENS))]
    kv_tokens: Vec<u64>,
    /// The share by which each step is longer or shorter at random
    #[arg(long, value_name = "SHARE", default_value_t = Hardware::USUAL_JITTER, value_parser = parse_share)]
    jitter: f64,
    /// How many data-parallel engines each pod has, each with those speeds and that cache
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=256))]
    ranks: u32,
    /// The size of each engine's second cache, in CPU memory
    #[arg(long, value_name = "N", default_value_t = 0)]
    offload_tokens: u64,
    /// Have the engines publish KV events, which every policy then uses
    #[arg(long)]
    kv_events: bool,
    /// How many of the pods only prefill. A list runs each, and names the best
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    prefill_pods: Vec<u16>,
    /// Run every split of the pods, and none
    #[arg(long, conflicts_with = "prefill_pods")]
    pub best_split: bool,
    /// When a request gets a prefill pod: auto, always or never
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    pub remote_prefill: RemotePrefill,
    /// How fast a pod sends or receives a cache, in gigabytes a second
    #[arg(long, value_name = "X", default_value_t = Server::USUAL_LINK_SPEED, value_parser = parse_speed)]
    link_speed: f64,
    /// The share of requests, from 0 to 1, whose response is not streamed
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = parse_share)]
    non_streamed: f64,
    /// Leave token counts out of responses
    #[arg(long)]
    no_usage: bool,
    /// How many gateways share the requests, at random
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=64))]
    replicas: u16,
    /// Keep the gateways from sharing their picks, as when they have no --state-url
    #[arg(long)]
    no_shared_state: bool,
    /// Refuse a request while the gateways have so many open, under any policy
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_in_flight: Option<u32>,
    /// The pods of the gateway at `engine_from`, once it has been asked.
    #[arg(skip)]
    pub learnt: Vec<Server>,
}

impl Args {
    /// In words.
    pub fn engines(&self) -> String {
        let names: Vec<_> = self.engine.iter().map(|profile| &*profile.name).collect();
        if self.learnt.is_empty() {
            format!("the profile {}", names.join(", "))
        } else {
            "what a gateway has learnt".into()
        }
    }

    pub fn is_split(&self) -> bool {
        self.best_split || !self.prefill_pods.is_empty()
    }

    /// The numbers of prefill pods to try in a pool of this size.
    pub fn splits(&self, pods: u16) -> Vec<Option<u16>> {
        match self.prefill_pods[..] {
            _ if self.best_split => (0..pods).map(Some).collect(),
            [] => vec![None],
            _ => self.prefill_pods.iter().copied().map(Some).collect(),
        }
    }

    pub fn servers(&self, pods: u16, prefill_pods: Option<u16>) -> Vec<Server> {
        let server = |pod: u16| {
            let mut server = if self.learnt.is_empty() { self.described(pod) } else { nth(&self.learnt, pod) };
            server.role = if Some(pod) < prefill_pods { Role::Prefill } else { Role::Decode };
            server.hardware.jitter = self.jitter;
            server.link_speed = self.link_speed;
            server.limits.offload_tokens = self.offload_tokens;
            server.limits.publishes_events = self.kv_events;
            server
        };
        (0..pods).map(server).collect()
    }

    pub fn setup(&self, policy: Policy, pods: u16, prefill_pods: Option<u16>, seed: u64) -> Setup {
        Setup {
            servers: self.servers(pods, prefill_pods),
            remote_prefill: self.remote_prefill,
            non_streamed: self.non_streamed,
            usage: !self.no_usage,
            replicas: self.replicas.into(),
            max_in_flight: self.max_in_flight.map(|most| most as usize),
            shared_store: !self.no_shared_state,
            ..Setup::new(policy, pods.into(), seed)
        }
    }

    fn described(&self, pod: u16) -> Server {
        let profile = nth(&self.engine, pod);
        let mut server = Server::from(Hardware {
            prefill_speed: nth(&self.prefill_speed, pod),
            decode_speed: nth(&self.decode_speed, pod),
            kv_tokens: if self.kv_tokens.is_empty() { profile.kv_tokens } else { nth(&self.kv_tokens, pod) },
            ..profile.into()
        });
        server.ranks = self.ranks;
        server
    }
}

/// Pods take turns at a list's values.
fn nth<T: Copy>(values: &[T], pod: u16) -> T {
    values[usize::from(pod) % values.len()]
}
