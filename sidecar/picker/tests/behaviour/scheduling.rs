use std::collections::BTreeSet;

use usher_picker::*;

use crate::rig::*;

#[test]
fn a_burst_is_spread_evenly_though_metrics_are_frozen() {
    for bytes in [0, 40, 4_000, 40_000] {
        let mut rig = Rig::new(4);
        (0..4).for_each(|pod| rig.show(pod, page(0, 0, 0.0)));
        rig.send_unrelated(100, bytes);
        rig.wait(30 * SECOND);
        assert!(rig.in_flight().iter().all(|count| (24..=26).contains(count)), "{bytes}: {:?}", rig.in_flight());
    }
}

#[test]
fn all_pods_share_a_hot_prefix() {
    // The longer the prefix, the more load it takes to pay for another copy of it.
    for (bytes, fair) in [(2_000, 40..=60), (24_000, 40..=60), (200_000, 10..=70)] {
        let mut rig = Rig::new(4);
        for user in 1..=200 {
            rig.send(chat(&[(0, bytes), (user, 100)]));
        }
        rig.wait(30 * SECOND);
        assert!(rig.in_flight().iter().all(|count| fair.contains(count)), "{bytes}: {:?}", rig.in_flight());
    }
}

#[test]
fn a_few_chats_with_one_system_prompt_use_every_pod_and_keep_to_it() {
    for (chats, system_bytes, own_bytes) in [(20, 800, 200), (40, 90_000, 4_000)] {
        for gap in [ms(0), ms(20), SECOND] {
            let mut rig = Rig::new(4);
            let opening = |user| [(0, system_bytes), (user, own_bytes)];
            let start = |user| {
                rig.answer_all();
                rig.wait(gap);
                rig.send(chat(&opening(user)))
            };
            let ids: Vec<_> = (1..=chats).map(start).collect();
            rig.wait(30 * SECOND);
            rig.answer_all();
            assert!(rig.in_flight().iter().all(|&count| count >= 3), "{chats}, {gap:?}: {:?}", rig.in_flight());

            for first_turns_are_open in [true, false] {
                for (user, &id) in (1..).zip(&ids) {
                    let next_turn = chat(&[&opening(user)[..], &[(100, 50)]].concat());
                    assert_eq!(rig.serve(next_turn), rig.pod_of(id), "{chats}, {gap:?}, {first_turns_are_open}");
                }
                ids.iter().filter(|_| first_turns_are_open).for_each(|&id| rig.end(id, Ending::Served));
            }
        }
    }
}

#[test]
fn a_turn_returns_to_its_pod_for_fifty_bytes_of_its_own() {
    for system_bytes in [0, 200, 80_000] {
        let mut rig = Rig::new(4);
        for pod in 0..4 {
            rig.serve(only_on(pod, chat(&[(0, system_bytes)])));
        }
        let homes: Vec<_> = (1..=20).map(|user| rig.serve(chat(&[(0, system_bytes), (user, 50)]))).collect();
        assert!(homes.iter().collect::<BTreeSet<_>>().len() > 2, "{homes:?}");
        for (user, home) in (1..).zip(homes) {
            assert_eq!(rig.serve(chat(&[(0, system_bytes), (user, 50), (100, 300), (101, 2_000)])), home);
        }
    }
}

#[test]
fn a_new_pod_gets_work_soon_but_not_the_whole_burst() {
    let mut rig = Rig::new(3);
    rig.send_unrelated(60, 800);
    rig.wait(SECOND);
    rig.answer_all();
    rig.set_pool(0..4);
    rig.send_unrelated(20, 800);
    assert!((10..=16).contains(&rig.in_flight()[3]), "{:?}", rig.in_flight());

    rig.answer_all();
    for _ in 0..40 {
        rig.send_unrelated(1, 800);
        rig.wait(ms(10));
        rig.answer_all();
    }
    assert!(rig.in_flight()[3] >= 29, "{:?}", rig.in_flight());
}

#[test]
fn a_pod_whose_metrics_hang_does_not_look_idle() {
    let mut rig = Rig::new(4);
    (0..4).for_each(|pod| rig.show(pod, page(30, 0, 0.4)));
    rig.hang_metrics(3);
    rig.wait(3 * SECOND);
    assert_eq!(rig.views()[3].running, None);
    rig.send_unrelated(40, 800);
    assert_eq!(rig.in_flight(), [10; 4]);
}

#[test]
fn routing_goes_on_from_the_ledger_when_all_metrics_hang() {
    let mut rig = Rig::new(4);
    (0..4).for_each(|pod| rig.show(pod, page(10 * pod as u32, 5, 1.0)));
    (0..4).for_each(|pod| rig.hang_metrics(pod));
    rig.wait(3 * SECOND);
    rig.send_unrelated(40, 800);
    assert_eq!(rig.in_flight(), [10; 4]);
    assert_eq!(rig.picker.queue(rig.now).saturation, None);
}

#[test]
fn a_long_prompt_goes_where_there_is_cache_room_not_where_requests_are_fewest() {
    for ours in [false, true] {
        let mut rig = Rig::new(2);
        for pod in [0, 0, 0, 1, 1, 1, 1, 1, 1].into_iter().filter(|_| ours) {
            let request = rig.unrelated(100);
            rig.send(only_on(pod, request));
        }
        rig.show(0, page(3, 0, 0.95));
        rig.show(1, page(6, 0, 0.2));
        assert_eq!(rig.serve(chat(&[(1, 160_000)])), 1);
    }
}

#[test]
fn load_that_others_send_is_counted_and_our_own_only_once() {
    let mut rig = Rig::new(2);
    for _ in 0..10 {
        let request = rig.unrelated(100);
        rig.send(only_on(0, request));
    }
    let running = |count| Metrics { running: Some(count), waiting: Some(0), ..Metrics::default() };
    rig.show(0, running(10));
    rig.show(1, running(16));
    rig.wait(SECOND);
    rig.answer_all();
    let ids = rig.send_unrelated(3, 0);
    assert!(ids.iter().all(|&id| rig.pod_of(id) == 0));
}

#[test]
fn replicas_that_share_nothing_agree_on_equal_pods() {
    let homes = |seed, turns: usize| {
        let mut rig = Rig::seeded(Config::default(), 0, seed);
        rig.set_pool((0..8).map(|pod| (pod + seed as usize) % 8));
        (1..=50).map(|user| rig.serve(chat(&[(user, 900), (0, 700), (0, 300)][..turns]))).collect::<Vec<_>>()
    };
    assert_eq!(homes(1, 1), homes(2, 3));
    assert_eq!(homes(1, 1).into_iter().collect::<BTreeSet<_>>().len(), 8);
}

#[test]
fn a_new_conversation_evicts_stale_prefixes_rather_than_live_ones() {
    let mut rig = Rig::new(2);
    (0..2).for_each(|pod| rig.show(pod, Metrics { kv_tokens: Some(20_000), ..Metrics::default() }));
    for pod in 0..2 {
        rig.wait(600 * SECOND);
        for user in (0..10).cycle().take(40) {
            rig.serve(only_on(pod, chat(&[(10 * pod as u64 + user, 8_000)])));
            rig.wait(SECOND);
        }
    }
    assert!((100..108).all(|user| rig.serve(chat(&[(user, 8_000)])) == 0));
}

#[test]
fn a_subset_is_binding_and_a_ceiling_is_not() {
    let mut rig = Rig::new(3);
    let mut any_port = address(2);
    any_port.set_port(0);
    assert_eq!(rig.eligible(&Request { subset: Some(vec![address(0), any_port]), ..Request::default() }), [0, 2]);
    let outside = rig.send(only_on(7, Request::default()));
    assert_eq!(rig.refusals[&outside].reason, RefusalReason::NoEndpoints);

    rig.tell(Event::Avoid(vec![address(0), address(1)]));
    assert_eq!(rig.eligible(&Request::default()), [2]);
    assert_eq!(rig.eligible(&only_on(0, Request::default())), [0]);
}

#[test]
fn a_pick_carries_its_reason_and_explaining_changes_nothing() {
    for policy in Policy::ALL {
        let mut rig = Rig::with(Config { policy, ..Config::default() }, 20);
        rig.send_unrelated(30, 400);
        let request = chat(&[(1, 400)]);
        let explanation = rig.picker.explain(&request, rig.now);
        assert_eq!((explanation.candidates.len(), explanation.prompt_tokens), (20, 100));
        let id = rig.send(request);
        let kept = &rig.routes[&id].candidates;
        assert_eq!(kept[..], explanation.candidates[..CANDIDATES_KEPT], "{policy}");
        assert!(kept.is_sorted_by(|a, b| a.cost <= b.cost));
        assert!(kept.iter().all(|one| one.cost == one.terms.iter().map(|term| term.1).sum::<f64>()));
    }
}

#[test]
fn a_turn_that_overtakes_the_report_of_the_last_one_stays_on_its_pod() {
    let mut rig = Rig::new(2);
    let last = rig.send(chat(&[(1, 16_000)]));
    let next = rig.send(chat(&[(1, 16_000), (2, 4_000)]));
    assert_eq!(rig.pod_of(next), rig.pod_of(last));
}

#[test]
fn a_large_pool_is_filled_evenly_and_every_chat_returns_to_its_pod() {
    let mut rig = Rig::new(200);
    let opening = |user| [(0, 2_000), (user, 8_000)];
    let start = |user| {
        let id = rig.send(chat(&opening(user)));
        rig.tell(Event::FirstByte { id, after: None });
        id
    };
    let ids: Vec<_> = (1..=600).map(start).collect();
    assert!(rig.in_flight().iter().all(|count| (2..=4).contains(count)), "{:?}", rig.in_flight());
    for (user, id) in (1..).zip(ids) {
        rig.end(id, Ending::Served);
        assert_eq!(rig.serve(chat(&[&opening(user)[..], &[(1000, 50)]].concat())), rig.pod_of(id));
    }
}

#[test]
fn the_one_pod_of_a_large_pool_that_has_room_is_found() {
    let mut rig = Rig::new(200);
    for waiting in [20, 21, 20, 21] {
        (0..200).for_each(|pod| rig.show(pod, if pod == 77 { page(0, 0, 0.0) } else { page(8, waiting, 0.99) }));
        rig.wait(ms(500));
    }
    for _ in 0..20 {
        let request = rig.unrelated(4_000);
        assert_eq!(rig.serve(request), 77);
    }
}
