//! `usher simulate`: replays a trace against a modelled pool, once for each policy, load and size of pool.

mod chart;
pub(super) mod engine;
mod learnt;
pub(super) mod notes;
pub(super) mod numbers;
mod pool;
mod report;
mod row;
mod runs;
mod search;
mod slo;
mod table;
mod traffic;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, ensure};
use clap::value_parser;
use serde::Serialize;
use usher_picker::Policy;
use usher_sim::Trace;

use self::{
    numbers::{MAX_PODS, parse_load},
    row::Row,
    runs::{Run, Runner},
    search::Goal,
};
use super::terminal::show;

const USUAL_PODS: u16 = 8;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    traffic: traffic::Args,
    /// The speed-up of a file's arrivals; concurrent users for a folder or `multi-turn`; requests a second for
    /// `shared-prefix`. A list runs each
    #[arg(long = "load", value_name = "X,...", required_unless_present_any = ["find", "report"], value_delimiter = ',')]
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
    /// Write an HTML page that compares usher with --policy (default: least-request), on --pods and at --load (default: 1)
    #[arg(long, value_name = "FILE", conflicts_with_all = ["find", "chart", "best_split", "prefill_pods"])]
    report: Option<PathBuf>,
    #[command(flatten)]
    slo: slo::Args,
    #[command(flatten)]
    pool: pool::Args,
}

#[derive(Serialize)]
struct Results<'a> {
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
        let is_one_case = self.pods.len() <= 1 && self.loads.len() <= 1;
        ensure!(
            self.report.is_none() || is_one_case,
            "--report starts from today: give --pods and --load one number each"
        );
        for path in self.report.iter().chain(&self.chart) {
            let has_folder = std::path::absolute(path)?.parent().is_some_and(Path::is_dir);
            ensure!(
                has_folder && !path.is_dir(),
                "cannot write {}: it is not a file in a folder that exists",
                path.display()
            );
        }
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
        let (trace, notes) = self.traffic.open(self.report.as_ref().map(|_| report::most_requests(self.pods[0])))?;
        let runner = Runner { trace: &trace, pool: &self.pool, slo: self.slo.slo(), seed: self.seed };
        let title = format!("{} on {} simulated pods", self.traffic.name(), self.pods[0]);
        if let Some(path) = &self.report {
            let has_times = matches!(trace, Trace::Arrivals(_));
            ensure!(has_times || !self.loads.is_empty(), "give the --load of this trace, in {}", trace.load_unit());
            let report = report::Report::make(&runner, runs[0], &self.policies, self.slo.share)?;
            write(path, &report.page(&runner, &title, &notes)?)?;
            return show(&if self.json { serde_json::to_string(&report)? + "\n" } else { report.summary() }).map(drop);
        }
        let rows = runs::in_parallel(&runs, |run| match self.find {
            Some(goal) => goal.find(&runner, run, self.slo.share),
            None => runner.replay(run),
        })?;
        show(&match self.find {
            _ if self.json => serde_json::to_string(&Results { results: &rows })? + "\n",
            Some(goal) => table::render_limits(&rows, goal, self.slo.share, trace.load_unit()),
            None => table::render(&rows, trace.load_unit()),
        })?;
        self.chart.iter().try_for_each(|path| write(path, &chart::render(&rows, Row::label, &title, trace.load_unit())))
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
                let when_late = self.slo.when_late;
                runs.extend(splits.iter().map(|&prefill_pods| Run { policy, pods, prefill_pods, load, when_late }));
            }
        }
        Ok(runs)
    }
}

fn write(path: &Path, text: &str) -> anyhow::Result<()> {
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
