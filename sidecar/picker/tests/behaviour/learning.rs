use std::time::Duration;

use usher_picker::*;

use crate::rig::*;

fn exchange(rig: &mut Rig, request: Request, first_byte: Duration, ending: Ending, usage: Usage) {
    let id = rig.send(request);
    rig.wait(first_byte);
    rig.tell(Event::FirstByte { id, after: Some(first_byte) });
    rig.tell(Event::End {
        id,
        outcome: Outcome {
            ending,
            duration: Some(first_byte),
            estimated_output_tokens: 100,
            usage,
            ..Default::default()
        },
    });
}

/// Runs 2,000 new tokens through a pod, a number of times.
fn teach(rig: &mut Rig, pod: usize, times: usize, first_byte: Duration, streamed: bool, ending: Ending) {
    for _ in 0..times {
        let request = Request { streamed, ..only_on(pod, rig.unrelated(8_000)) };
        exchange(rig, request, first_byte, ending, Usage::default());
    }
}

fn speed(rig: &Rig, pod: usize) -> Option<f64> {
    rig.views()[pod].prefill_tokens_per_second
}

#[test]
fn each_pods_speed_is_learnt_and_the_faster_gets_more() {
    let mut rig = Rig::new(2);
    for _ in 0..60 {
        teach(&mut rig, 0, 1, ms(100), true, Ending::Served);
        teach(&mut rig, 1, 1, ms(400), true, Ending::Served);
    }
    assert!((18_000.0..28_000.0).contains(&speed(&rig, 0).unwrap()), "{:?}", speed(&rig, 0));
    assert!((4_500.0..7_000.0).contains(&speed(&rig, 1).unwrap()), "{:?}", speed(&rig, 1));
    rig.send_unrelated(50, 800);
    assert!(rig.in_flight()[0] > 2 * rig.in_flight()[1], "{:?}", rig.in_flight());
}

#[test]
fn a_cpu_is_learnt_too_and_one_stall_is_not() {
    let mut rig = Rig::new(1);
    teach(&mut rig, 0, 80, ms(13_300), true, Ending::Served);
    assert!((130.0..400.0).contains(&speed(&rig, 0).unwrap()), "{:?}", speed(&rig, 0));

    let mut rig = Rig::new(1);
    teach(&mut rig, 0, 40, ms(100), true, Ending::Served);
    let before = speed(&rig, 0).unwrap();
    teach(&mut rig, 0, 1, 600 * SECOND, true, Ending::Served);
    assert!(speed(&rig, 0).unwrap() > 0.95 * before);
}

#[test]
fn errors_and_long_unstreamed_responses_teach_no_speed() {
    let mut rig = Rig::new(1);
    teach(&mut rig, 0, 10, ms(1), true, Ending::Rejected);
    teach(&mut rig, 0, 10, ms(1), true, Ending::Failed);
    teach(&mut rig, 0, 10, 20 * SECOND, false, Ending::Served);
    assert_eq!(speed(&rig, 0), None);
}

#[test]
fn pods_that_answer_at_once_soon_hold_nothing_back() {
    for streamed in [false, true] {
        let mut rig = Rig::new(1);
        teach(&mut rig, 0, 20, ms(1), streamed, Ending::Served);
        let ids = rig.send_unrelated(8, 32_000);
        assert!(ids.iter().all(|&id| !rig.is_waiting(id)), "{:?}", speed(&rig, 0));
    }
}

#[test]
fn the_first_token_of_an_unstreamed_response_is_reckoned_by_the_clock() {
    let mut rig = Rig::new(1).proven();
    rig.send(Request { streamed: false, ..chat(&[(1, 80_000)]) });
    let next = rig.send(chat(&[(2, 8_000)]));
    rig.wait(2 * SECOND);
    assert!((ms(250)..ms(700)).contains(&rig.routes[&next].waited));
}

#[test]
fn bytes_per_token_are_learnt_from_usage() {
    let mut rig = Rig::new(1);
    for _ in 0..30 {
        let request = rig.unrelated(9_000);
        exchange(&mut rig, request, ms(80), Ending::Served, Usage { prompt_tokens: Some(3_000), ..Usage::default() });
    }
    assert!((9_900..=10_000).contains(&rig.picker.explain(&chat(&[(1, 30_000)]), rig.now).prompt_tokens));
}

#[test]
fn a_reported_miss_takes_all_that_is_older_out_of_the_index() {
    for reports_hits in [true, false] {
        let mut rig = Rig::new(1);
        let mut turn = |user, cached| {
            let usage = Usage { prompt_tokens: Some(2_000), cached_tokens: Some(cached), output_tokens: None };
            exchange(&mut rig, chat(&[(user, 8_000)]), ms(50), Ending::Served, usage);
        };
        [1, 2, 3].into_iter().for_each(|user| turn(user, 0));
        turn(3, if reports_hits { 1_984 } else { 0 });
        turn(2, 0);
        let kept = [1, 2, 3].map(|user| rig.cached_on(0, &chat(&[(user, 8_000)])) > 0);
        assert_eq!(kept, [!reports_hits, true, true]);
    }
}

#[test]
fn the_engines_view_keeps_even_a_short_delay_out_of_its_prefill_speed() {
    let mut rig = Rig::new(1);
    // A delay of 25 ms, and then a prefill with a step and a half at a quarter of the reference's speed.
    for (tokens, prefill) in [(1_000, 144), (2_000, 250), (4_000, 474)].repeat(10) {
        let request = rig.unrelated(4 * tokens);
        exchange(&mut rig, request, ms(25 + prefill), Ending::Served, Usage::default());
    }
    let engine = rig.picker.snapshot(rig.now).endpoints.into_iter().next().unwrap().engine;
    assert!((0.24..0.26).contains(&engine.prefill_speed.unwrap()), "{engine:?}");
    assert!((20..30).contains(&engine.delay_ms), "{engine:?}");
}
