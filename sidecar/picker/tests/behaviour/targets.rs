use std::time::Duration;

use usher_picker::*;

use crate::rig::*;

/// A prompt of this size takes the assumed engine about 6 s.
const HUGE: u32 = 400_000;

fn timely(rig: &mut Rig, bytes: u32, when_late: WhenLate) -> Request {
    Request { slo: Some(Slo::default()), when_late, streamed: true, ..rig.unrelated(bytes) }
}

fn send(rig: &mut Rig, bytes: u32, when_late: WhenLate) -> RequestId {
    let request = timely(rig, bytes, when_late);
    rig.send(request)
}

/// One pod, which is computing a long prompt.
fn blocked() -> (Rig, RequestId) {
    let mut rig = Rig::new(1);
    let long = send(&mut rig, HUGE, WhenLate::Wait);
    (rig, long)
}

/// A few requests miss their targets, and the pod is left with one response that has just begun.
fn pressed() -> Rig {
    let (mut rig, long) = blocked();
    (0..3).for_each(|_| _ = send(&mut rig, 4000, WhenLate::Refuse));
    rig.wait(ms(10));
    rig.tell(Event::FirstByte { id: long, after: Some(ms(10)) });
    rig
}

fn has_overflowed(rig: &Rig, id: RequestId) -> bool {
    rig.notices.contains(&Effect::Overflow { id })
}

#[test]
fn a_request_that_cannot_be_on_time_follows_its_objective_at_once() {
    let (mut rig, _) = blocked();
    let [refused, waiting, stranded] =
        [WhenLate::Refuse, WhenLate::Wait, WhenLate::Overflow].map(|it| send(&mut rig, 4000, it));
    let request = Request { may_overflow: true, ..timely(&mut rig, 4000, WhenLate::Overflow) };
    let overflowed = rig.send(request);
    let Refusal { reason, retry_after } = rig.refusals[&refused];
    assert_eq!((reason, retry_after.as_secs()), (RefusalReason::Late, 6));
    assert!(has_overflowed(&rig, overflowed) && rig.is_waiting(waiting) && rig.is_waiting(stranded));
    rig.wait(8 * SECOND);
    assert_eq!([waiting, stranded].map(|id| rig.pod_of(id)), [0, 0]);
}

#[test]
fn a_request_leaves_its_cache_for_a_pod_where_it_is_on_time() {
    let mut rig = Rig::new(2);
    let home = rig.serve(chat(&[(1, 40_000)]));
    let request = rig.unrelated(HUGE);
    rig.send(only_on(home, request));
    let id =
        rig.send(Request { slo: Some(Slo::default()), when_late: WhenLate::Refuse, ..chat(&[(1, 40_000), (2, 2000)]) });
    assert_eq!(rig.pod_of(id), 1 - home);
}

#[test]
fn an_idle_pod_takes_even_a_request_that_is_believed_to_be_late() {
    let mut rig = Rig::new(1);
    let request = Request {
        slo: Some(Slo { ttft: ms(1), ttft_per_1k: Duration::ZERO, tpot: ms(1) }),
        ..timely(&mut rig, HUGE, WhenLate::Refuse)
    };
    let id = rig.send(request);
    assert_eq!(rig.pod_of(id), 0);
}

#[test]
fn targets_that_nothing_could_meet_do_not_leave_the_pool_idle() {
    let mut rig = Rig::new(2);
    let slo = Some(Slo { ttft: ms(1), ttft_per_1k: Duration::ZERO, tpot: ms(1) });
    for _ in 0..100 {
        let request = Request { slo, ..timely(&mut rig, 2000, WhenLate::Wait) };
        rig.send(request);
        rig.wait(ms(30));
        rig.answer_all();
    }
    assert_eq!(rig.picker.queue(rig.now).requests, 0);
}

#[test]
fn in_a_pressed_pool_a_long_prefill_waits_until_running_responses_can_bear_it() {
    let mut rig = pressed();
    let long = send(&mut rig, 160_000, WhenLate::Refuse);
    assert!(rig.is_waiting(long));
    rig.wait(SECOND);
    assert!((ms(100)..ms(500)).contains(&rig.routes[&long].waited), "{:?}", rig.routes[&long].waited);
}

#[test]
fn a_calm_pool_trusts_responses_to_catch_up_unless_they_must_end_soon() {
    for (max_output_tokens, waits) in [(None, false), (Some(8), true)] {
        let mut rig = Rig::new(1);
        let request = Request { max_output_tokens, ..timely(&mut rig, 400, WhenLate::Wait) };
        let id = rig.send(request);
        rig.tell(Event::FirstByte { id, after: Some(ms(10)) });
        let long = send(&mut rig, 160_000, WhenLate::Refuse);
        assert_eq!(rig.is_waiting(long), waits);
    }
}

#[test]
fn batch_work_and_retries_stay_out_of_a_pressed_pool_until_its_misses_end() {
    let mut rig = pressed();
    let request = Request { priority: -1, ..rig.unrelated(60_000) };
    let batch = rig.send(request);
    let request = Request { is_late: true, ..timely(&mut rig, 2000, WhenLate::Refuse) };
    let retry = rig.send(request.clone());
    let chat = send(&mut rig, 2000, WhenLate::Refuse);
    assert!(rig.is_waiting(batch) && rig.routes.contains_key(&chat));
    rig.wait(rig.refusals[&retry].retry_after + ms(500));
    let again = rig.send(request);
    rig.wait(ms(300));
    assert!(rig.routes.contains_key(&batch) && rig.routes.contains_key(&again));
}

#[test]
fn a_conversation_that_is_under_way_goes_before_a_new_one_that_costs_as_much() {
    let mut rig = Rig::new(1);
    rig.show(0, Metrics { kv_tokens: Some(500_000), ..page(0, 0, 0.0) });
    rig.wait(SECOND);
    rig.serve(chat(&[(1, 40_000)]));
    send(&mut rig, 120_000, WhenLate::Wait);
    let new = send(&mut rig, 30_000, WhenLate::Wait);
    let next = rig.send(Request { slo: Some(Slo::default()), ..chat(&[(1, 40_000), (2, 30_000)]) });
    assert!(rig.is_waiting(new));
    rig.wait(3 * SECOND);
    assert_eq!(rig.order[2..], [next, new]);
}

#[test]
fn a_request_waits_no_longer_than_its_own_limit() {
    let (mut rig, _) = blocked();
    let request = Request { max_wait: Some(2 * SECOND), ..timely(&mut rig, 40_000, WhenLate::Wait) };
    let id = rig.send(request);
    rig.wait(2 * SECOND);
    assert_eq!(rig.refusals[&id].reason, RefusalReason::QueueTimeout);
}

#[test]
fn a_batch_job_does_not_flood_a_pool_that_has_seen_nothing_else() {
    let mut rig = Rig::new(2);
    for _ in 0..80 {
        let request = Request { priority: -1, ..rig.unrelated(35_000) };
        rig.send(request);
    }
    assert_eq!(rig.in_flight(), [1, 1]);
}

#[test]
fn a_failing_pool_whose_requests_overflow_still_gets_one_now_and_then() {
    let mut rig = Rig::new(1);
    let send = |rig: &mut Rig| {
        let request = Request { may_overflow: true, ..rig.unrelated(400) };
        rig.send(request)
    };
    for _ in 0..3 {
        let id = send(&mut rig);
        rig.end(id, Ending::Unreachable);
    }
    let id = send(&mut rig);
    assert!(has_overflowed(&rig, id));
    rig.wait(5 * SECOND);
    let probe = send(&mut rig);
    rig.end(probe, Ending::Served);
    let id = send(&mut rig);
    assert_eq!(rig.pod_of(id), 0);
}

#[test]
fn the_pods_that_are_needed_follow_the_traffic_and_not_what_is_served() {
    let needed = |per_second: u32| {
        let mut rig = Rig::new(1);
        for _ in 0..100 * per_second {
            let request = Request { max_output_tokens: Some(1), ..timely(&mut rig, 32_000, WhenLate::Refuse) };
            rig.send(request);
            rig.wait(SECOND / per_second);
        }
        rig.picker.snapshot(rig.now).needed[0].1
    };
    // Each prompt takes 0.18 s.
    assert_eq!([2, 20].map(|rate| (needed(rate) * 2.0).round() / 2.0), [0.5, 5.5]);
}

#[test]
fn a_request_that_waits_for_an_engine_to_wake_is_late_when_its_time_is_up() {
    let mut rig = Rig::new(1);
    rig.show(0, Metrics { asleep: true, ..page(0, 0, 0.0) });
    rig.wait(SECOND);
    let [refused, waiting] = [WhenLate::Refuse, WhenLate::Wait].map(|it| send(&mut rig, 400, it));
    rig.wait(ms(900));
    assert!(rig.is_waiting(refused));
    rig.wait(ms(200));
    assert!(rig.refusals[&refused].reason == RefusalReason::Late && rig.is_waiting(waiting));
}
