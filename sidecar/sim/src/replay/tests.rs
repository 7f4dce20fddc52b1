use std::time::Duration;

use usher_picker::Policy;

use super::*;
use crate::{
    Content, Summary, Trace, Turn,
    engine::{Hardware, Profile},
    quantile,
};

fn chats(setup: &Setup) -> Summary {
    let workload = Workload::new(&Trace::MultiTurn, 40.0, setup.servers.len(), setup.seed);
    Summary::of(&replay(&workload, setup).samples, &Default::default())
}

fn turn(prompt_tokens: u32) -> Turn {
    Turn { pause: Duration::from_secs(1), prompt: Content::new(prompt_tokens, 512, [], 0), output_tokens: 3 }
}

#[test]
fn latency_is_the_engines_plus_the_round_trip() {
    let mut setup = Setup::new(Policy::Usher, 1, 1);
    setup.servers[0].hardware.jitter = 0.0;
    let samples = replay(&Workload::arrivals([turn(8192)]), &setup).samples;
    let response = samples[0].response().unwrap();
    assert_eq!([response.first_token, response.end].map(|time| time.as_millis()), [201, 214]);
}

#[test]
fn a_prompt_beyond_the_cache_is_counted_and_the_run_goes_on() {
    let mut setup = Setup::new(Policy::Usher, 1, 1);
    setup.servers[0].hardware = Hardware { kv_tokens: 5000, ..Hardware::default() };
    let summary =
        Summary::of(&replay(&Workload::arrivals([turn(10_000), turn(100)]), &setup).samples, &Default::default());
    assert_eq!((summary.requests, summary.too_long, summary.slo_ratio), (2, 1, 0.5));
}

#[test]
fn every_policy_serves_every_request_and_a_seed_repeats_its_run() {
    for policy in Policy::ALL {
        let setup = Setup { non_streamed: 0.5, usage: false, ..Setup::new(policy, 4, 7) };
        let summary = chats(&setup);
        assert_eq!((summary.requests, summary.refused), (1200, 0), "{policy}");
        assert_eq!(summary, chats(&setup), "{policy}");
    }
}

#[test]
fn the_default_policy_finds_caches_that_least_request_misses() {
    let [usher, blind] = [Policy::Usher, Policy::LeastRequest].map(|policy| chats(&Setup::new(policy, 4, 1)));
    assert!(usher.hit_ratio > 0.8 && blind.hit_ratio < 0.7, "{usher:?} {blind:?}");
    assert!(usher.ttft_mean_ms < 0.7 * blind.ttft_mean_ms, "{usher:?} {blind:?}");
}

#[test]
fn three_replicas_with_a_store_route_like_one() {
    let one = chats(&Setup::new(Policy::Usher, 4, 1));
    let three = chats(&Setup { replicas: 3, ..Setup::new(Policy::Usher, 4, 1) });
    assert!(three.hit_ratio >= 0.95 * one.hit_ratio && three.e2e_mean_ms <= 1.1 * one.e2e_mean_ms, "{one:?} {three:?}");
}

#[test]
fn without_a_store_a_replica_knows_only_its_own_picks() {
    let run = |shared_store| chats(&Setup { replicas: 3, shared_store, ..Setup::new(Policy::Lmetric, 4, 1) });
    assert!(run(false).hit_ratio < 0.9 * run(true).hit_ratio);
}

#[test]
fn a_model_is_served_alike_whether_or_not_another_is_overloaded() {
    let mut setup = Setup::new(Policy::Usher, 5, 1);
    setup.servers[4].model = 1;
    let mut workload = Workload::new(&Trace::MultiTurn, 40.0, 4, 1);
    let own = workload.clients.len();
    let mean_end = |workload: &Workload| {
        let Replay { mut samples, turns, .. } = replay(workload, &setup);
        let mut clients = turns.iter();
        samples.retain(|_| clients.next().is_some_and(|&(client, _)| client < own));
        Summary::of(&samples, &Default::default()).e2e_mean_ms
    };
    let alone = mean_end(&workload);
    let flood = |number| {
        let turn = Turn { prompt: Content::new(30_000, 512, [], number), ..turn(0) };
        crate::Client { turns: vec![turn], model: 1, priority: -1, tenant: 0 }
    };
    workload.clients.extend((0..100).map(flood));
    assert!((mean_end(&workload) / alone - 1.0).abs() < 0.02);
}

#[test]
fn first_tokens_are_predicted_on_every_profile_after_a_minute() {
    for profile in Profile::shipped() {
        let setup = Setup { servers: vec![Hardware::from(profile).into(); 4], ..Setup::new(Policy::Usher, 0, 1) };
        let errors = replay(&Workload::new(&Trace::MultiTurn, 40.0, 4, 1), &setup).errors;
        let warm = errors.iter().filter(|(at, _)| at.as_secs() >= 60);
        let mut errors: Vec<_> = warm.map(|(_, error)| error.first_token.abs()).collect();
        let [median, p90] = [0.5, 0.9].map(|share| quantile(&mut errors, share));
        assert!(median <= 0.15 && p90 <= 0.4, "{}: {median} and {p90}", profile.name);
    }
}

#[test]
fn outlier_detection_spares_the_requests_of_a_pod_that_fails_them_all() {
    let kind = ChangeKind::Break(crate::Fault::Status { status: 500, share: 1.0 });
    let changes = vec![Change { at: Duration::ZERO, pod: 0, kind }];
    let [plain, careful] = [Balancer::LeastRequest, Balancer::OutlierDetection].map(|balancer| {
        chats(&Setup { balancer, changes: changes.clone(), ..Setup::new(Policy::Usher, 4, 1) }).refused
    });
    assert!(plain > 300 && (5..50).contains(&careful), "{plain} and {careful}");
}
