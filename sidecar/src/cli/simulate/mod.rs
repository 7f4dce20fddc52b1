//! `usher simulate`: replays a trace against a modelled pool, once for each policy and load.

mod chart;
mod row;
mod table;

use std::{
    fs,
    io::{self, Write as _},
    num::NonZero,
    ops::RangeInclusive,
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use anyhow::{Context as _, ensure};
use clap::value_parser;
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use serde::Serialize;
use usher_picker::{Policy, RemotePrefill, Role};
use usher_sim::{Server, Setup, Summary, Trace, Workload, engine::Hardware, replay_on};

use self::row::Row;
use crate::base::text;

pub(crate) const KV_TOKENS: RangeInclusive<u64> = 16..=1_000_000_000;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A Mooncake JSON Lines file, an Azure CSV file, a folder of agent traces, `shared-prefix` or `multi-turn`
    #[arg(long, value_name = "PATH")]
    trace: PathBuf,
    /// The speed-up of a file's arrivals; concurrent users for a folder or `multi-turn`; requests a second for
    /// `shared-prefix`. A list runs each
    #[arg(long = "load", value_name = "X,...", required = true, value_delimiter = ',')]
    #[arg(allow_negative_numbers = true, value_parser = |text: &str| parse_within(text, 0.01..=10_000.0))]
    loads: Vec<f64>,
    /// How many pods the pool has
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u16).range(1..=4096))]
    pods: u16,
    /// A policy to run. Repeat the flag for more [default: all, or usher if the pods are split]
    #[arg(long = "policy", value_name = "NAME", value_delimiter = ',')]
    policies: Vec<Policy>,
    /// The same seed gives the same results
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Write an SVG chart of latency against load
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// How fast pods read prompts, where 1 is an 8B model on an H100. Pods take turns at a list's values
    #[arg(long, value_name = "X,...", default_value = "1", value_delimiter = ',', value_parser = parse_speed)]
    prefill_speed: Vec<f64>,
    /// How fast pods write responses, likewise
    #[arg(long, value_name = "X,...", default_value = "1", value_delimiter = ',', value_parser = parse_speed)]
    decode_speed: Vec<f64>,
    /// The size of the pods' KV caches, likewise
    #[arg(long, value_name = "N,...", default_values_t = [Hardware::default().kv_tokens], value_delimiter = ',')]
    #[arg(value_parser = value_parser!(u64).range(KV_TOKENS))]
    kv_tokens: Vec<u64>,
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
    best_split: bool,
    /// When a request gets a prefill pod: auto, always or never
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    remote_prefill: RemotePrefill,
    /// How fast a pod sends or receives a cache, in gigabytes a second
    #[arg(long, value_name = "X", default_value_t = Server::default().link_speed, value_parser = parse_speed)]
    link_speed: f64,
    /// The share of requests, from 0 to 1, whose response is not streamed
    #[arg(long, value_name = "SHARE", default_value_t = 0.0)]
    #[arg(value_parser = parse_share)]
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
}

#[derive(Serialize)]
struct Report<'a> {
    results: &'a [Row],
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    tokio::task::spawn_blocking(move || args.simulate()).await?
}

impl Args {
    fn simulate(&self) -> anyhow::Result<()> {
        ensure!(self.chart.is_none() || self.loads.len() > 1, "--chart needs several loads, as in --load 1,2,3");
        ensure!(self.prefill_pods.iter().all(|&count| count < self.pods), "--prefill-pods must leave a pod to decode");
        let trace = Trace::open(&self.trace, |path| fs::read(path).and_then(text::decode))?;
        let rows = self.replay_all(&trace)?;

        let report = if self.json {
            serde_json::to_string(&Report { results: &rows })? + "\n"
        } else {
            table::render(&rows, self.pods, trace.load_unit())
        };
        match io::stdout().write_all(report.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(error).context("cannot print the results")?
            }
            _ => {}
        }

        let Some(path) = &self.chart else { return Ok(()) };
        let name = self.trace.file_name().unwrap_or_default().to_string_lossy();
        let chart = chart::render(&rows, &format!("{name} on {} simulated pods", self.pods), trace.load_unit());
        fs::write(path, chart).with_context(|| format!("cannot write {}", path.display()))
    }

    fn setup(&self, policy: Policy) -> Setup {
        fn nth<T: Copy>(values: &[T], pod: usize) -> T {
            values[pod % values.len()]
        }
        let hardware = |pod| Hardware {
            prefill_speed: nth(&self.prefill_speed, pod),
            decode_speed: nth(&self.decode_speed, pod),
            kv_tokens: nth(&self.kv_tokens, pod),
        };
        Setup {
            pods: (0..self.pods.into()).map(hardware).collect(),
            non_streamed: self.non_streamed,
            usage: !self.no_usage,
            replicas: self.replicas.into(),
            shared_store: !self.no_shared_state,
            ..Setup::new(policy, self.pods.into(), self.seed)
        }
    }

    fn server(&self, hardware: Hardware, only_prefills: bool) -> Server {
        let mut server = Server::from(hardware);
        (server.role, server.link_speed) = (if only_prefills { Role::Prefill } else { Role::Decode }, self.link_speed);
        (server.ranks, server.limits.offload_tokens, server.limits.publishes_events) =
            (self.ranks, self.offload_tokens, self.kv_events);
        server
    }

    /// Runs on every core, and gives the rows by load and then policy.
    fn replay_all(&self, trace: &Trace) -> anyhow::Result<Vec<Row>> {
        let splits = if self.best_split { (0..self.pods).collect() } else { self.prefill_pods.clone() };
        let (splits, usual) = match splits[..] {
            [] => (vec![None], &Policy::ALL[..]),
            _ => (splits.into_iter().map(Some).collect(), &[Policy::Usher][..]),
        };
        let policies = if self.policies.is_empty() { usual } else { &self.policies };
        let setups: Vec<_> =
            policies.iter().flat_map(|&policy| splits.iter().map(move |&split| (policy, split))).collect();
        let workload = |&load| (load, Workload::new(trace, load, self.pods.into(), self.seed));
        let workloads: Vec<_> = self.loads.iter().map(workload).collect();
        let runs: Vec<_> = workloads.iter().flat_map(|load| setups.iter().map(move |&setup| (load, setup))).collect();

        let style = ProgressStyle::with_template("{wide_bar} {human_pos} of {human_len} requests, {eta} left")?;
        let bar = ProgressBar::new(runs.iter().map(|((_, workload), _)| workload.requests() as u64).sum());
        bar.set_style(style);

        let (next, rows) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
        let work = || {
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            for (index, &((load, workload), (policy, prefill_pods))) in
                indices.map_while(|index| Some((index, runs.get(index)?)))
            {
                let setup = self.setup(policy);
                let servers: Vec<_> = setup
                    .pods
                    .iter()
                    .zip(0..)
                    .map(|(&hardware, pod)| self.server(hardware, Some(pod) < prefill_pods))
                    .collect();
                let summary = Summary::of(&replay_on(&servers, self.remote_prefill, workload, &setup, || bar.inc(1)));
                let mut rows = rows.lock();
                rows.push((index, Row { policy: policy.to_string(), load: *load, prefill_pods, summary }));
                if bar.is_hidden() {
                    let _ = writeln!(io::stderr(), "{} of {}: {policy} at load {load}", rows.len(), runs.len());
                }
            }
        };
        thread::scope(|scope| {
            for _ in 0..thread::available_parallelism().map_or(1, NonZero::get).min(runs.len()) {
                scope.spawn(work);
            }
        });
        bar.finish_and_clear();

        let mut rows = rows.into_inner();
        rows.sort_by_key(|(index, _)| *index);
        Ok(rows.into_iter().map(|(_, row)| row).collect())
    }
}

pub(crate) fn parse_speed(text: &str) -> Result<f64, String> {
    parse_within(text, 0.01..=1000.0)
}

pub(crate) fn parse_share(text: &str) -> Result<f64, String> {
    parse_within(text, 0.0..=1.0)
}

fn parse_within(text: &str, range: RangeInclusive<f64>) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
}
