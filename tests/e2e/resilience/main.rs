//! Overload, replicas and faults, through a real Envoy.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod chaos;
mod flow_control;
mod overflow;
mod replicas;
mod targets;

/// Each fault once. `cargo bench --workspace --bench endurance -- chaos` is the long form.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_request_is_harmed_but_by_its_own_pod() {
    let longest_fault = std::time::Duration::from_secs(2);
    println!("{}", chaos::run(chaos::Plan { seed: 1, rounds: 1, requests: 2000, longest_fault }).await);
}
