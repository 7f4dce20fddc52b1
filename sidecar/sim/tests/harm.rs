//! A few hundred generated scenarios, each under usher and under Envoy's least request. `examples/harm.rs` runs more.

use std::collections::BTreeSet;

use usher_sim::harm::{Scenario, USUAL_RATIO};

/// The scenarios in which usher is known to break a limit. docs/measurements/harm.md has their kinds.
const EXCEPTIONS: &[u64] = &[5, 7, 24, 28, 47, 72, 84, 115, 145, 163, 164, 179, 232, 235, 253, 267, 284];

fn check(seeds: std::ops::RangeInclusive<u64>) {
    let trials: Vec<_> = seeds.clone().map(|seed| (seed, Scenario::draw(seed).run())).collect();
    let harmed: BTreeSet<_> = trials.iter().filter(|(_, trial)| trial.harm() > 1.0).map(|(seed, _)| *seed).collect();
    let known: BTreeSet<_> = EXCEPTIONS.iter().copied().filter(|seed| seeds.contains(seed)).collect();
    assert_eq!(harmed, known, "see one with: cargo run --release -p usher-sim --example harm -- SEED");
    let behind = trials.iter().filter(|(_, trial)| trial.ratio() > USUAL_RATIO).count();
    assert!(behind <= trials.len() / 8, "usher is behind in {behind} of {} scenarios", trials.len());
}

#[test]
fn the_first_scenarios_do_no_new_harm() {
    check(1..=150);
}

#[test]
fn the_next_scenarios_do_no_new_harm() {
    check(151..=300);
}
