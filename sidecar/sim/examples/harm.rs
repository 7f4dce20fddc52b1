//! Searches for scenarios in which usher does worse than Envoy's least request, and prints the worst.

use std::{num::NonZero, process::ExitCode, thread};

use usher_sim::harm::{MAX_EXTRA_FAILURES, MAX_RATIO, Scenario, Trial, USUAL_RATIO};

const USAGE: &str = "\
usage: harm FIRST_SEED [COUNT [SHOWN]]

Runs COUNT scenarios (1), lists those in which usher is behind, and shrinks the worst SHOWN of them (3).";

const COMMAND: &str = "cargo run --release -p usher-sim --example harm --";
const PERCENTILES: [usize; 7] = [1, 10, 25, 50, 75, 90, 99];

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|arg| arg.parse()).collect();
    let (first, count, shown) = match numbers.as_deref() {
        Ok(&[first]) => (first, 1, 1),
        Ok(&[first, count @ (1..)]) => (first, count, 3),
        Ok(&[first, count @ (1..), shown]) => (first, count, shown),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::FAILURE;
        }
    };
    let mut trials = run(first, count);
    trials.sort_by(|a, b| b.1.harm().total_cmp(&a.1.harm()));
    for (seed, trial) in trials.iter().filter(|(_, trial)| trial.ratio() > USUAL_RATIO || trial.harm() > 1.0) {
        println!("seed {seed}: {trial}");
    }
    for (seed, trial) in trials.iter().take(shown as usize) {
        let scenario = Scenario::draw(*seed);
        let (shrunk, shrunk_trial) = scenario.shrink();
        println!("\n{COMMAND} {seed}\n{scenario}\n{trial}\nshrunk:\n{shrunk}\n{shrunk_trial}");
    }

    let trials: Vec<_> = trials.into_iter().map(|(_, trial)| trial).collect();
    println!("\n{count} simulated scenarios, at percentiles {PERCENTILES:?} and at worst");
    distribution("ratio of mean times", &trials, Trial::ratio);
    distribution("the same, of served requests", &trials, Trial::served_ratio);
    distribution("extra failures, in percent", &trials, |trial| 100.0 * trial.extra_failures());
    let over = |figure: fn(&Trial) -> f64, limit| trials.iter().filter(|trial| figure(trial) > limit).count();
    let (slower, much_slower) = (over(Trial::ratio, USUAL_RATIO), over(Trial::ratio, MAX_RATIO));
    let failing = over(Trial::extra_failures, MAX_EXTRA_FAILURES);
    println!("ratio over {USUAL_RATIO}: {slower}; over {MAX_RATIO}: {much_slower}; too many failures: {failing}");
    if much_slower + failing == 0 && slower * 100 <= trials.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run(first: u64, count: u64) -> Vec<(u64, Trial)> {
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let share = |thread| {
        let seeds = (first..first.saturating_add(count)).skip(thread).step_by(threads);
        seeds.map(|seed| (seed, Scenario::draw(seed).run())).collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|thread| scope.spawn(move || share(thread))).collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

fn distribution(name: &str, trials: &[Trial], figure: impl Fn(&Trial) -> f64) {
    let mut figures: Vec<_> = trials.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    print!("{name:<30}");
    for percentile in PERCENTILES.into_iter().chain([100]) {
        print!(" {:8.3}", figures[(figures.len() * percentile).div_ceil(100) - 1]);
    }
    println!();
}
