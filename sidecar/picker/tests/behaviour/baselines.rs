use usher_picker::*;

use crate::rig::*;

/// Two pods, of which the first has 10,000 tokens of text 1 cached.
fn pool(policy: Policy) -> Rig {
    let mut rig = Rig::with(Config { policy, ..Config::default() }, 2);
    rig.serve(only_on(0, chat(&[(1, 40_000)])));
    rig
}

fn load(rig: &mut Rig, pod: usize, count: usize, bytes: u32) {
    for _ in 0..count {
        let request = rig.unrelated(bytes);
        rig.send(only_on(pod, request));
    }
}

/// The best pod for the cached text followed by so many new bytes.
fn best(rig: &Rig, new_bytes: u32) -> usize {
    number(rig.picker.explain(&chat(&[(1, 40_000), (2, new_bytes)]), rig.now).candidates[0].address)
}

#[test]
fn policies_are_known_by_name() {
    assert!(Policy::ALL.into_iter().all(|policy| policy.to_string().parse() == Ok(policy)));
    assert_eq!(
        "fast".parse::<Policy>().unwrap_err().to_string(),
        "there is no policy \"fast\"; the policies are usher, round-robin, least-request, epp, llm-d, sglang, lmetric, dynamo"
    );
}

#[test]
fn no_peer_holds_a_request() {
    for policy in Policy::ALL.into_iter().filter(|&policy| policy != Policy::Usher) {
        let mut rig = pool(policy);
        (0..2).for_each(|pod| rig.show(pod, page(8, 8, 1.0)));
        rig.send_unrelated(50, 100_000);
        assert_eq!(rig.picker.in_flight(), 50, "{policy}");
    }
}

#[test]
fn round_robin_takes_turns_and_least_request_evens_out() {
    let mut rig = Rig::with(Config { policy: Policy::RoundRobin, ..Config::default() }, 3);
    assert_eq!([(); 5].map(|()| rig.serve(chat(&[(1, 4_000)]))), [0, 1, 2, 0, 1]);
    let mut rig = pool(Policy::LeastRequest);
    load(&mut rig, 0, 1, 10);
    assert_eq!(best(&rig, 0), 1);
}

#[test]
fn epp_weighs_prefix_three_to_two_against_queue_and_kv_usage() {
    let mut rig = pool(Policy::Epp);
    rig.show(1, page(0, 0, 0.0));
    rig.show(0, page(0, 9, 0.49));
    assert_eq!(best(&rig, 0), 0);
    rig.show(0, page(0, 9, 0.51));
    assert_eq!(best(&rig, 0), 1);
}

#[test]
fn llm_d_sticks_from_four_fifths_until_eighteen_seconds_behind() {
    let mut rig = pool(Policy::LlmD);
    load(&mut rig, 0, 1, 4 * 286_000);
    assert_eq!([best(&rig, 9_900), best(&rig, 10_100)], [0, 1]);
    load(&mut rig, 0, 1, 4 * 1_000);
    assert_eq!(best(&rig, 0), 1);
}

#[test]
fn sglang_follows_a_match_of_three_tenths_until_out_of_balance() {
    let mut rig = pool(Policy::Sglang);
    load(&mut rig, 0, 64, 10);
    assert_eq!([best(&rig, 93_000), best(&rig, 94_000)], [0, 1]);
    load(&mut rig, 0, 1, 10);
    assert_eq!(best(&rig, 0), 1);
}

#[test]
fn lmetric_multiplies_tokens_by_requests_and_dynamo_adds_tokens() {
    let costs = |policy| {
        let mut rig = pool(policy);
        load(&mut rig, 0, 2, 4_000);
        let candidates = rig.picker.explain(&chat(&[(1, 40_000), (2, 2_000)]), rig.now).candidates;
        candidates.iter().map(|candidate| candidate.cost).collect::<Vec<_>>()
    };
    assert_eq!(costs(Policy::Lmetric), [(2_000.0 + 500.0) * 3.0, 10_500.0]);
    assert_eq!(costs(Policy::Dynamo), [2_000.0 + 500.0 + 2_000.0 + 2.0 * 256.0 + 10_500.0, 2.0 * 10_500.0]);
}
