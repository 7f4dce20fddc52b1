//! Searches for scenarios in which usher does worse than Envoy's least request, or explains one.

use std::process::ExitCode;

use usher_sim::harm::{Contest, Scenario, Search};

const USAGE: &str = "\
usage: harm FIRST_SEED COUNT   runs COUNT scenarios, and fails if too many are harmed
       harm SEED               shows one scenario, and the simplest that does the same harm";

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|arg| arg.parse()).collect();
    match numbers.as_deref() {
        Ok(&[seed]) => explain(seed),
        Ok(&[first, count @ (1..)]) => search(first, count),
        _ => {
            eprintln!("{USAGE}");
            ExitCode::FAILURE
        }
    }
}

fn explain(seed: u64) -> ExitCode {
    let scenario = Scenario::draw(seed);
    println!("{scenario}\n{}", scenario.judge(Contest::USUAL));
    let (shrunk, trial) = scenario.shrink(Contest::USUAL);
    println!("\nshrunk:\n{shrunk}\n{trial}");
    ExitCode::SUCCESS
}

fn search(first: u64, count: u64) -> ExitCode {
    let run = |name, contest| {
        let search = Search::run(first..first.saturating_add(count), contest);
        println!("{name}: {search}");
        search
    };
    let usual = run("usher against least request", Contest::USUAL);
    usual.harmed.iter().for_each(|(seed, trial)| println!("  seed {seed}: {trial}"));
    let with_targets = run("usher with targets against least request", Contest::WITH_TARGETS);
    run("usher against least request with outlier detection", Contest::CAREFUL);
    run("least request against itself", Contest::CONTROL);
    if usual.passes() && with_targets.passes() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
