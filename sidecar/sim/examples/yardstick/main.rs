//! Measures the default policy against its targets, on public traces.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod ablation;
mod caches;
mod comparison;
mod engines;
mod goodput;
mod large;
mod overload;
mod pairs;

use std::{fs, path::PathBuf, process::ExitCode, sync::OnceLock, time::Duration};

use serde::{Serialize, de::DeserializeOwned};
use usher_picker::Policy;
use usher_sim::{Trace, trace::Reading};

const USAGE: &str = "\
usage: yardstick TRACES_DIR [ROW]... [--seeds N] [--cache DIR] [--verbose]

TRACES_DIR   holds mooncake_conversation_trace.jsonl, azure2023_conv.csv and the folder agents
ROW          runs only the rows whose name or group (engines, goodput, main, other, robust, flow, replicas, events, pairs)
               starts with this. The rows ablation and large run only if they are named
--seeds N    averages over this many seeds (3)
--cache DIR  keeps the other policies' results, and reuses them: empty it when they or the simulator change
--verbose    shows every policy's figures, and time to first token by prompt size";

const PODS: usize = 8;
const CHAT: &str = "mooncake_conversation_trace.jsonl";
const REAL_PAUSES: &str = "agents with their real pauses";
const AZURE: &str = "azure2023_conv.csv";

struct Options {
    traces: PathBuf,
    rows: Vec<String>,
    seeds: u64,
    cache: Option<PathBuf>,
    verbose: bool,
    opened: [(&'static str, OnceLock<Trace>); 6],
}

impl Options {
    fn parse(mut args: impl Iterator<Item = String>) -> Option<Self> {
        let traces = args.next().filter(|first| !first.starts_with('-'))?.into();
        let opened =
            [CHAT, AZURE, "agents", REAL_PAUSES, "shared-prefix", "multi-turn"].map(|it| (it, OnceLock::new()));
        let mut options = Self { traces, rows: vec![], seeds: 3, cache: None, verbose: false, opened };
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

    fn trace(&self, name: &str) -> &Trace {
        let (_, opened) = self.opened.iter().find(|(own, _)| *own == name).unwrap();
        opened.get_or_init(|| {
            let (path, reading) = match name {
                REAL_PAUSES => (self.traces.join("agents"), Reading { max_pause: Duration::MAX, ..Reading::default() }),
                "shared-prefix" | "multi-turn" => (name.into(), Reading::default()),
                _ => (self.traces.join(name), Reading::default()),
            };
            Trace::open(&path, &reading, |path| fs::File::open(path)).unwrap_or_else(|error| panic!("{error}")).0
        })
    }

    /// Only what does not depend on the default policy may be kept.
    fn cached<T: Serialize + DeserializeOwned>(&self, key: &str, compute: impl FnOnce() -> T) -> T {
        let Some(folder) = &self.cache else { return compute() };
        let file = folder.join(format!("{key}.json"));
        fs::read(&file).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_else(|| {
            let value = compute();
            fs::create_dir_all(folder).unwrap();
            fs::write(file, serde_json::to_vec(&value).unwrap()).unwrap();
            value
        })
    }

    /// The mean of each figure over the seeds.
    fn average<const N: usize>(&self, run: impl FnMut(u64) -> [f64; N]) -> [f64; N] {
        let runs: Vec<_> = (1..=self.seeds).map(run).collect();
        std::array::from_fn(|figure| runs.iter().map(|run| run[figure]).sum::<f64>() / runs.len() as f64)
    }
}

fn peers() -> impl Iterator<Item = Policy> {
    Policy::ALL.into_iter().filter(|&policy| policy != Policy::Usher)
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
    ablation::each_part(&options);
    engines::against_peers(&options);
    goodput::past_capacity(&options);
    comparison::against_peers(&options);
    overload::priority(&options);
    overload::priority_in_prefill(&options);
    overload::flood(&options);
    comparison::replicas(&options);
    caches::events(&options);
    pairs::disaggregation(&options);
    large::shortlist(&options);
    ExitCode::SUCCESS
}
