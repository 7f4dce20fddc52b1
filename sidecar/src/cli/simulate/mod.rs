//! `usher simulate`: replays a trace against a modelled pool, once for each policy, load and size of pool.

mod chart;
pub(super) mod engine;
mod learnt;
pub(super) mod notes;
pub(super) mod numbers;
mod pool;
mod row;
mod runs;
mod search;
mod slo;
mod table;
mod traffic;

use std::{
    fs,
    io::{self, Write as _},
    path::PathBuf,
};

use anyhow::{Context as _, ensure};
use clap::value_parser;
use serde::Serialize;
use usher_picker::Policy;

use self::{
    numbers::{MAX_PODS, parse_load},
    row::Row,
    runs::{Run, Runner},
    search::Goal,
};

const USUAL_PODS: u16 = 8;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    traffic: traffic::Args,
    /// The speed-up of a file's arrivals; concurrent users for a folder or `multi-turn`; requests a second for
    /// `shared-prefix`. A list runs each
    #[arg(long = "load", value_name = "X,...", required_unless_present = "find", value_delimiter = ',')]
    #[arg(allow_negative_numbers = true, value_parser = parse_load)]
    loads: Vec<f64>,
    /// How many pods the pool has. A list runs each [default: 8, or as many as at --engine-from]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = value_parser!(u16).range(1..=MAX_PODS.into()))]
    pods: Vec<u16>,
    /// Search for the limit at which the SLO is still met, for each policy
    #[arg(long, value_name = "WHAT")]
    find: Option<Goal>,
    /// A policy to run. Repeat the flag for more [default: all, or usher if the pods are split]
    #[arg(long = "policy", value_name = "NAME", value_delimiter = ',')]
    policies: Vec<Policy>,
    /// The same seed gives the same results
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Write an SVG chart of requests on time, and of latency, against load
    #[arg(long, value_name = "FILE", conflicts_with = "find")]
    chart: Option<PathBuf>,
    #[command(flatten)]
    slo: slo::Args,
    #[command(flatten)]
    pool: pool::Args,
}

#[derive(Serialize)]
struct Report<'a> {
    results: &'a [Row],
}

pub async fn run(mut args: Args) -> anyhow::Result<()> {
    args.check()?;
    if let Some(url) = &args.pool.engine_from {
        args.pool.learnt = learnt::servers(url, args.traffic.model.as_deref()).await?;
    }
    if args.pods.is_empty() {
        let learnt = args.pool.learnt.len().min(MAX_PODS.into()) as u16;
        args.pods.push(if learnt > 0 { learnt } else { USUAL_PODS });
    }
    tokio::task::spawn_blocking(move || args.simulate()).await?
}

impl Args {
    fn check(&self) -> anyhow::Result<()> {
        ensure!(self.chart.is_none() || self.loads.len() > 1, "--chart needs several loads, as in --load 1,2,3");
        ensure!(self.chart.is_none() || self.pods.len() <= 1, "--chart shows one size of pool: give --pods one number");
        match self.find {
            Some(Goal::MaxLoad) => ensure!(self.loads.is_empty(), "--find max-load chooses the load: leave --load out"),
            Some(Goal::MinPods) => {
                ensure!(!self.loads.is_empty(), "--find min-pods needs the --load to carry");
                ensure!(self.pods.is_empty(), "--find min-pods chooses the pods: leave --pods out");
                ensure!(!self.pool.best_split, "--find min-pods cannot try every split: list some in --prefill-pods");
            }
            None => {}
        }
        Ok(())
    }

    fn simulate(&self) -> anyhow::Result<()> {
        let runs = self.runs()?;
        let trace = self.traffic.open()?;
        let runner = Runner {
            trace: &trace,
            pool: &self.pool,
            slo: self.slo.slo(),
            when_late: self.slo.when_late,
            seed: self.seed,
        };
        let rows = runs::in_parallel(&runs, |run| match self.find {
            Some(goal) => goal.find(&runner, run, self.slo.share),
            None => runner.replay(run),
        })?;

        let report = match self.find {
            _ if self.json => serde_json::to_string(&Report { results: &rows })? + "\n",
            Some(goal) => table::render_limits(&rows, goal, self.slo.share, trace.load_unit()),
            None => table::render(&rows, trace.load_unit()),
        };
        match io::stdout().write_all(report.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(error).context("cannot print the results")?
            }
            _ => {}
        }

        let Some(path) = &self.chart else { return Ok(()) };
        let title = format!("{} on {} simulated pods", self.traffic.name(), self.pods[0]);
        fs::write(path, chart::render(&rows, &title, trace.load_unit()))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// By size of pool, then load, policy and split. A search starts from its run.
    fn runs(&self) -> anyhow::Result<Vec<Run>> {
        let usual = if self.pool.is_split() { &[Policy::Usher][..] } else { &Policy::ALL };
        let policies = if self.policies.is_empty() { usual } else { &self.policies };
        let loads = if self.loads.is_empty() { &[1.0][..] } else { &self.loads };
        let mut runs = Vec::new();
        for &pods in &self.pods {
            let splits = self.pool.splits(pods);
            let most = if self.find == Some(Goal::MinPods) { MAX_PODS } else { pods };
            ensure!(splits.iter().all(|&split| split < Some(most)), "--prefill-pods must leave a pod to decode");
            for (&load, &policy) in loads.iter().flat_map(|load| policies.iter().map(move |policy| (load, policy))) {
                runs.extend(splits.iter().map(|&prefill_pods| Run { policy, pods, prefill_pods, load }));
            }
        }
        Ok(runs)
    }
}
