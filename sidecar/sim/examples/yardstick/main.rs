//! Measures the default policy against its targets, on public traces.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod caches;
mod comparison;
mod overload;
mod pairs;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use usher_sim::{Trace, trace::Reading};

const USAGE: &str = "\
usage: yardstick TRACES_DIR [ROW]... [--seeds N] [--cache DIR] [--verbose]

TRACES_DIR   holds mooncake_conversation_trace.jsonl, azure2023_conv.csv and the folder agents
ROW          runs only the rows whose name or group (main, other, robust, flow, replicas, events, pairs) starts with this
--seeds N    averages over this many seeds (3)
--cache DIR  keeps the other policies' results, and reuses them: empty it when they or the simulator change
--verbose    shows every policy's figures, and time to first token by prompt size";

const PODS: usize = 8;
const CHAT: &str = "mooncake_conversation_trace.jsonl";
/// After a trace's name: its pauses may last 300 s.
const LONG_PAUSES: &str = " with long pauses";
const AZURE: &str = "azure2023_conv.csv";

struct Options {
    traces: PathBuf,
    rows: Vec<String>,
    seeds: u64,
    cache: Option<PathBuf>,
    verbose: bool,
}

impl Options {
    fn parse(mut args: impl Iterator<Item = String>) -> Option<Self> {
        let traces = args.next().filter(|first| !first.starts_with('-'))?.into();
        let mut options = Self { traces, rows: vec![], seeds: 3, cache: None, verbose: false };
        while let Some(arg) = args.next() {
            match arg.as_str() {
                "--seeds" => options.seeds = args.next()?.parse().ok().filter(|&seeds| seeds > 0)?,
                "--cache" => options.cache = Some(args.next()?.into()),
                "--verbose" => options.verbose = true,
                flag if flag.starts_with('-') => return None,
                _ => options.rows.push(arg),
            }
        }
        Some(options)
    }

    fn wants(&self, group: &str, name: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|row| group == row || name.starts_with(row))
    }

    fn trace(&self, name: &str) -> Trace {
        let read = |path: &Path| std::fs::read_to_string(path);
        let mut reading = Reading::default();
        let name = name.strip_suffix(LONG_PAUSES).inspect(|_| reading.max_pause *= 10).unwrap_or(name);
        let path = if ["shared-prefix", "multi-turn"].contains(&name) { name.into() } else { self.traces.join(name) };
        Trace::open(&path, &reading, read).unwrap_or_else(|error| panic!("{error}")).0
    }

    /// The mean of each figure over the seeds.
    fn average<const N: usize>(&self, run: impl FnMut(u64) -> [f64; N]) -> [f64; N] {
        let runs: Vec<_> = (1..=self.seeds).map(run).collect();
        std::array::from_fn(|figure| runs.iter().map(|run| run[figure]).sum::<f64>() / runs.len() as f64)
    }
}

/// Marks a figure that misses its target.
fn mark(met: bool) -> &'static str {
    if met { "    " } else { "MISS" }
}

fn main() -> ExitCode {
    let Some(options) = Options::parse(std::env::args().skip(1)) else {
        eprintln!("{USAGE}");
        return ExitCode::FAILURE;
    };
    comparison::against_peers(&options);
    overload::priority(&options);
    overload::priority_in_prefill(&options);
    overload::flood(&options);
    comparison::replicas(&options);
    caches::events(&options);
    pairs::disaggregation(&options);
    ExitCode::SUCCESS
}
