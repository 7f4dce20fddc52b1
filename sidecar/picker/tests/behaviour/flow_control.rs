use std::time::Duration;

use usher_picker::*;

use crate::rig::*;

/// One pod with two slots, both taken, and a third request waiting in the engine.
fn saturated(queue: QueueLimits) -> Rig {
    let mut rig = Rig::with(Config { queue, ..Config::default() }, 1);
    rig.send_unrelated(3, 100);
    rig.wait(ms(100));
    rig.limit(0, 2);
    rig.wait(SECOND);
    rig
}

fn send(rig: &mut Rig, priority: i32, tenant: u64, bytes: u32) -> RequestId {
    let request = rig.unrelated(bytes);
    rig.send(Request { priority, tenant, ..request })
}

/// Ends the oldest requests one by one, and returns those that were let in.
fn turn_over(rig: &mut Rig, count: usize) -> Vec<RequestId> {
    let before = rig.order.len();
    for _ in 0..count {
        rig.end(rig.order[rig.order.len() - rig.picker.in_flight()], Ending::Served);
        rig.wait(ms(300));
    }
    rig.order[before..].to_vec()
}

#[test]
fn a_short_prompt_passes_a_long_one_that_waits_for_a_busy_pod() {
    let mut rig = Rig::new(1).proven();
    let [first, long, short] = [100_000, 100_000, 10_000].map(|bytes| rig.send_unrelated(1, bytes)[0]);
    assert_eq!((rig.picker.queue(rig.now).requests, rig.picker.queue(rig.now).bytes), (2, 110_000));
    assert!(rig.picker.explain(&chat(&[(1, 10_000)]), rig.now).would_wait);
    rig.wait(5 * SECOND);
    assert_eq!(rig.order, [first, short, long]);
}

#[test]
fn a_waiter_takes_whichever_pod_is_free_first() {
    for freed in 0..2 {
        let mut rig = Rig::new(2).proven();
        let ids = rig.send_unrelated(3, 100_000);
        rig.wait(ms(100));
        rig.tell(Event::FirstByte { id: ids[freed], after: Some(ms(100)) });
        assert_eq!(rig.pod_of(ids[2]), rig.pod_of(ids[freed]));
    }
}

#[test]
fn late_binding_has_a_cap_and_an_off_switch() {
    for cap in [Duration::ZERO, 2 * SECOND] {
        let mut rig = Rig::with(Config { late_binding: cap, ..Config::default() }, 2).proven();
        rig.send_unrelated(200, 100_000);
        rig.wait(cap);
        assert_eq!(rig.routes.len(), 200);
        assert_eq!(rig.routes.values().map(|pick| pick.waited).max(), Some(cap));
    }
}

#[test]
fn small_requests_never_wait_for_pods_that_do_not_show_saturation() {
    let mut rig = Rig::new(2).proven();
    rig.show(0, page(0, 0, 0.0));
    for _ in 0..10 {
        rig.send_unrelated(500, 200);
        assert_eq!(rig.picker.queue(rig.now).requests, 0);
        rig.wait(ms(500));
    }
}

#[test]
fn an_idle_pod_is_never_saturated_whatever_its_metrics_say() {
    let mut rig = Rig::new(1).proven();
    rig.show(0, page(8, 50, 1.0));
    rig.wait(2 * SECOND);
    rig.serve(chat(&[(1, 100_000)]));
}

#[test]
fn a_full_kv_cache_holds_requests_until_there_is_room() {
    let mut rig = Rig::new(1);
    let large = rig.send_unrelated(1, 1_960_000)[0];
    rig.answer_all();
    rig.show(0, page(1, 0, 0.99));
    let id = send(&mut rig, 0, 0, 100_000);
    rig.wait(60 * SECOND);
    let view = rig.picker.queue(rig.now);
    assert_eq!((view.requests, view.longest_wait, view.saturation), (1, 60 * SECOND, Some(0.99)));
    rig.end(large, Ending::Served);
    assert_eq!(rig.pod_of(id), 0);
}

#[test]
fn the_queue_empties_when_metrics_are_lost_or_calm_down() {
    for lost in [true, false] {
        let mut rig = saturated(QueueLimits::default());
        rig.send_unrelated(100, 100);
        assert_eq!(rig.picker.queue(rig.now).requests, 100);
        if lost {
            rig.hang_metrics(0)
        } else {
            rig.show(0, page(0, 0, 0.0))
        }
        rig.wait(3 * SECOND);
        assert_eq!(rig.in_flight(), [103]);
    }
}

#[test]
fn higher_priorities_go_first() {
    let mut rig = saturated(QueueLimits::default());
    let [low, usual, high] = [-1, 0, 5].map(|priority| send(&mut rig, priority, 0, 100));
    assert_eq!(turn_over(&mut rig, 3), [high, usual, low]);
}

#[test]
fn lower_priorities_leave_room_while_a_higher_one_is_about() {
    let mut rig = Rig::new(1);
    send(&mut rig, 1, 0, 1_840_000);
    rig.answer_all();
    rig.show(0, page(1, 0, 0.93));
    let [low, high] = [0, 1].map(|priority| send(&mut rig, priority, 0, 100));
    assert!(rig.is_waiting(low) && !rig.is_waiting(high));
    rig.wait(61 * SECOND);
    assert!(!rig.is_waiting(low));
}

#[test]
fn lower_priorities_leave_slots_free_once_the_engines_limit_has_shown() {
    let mut rig = Rig::new(1);
    rig.send_unrelated(44, 100);
    rig.show(0, page(40, 1, 0.1));
    turn_over(&mut rig, 6);
    rig.show(0, page(38, 0, 0.1));
    rig.wait(5 * SECOND);
    let [high, low] = [1, 0].map(|priority| send(&mut rig, priority, 0, 100));
    assert!(!rig.is_waiting(high) && rig.is_waiting(low));
    assert_eq!([turn_over(&mut rig, 3), turn_over(&mut rig, 1)], [vec![], vec![low]]);
}

#[test]
fn a_lower_priority_is_not_batched_with_the_end_of_a_higher_ones_prefill() {
    for release in ["first token", "client leaves", "overdue"] {
        let mut rig = Rig::new(1).proven();
        let first = send(&mut rig, 0, 0, 16_000);
        let [low, high] = [0, 1].map(|priority| send(&mut rig, priority, 0, 16_000));
        rig.wait(ms(100));
        rig.tell(Event::FirstByte { id: first, after: None });
        // By the clock the second prefill is done too, but the engine has not said so.
        rig.wait(ms(150));
        assert!(!rig.is_waiting(high) && rig.is_waiting(low));
        match release {
            "first token" => rig.tell(Event::FirstByte { id: high, after: Some(ms(190)) }),
            "client leaves" => rig.end(high, Ending::Abandoned),
            _ => rig.wait(ms(200)),
        }
        assert!(!rig.is_waiting(low), "{release}");
    }
}

#[test]
fn a_higher_priority_takes_the_earliest_first_token_while_lower_ones_wait() {
    for (priority, expected) in [(0, None), (1, Some(0))] {
        let mut rig = Rig::new(2).proven();
        for _ in 0..20 {
            let request = rig.unrelated(16_000);
            rig.send(only_on(0, request));
        }
        rig.wait(10 * SECOND);
        rig.answer_all();
        // Pod 0 decodes many responses, and pod 1 has one prefill under way and another waiting.
        for user in 1..=2 {
            rig.send(only_on(1, chat(&[(user, 24_000)])));
        }
        let id = send(&mut rig, priority, 0, 16_000);
        assert_eq!((!rig.is_waiting(id)).then(|| rig.pod_of(id)), expected);
    }
}

#[test]
fn requests_that_only_await_their_prefill_do_not_pass_for_a_full_engine() {
    let mut rig = Rig::new(1).proven();
    rig.send_unrelated(1, 400_000);
    rig.send_unrelated(3, 100);
    rig.show(0, page(1, 3, 0.2));
    rig.wait(3 * SECOND);
    rig.serve(chat(&[(1, 100)]));
}

#[test]
fn tenants_get_equal_tokens_however_many_and_large_their_requests_are() {
    let mut rig = saturated(QueueLimits::default());
    let sized = |rig: &mut Rig, tenant, bytes| {
        let request = rig.unrelated(bytes);
        rig.send(Request { tenant, max_output_tokens: Some(0), ..request })
    };
    let flood: Vec<_> = (0..2_000).map(|_| sized(&mut rig, 1, 900)).collect();
    let modest: Vec<_> = (0..200).map(|_| sized(&mut rig, 2, 300)).collect();
    let served = turn_over(&mut rig, 120);
    let counts = [flood, modest].map(|ids| served.iter().filter(|id| ids.contains(id)).count());
    assert!(counts[0].abs_diff(30) <= 1 && counts[1].abs_diff(90) <= 1, "{counts:?}");
}

#[test]
fn a_low_priority_gets_a_small_share_however_many_higher_ones_wait() {
    let mut rig = saturated(QueueLimits::default());
    let ids: Vec<_> = (0..310).map(|at| send(&mut rig, if at < 10 { -1 } else { 0 }, 0, 100)).collect();
    assert_eq!(turn_over(&mut rig, 130).iter().filter(|id| ids[..10].contains(id)).count(), 4);
}

#[test]
fn a_negative_priority_is_shed_long_before_others_time_out() {
    let mut rig = saturated(QueueLimits { max_wait: 300 * SECOND, ..QueueLimits::default() });
    let [sheddable, usual] = [-1, 0].map(|priority| send(&mut rig, priority, 0, 100));
    rig.wait(30 * SECOND);
    assert_eq!(rig.refusals[&sheddable], Refusal { reason: RefusalReason::Shed, retry_after: 15 * SECOND });
    rig.wait(269 * SECOND);
    assert!(rig.is_waiting(usual));
    rig.wait(SECOND);
    assert_eq!(rig.refusals[&usual].reason, RefusalReason::QueueTimeout);
}

#[test]
fn a_request_that_has_waited_accepts_a_longer_queue_in_the_engine_unless_tenants_compete() {
    for (other_tenant, in_engine) in [(0, 6..16), (1, 3..5)] {
        let mut rig = saturated(QueueLimits::default());
        (0..50).for_each(|at| _ = send(&mut rig, 0, if at == 0 { other_tenant } else { 0 }, 100));
        rig.wait(5 * SECOND);
        assert_eq!(rig.in_flight(), [3], "nothing has ended");
        turn_over(&mut rig, 5);
        assert!(in_engine.contains(&rig.in_flight()[0]), "{:?}", rig.in_flight());
    }
}

#[test]
fn a_long_queue_does_not_empty_into_a_new_pod_that_has_yet_to_show_its_limit() {
    let mut rig = saturated(QueueLimits::default());
    rig.send_unrelated(100, 100);
    rig.wait(40 * SECOND);
    rig.set_pool(0..2);
    rig.wait(ms(100));
    assert!((2..10).contains(&rig.in_flight()[1]), "{:?}", rig.in_flight());
}

#[test]
fn a_long_prompt_lets_the_one_before_it_have_its_first_token_while_responses_are_written() {
    for has_responses in [false, true] {
        let mut rig = Rig::new(1).proven();
        rig.send_unrelated(has_responses.into(), 100);
        rig.answer_all();
        let [first, second] = [6_000, 32_000].map(|bytes| send(&mut rig, 0, 0, bytes));
        assert_eq!(rig.is_waiting(second), has_responses);
        rig.tell(Event::FirstByte { id: first, after: None });
        assert!(!rig.is_waiting(second));
    }
}

#[test]
fn a_full_queue_drops_the_lowest_priority_and_then_the_greediest_tenant() {
    let mut rig = saturated(QueueLimits { max_requests: 3, ..QueueLimits::default() });
    let ids = [(-1, 0), (0, 1), (0, 1), (0, 1), (0, 1), (0, 2), (1, 1)]
        .map(|(priority, tenant)| send(&mut rig, priority, tenant, 100));
    let reasons = ids.map(|id| rig.refusals.get(&id).map(|refusal| refusal.reason.code()));
    assert_eq!(reasons, [Some("shed"), None, Some("shed"), Some("queue_full"), Some("queue_full"), None, None]);
}

#[test]
fn the_queue_is_bounded_in_bytes_and_a_client_that_leaves_frees_its_place() {
    let mut rig = saturated(QueueLimits { max_bytes: 1_000, ..QueueLimits::default() });
    let [first, second, oversized] = [600, 600, 2_000].map(|bytes| send(&mut rig, 0, 0, bytes));
    assert!(rig.is_waiting(first) && rig.refusals.keys().eq([&second, &oversized]));
    rig.end(first, Ending::Abandoned);
    let third = send(&mut rig, 0, 0, 600);
    assert_eq!(turn_over(&mut rig, 2), [third]);
}

#[test]
fn a_full_queue_refuses_nothing_while_the_pool_is_only_busy() {
    let queue = QueueLimits { max_requests: 2, ..QueueLimits::default() };
    let mut rig = Rig::with(Config { queue, ..Config::default() }, 1).proven();
    rig.send_unrelated(10, 100_000);
    assert_eq!((rig.routes.len(), rig.refusals.len()), (8, 0));
}

#[test]
fn a_long_queue_for_one_pod_does_not_hold_up_another() {
    let mut rig = saturated(QueueLimits::default());
    rig.set_pool(0..2);
    for _ in 0..500 {
        rig.send(only_on(0, Request::default()));
    }
    let ids = [1, 2, 3].map(|user| rig.send(only_on(1, chat(&[(user, 40_000)]))));
    rig.wait(SECOND);
    assert!(ids.iter().all(|&id| rig.pod_of(id) == 1));
}

#[test]
fn an_empty_pool_refuses_at_once_or_waits_for_a_pod_if_told_to() {
    for policy in Policy::ALL {
        let mut rig = Rig::with(Config { policy, ..Config::default() }, 0);
        let id = rig.send(Request::default());
        assert_eq!(rig.refusals[&id], Refusal { reason: RefusalReason::NoEndpoints, retry_after: SECOND });

        let queue = QueueLimits { empty_pool_wait: 60 * SECOND, ..QueueLimits::default() };
        let mut rig = Rig::with(Config { policy, queue, ..Config::default() }, 0);
        let early = rig.send(Request::default());
        rig.wait(30 * SECOND);
        rig.send_unrelated(100, 100);
        rig.wait(30 * SECOND);
        assert_eq!(rig.refusals[&early].reason, RefusalReason::NoEndpoints);
        rig.set_pool(0..2);
        assert_eq!(rig.in_flight().iter().sum::<u32>(), 100);
    }
}

#[test]
fn over_the_byte_bound_the_tenant_with_the_most_bytes_loses_its_largest() {
    let mut rig = saturated(QueueLimits { max_bytes: 10_000, ..QueueLimits::default() });
    let [large, _] = [6_000, 1_000].map(|bytes| send(&mut rig, 0, 1, bytes));
    for _ in 0..31 {
        send(&mut rig, 0, 2, 100);
    }
    assert!(rig.refusals.keys().eq([&large]));
}

#[test]
fn a_declared_length_counts_for_no_more_than_envoy_would_hold() {
    let mut rig = saturated(QueueLimits::default());
    let honest = send(&mut rig, 0, 0, 100_000);
    rig.send(Request { body_bytes: (1 << 30) - 1, priority: 1, ..Request::default() });
    assert!(rig.is_waiting(honest));
}

#[test]
fn impatient_clients_turn_the_order_of_their_own_tenant_alone() {
    let mut rig = Rig::new(1);
    rig.send_unrelated(3, 400);
    rig.limit(0, 2);
    rig.wait(2 * SECOND);
    let send = |rig: &mut Rig, tenant| {
        rig.wait(ms(100));
        let request = Request { tenant, ..rig.unrelated(400) };
        rig.send(request)
    };
    let leavers = [(); 4].map(|()| send(&mut rig, 1));
    rig.wait(20 * SECOND);
    leavers.into_iter().for_each(|id| rig.end(id, Ending::Abandoned));

    let ids = [1, 1, 2, 2].map(|tenant| send(&mut rig, tenant));
    while let Some(&open) = ids
        .iter()
        .any(|&id| rig.is_waiting(id))
        .then(|| rig.order.get(rig.order.len() - rig.picker.in_flight()))
        .flatten()
    {
        rig.end(open, Ending::Served);
    }
    let place = ids.map(|id| rig.order.iter().position(|&other| other == id).unwrap());
    assert_eq!([place[0] > place[1], place[2] > place[3]], [true, false], "{place:?}");
}

#[test]
fn a_pod_that_begins_to_fail_at_once_does_not_take_the_queue_with_it() {
    let mut rig = saturated(QueueLimits::default());
    rig.send_unrelated(100, 100);
    let fail_for = |rig: &mut Rig, seconds| {
        for _ in 0..10 * seconds {
            rig.wait(ms(100));
            rig.order.clone().into_iter().for_each(|id| rig.end(id, Ending::Failed));
        }
        rig.picker.queue(rig.now).requests
    };
    let left = fail_for(&mut rig, 10);
    assert!((80..95).contains(&left), "{left}");
    assert_eq!(fail_for(&mut rig, 55), 0);
}
