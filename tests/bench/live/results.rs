//! The results, a line of JSON for each run, and the table over them.

use std::{fs, io::Write as _, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{routers, workloads};

/// Times are the model's, in milliseconds.
#[derive(Debug, Serialize, Deserialize)]
pub struct Run {
    pub workload: String,
    pub router: String,
    pub seed: u64,
    pub requests: usize,
    pub failed: usize,
    pub failed_open: u64,
    pub e2e_mean: f64,
    pub ttft_mean: f64,
    pub ttft_p99: f64,
    pub hit_ratio: f64,
    /// How many of the machine's cores were busy, and how late the client's timers were in real milliseconds.
    pub cores: f64,
    pub timer_lag: f64,
}

pub struct Results {
    file: PathBuf,
    runs: Vec<Run>,
}

impl Results {
    /// The runs in the file count as done, so that a benchmark that was stopped can go on.
    pub fn open(file: PathBuf) -> Self {
        let text = fs::read_to_string(&file).unwrap_or_default();
        Self { runs: text.lines().map(|line| serde_json::from_str(line).unwrap()).collect(), file }
    }

    pub fn has(&self, workload: &str, router: &str, seed: u64) -> bool {
        self.runs.iter().any(|run| run.workload == workload && run.router == router && run.seed == seed)
    }

    pub fn add(&mut self, run: Run) {
        let line = serde_json::to_string(&run).unwrap();
        eprintln!("{line}");
        writeln!(fs::File::options().create(true).append(true).open(&self.file).unwrap(), "{line}").unwrap();
        self.runs.push(run);
    }

    /// Means over the seeds.
    pub fn print(&self) {
        println!(
            "| Workload | Router | Seeds | End-to-end, ms | TTFT, ms | p99 TTFT, ms | Hit ratio | Failed | Cores |"
        );
        println!("|---|---|---|---|---|---|---|---|---|");
        for workload in workloads::NAMES {
            let of = |router: &str| {
                Vec::from_iter(self.runs.iter().filter(|run| run.workload == workload && run.router == router))
            };
            let mean = |runs: &[&Run], figure: fn(&Run) -> f64| {
                runs.iter().map(|run| figure(run)).sum::<f64>() / runs.len() as f64
            };
            let figures: [fn(&Run) -> f64; 3] = [|run| run.e2e_mean, |run| run.ttft_mean, |run| run.ttft_p99];
            for (router, runs) in
                routers::NAMES.map(|router| (router, of(router))).into_iter().filter(|(_, runs)| !runs.is_empty())
            {
                let times = figures.map(|figure| format!("{:.0}", mean(&runs, figure))).join(" | ");
                let (hits, cores) = (mean(&runs, |run| run.hit_ratio), mean(&runs, |run| run.cores));
                let failed: usize = runs.iter().map(|run| run.failed).sum();
                println!("| {workload} | {router} | {} | {times} | {hits:.2} | {failed} | {cores:.2} |", runs.len());
            }
            let best_peer =
                |figure| routers::NAMES[1..].iter().map(|peer| mean(&of(peer), figure)).fold(f64::NAN, f64::min);
            let ratios = figures.map(|figure| format!("{:.2}", mean(&of(routers::USHER), figure) / best_peer(figure)));
            println!("| {workload} | usher against the best other | | {} | | | |", ratios.join(" | "));
        }
    }
}
