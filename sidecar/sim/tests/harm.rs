//! A few hundred generated scenarios, each under usher and under Envoy's least request. `examples/harm.rs` runs more.

use usher_sim::harm::{Scenario, USUAL_RATIO};

/// `ceiling` is how many scenarios may break a limit. Lower it when fewer do.
fn check(seeds: std::ops::RangeInclusive<u64>, ceiling: usize) {
    let trials: Vec<_> = seeds.map(|seed| (seed, Scenario::draw(seed).run())).collect();
    let harmed: Vec<_> = trials.iter().filter(|(_, trial)| trial.harm() > 1.0).map(|(seed, _)| *seed).collect();
    assert!(
        harmed.len() <= ceiling,
        "see one of {harmed:?} with: cargo run --release -p usher-sim --example harm -- SEED"
    );
    let behind = trials.iter().filter(|(_, trial)| trial.ratio() > USUAL_RATIO).count();
    assert!(behind <= trials.len() / 8, "usher is behind in {behind} of {} scenarios", trials.len());
}

#[test]
fn the_first_scenarios_do_no_new_harm() {
    check(1..=150, 9);
}

#[test]
fn the_next_scenarios_do_no_new_harm() {
    check(151..=300, 8);
}
