//! A short search for harm. `examples/harm.rs` runs a full one, with tighter ceilings than so few scenarios can show.

use usher_sim::harm::{Contest, Harm, Search};

#[test]
fn few_scenarios_are_harmed() {
    let search = Search::run(1..201, Contest::USUAL);
    let harmed: Vec<_> = search.harmed.iter().map(|(seed, _)| seed).collect();
    assert!(
        search.share(Harm::Some) <= 0.04 && search.share(Harm::Severe) <= 0.02 && search.mean_ratio <= 0.82,
        "{search}; see one of {harmed:?} with: cargo run --release -p usher-sim --example harm -- SEED"
    );
}

#[test]
fn chance_alone_is_not_taken_for_harm() {
    let search = Search::run(1..101, Contest::CONTROL);
    assert!(search.suspects > 0 && search.harmed.len() <= 1, "{search}");
}
