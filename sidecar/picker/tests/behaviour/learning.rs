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

/// Serves requests of many sizes, one at a time, on an engine whose first and later tokens take so many milliseconds.
fn serve_varied(rig: &mut Rig, streamed: bool, first: impl Fn(f64) -> f64, later: f64) {
    for (tokens, output) in [(500, 200), (8_000, 20), (2_000, 50), (4_000, 300)].repeat(10) {
        let request = Request { streamed, ..rig.unrelated(4 * tokens) };
        let first = Duration::from_secs_f64(first(tokens.into()) / 1e3);
        let whole = first + Duration::from_secs_f64(later / 1e3) * (output - 1);
        let id = rig.send(request);
        rig.wait(whole);
        rig.tell(Event::FirstByte { id, after: Some(if streamed { first } else { whole }) });
        let usage = Usage { output_tokens: Some(output), ..Usage::default() };
        rig.tell(Event::End { id, outcome: Outcome { duration: Some(whole), usage, ..Ending::Served.into() } });
    }
}

#[test]
fn first_and_later_tokens_are_predicted_on_any_engine_with_or_without_streams() {
    // A delay, the time for a token of the prompt, and for one of the response.
    for (delay, prefill, later) in [(0.0, 0.005, 2.0), (25.0, 0.1, 30.0), (2_000.0, 0.02, 7.0), (0.0, 7.0, 100.0)] {
        for streamed in [true, false] {
            let mut rig = Rig::new(1);
            let first = |tokens: f64| delay + prefill * tokens + later;
            serve_varied(&mut rig, streamed, first, later);
            let request = rig.unrelated(4 * 3_000);
            let id = rig.send(request);
            let pace = rig.routes[&id].pace.unwrap();
            for (predicted, real) in [(pace.first_token, first(3_000.0)), (pace.per_token, later)] {
                let ratio = predicted.as_secs_f64() * 1e3 / real;
                assert!((0.85..1.15).contains(&ratio), "{delay}, {prefill}, {later}, {streamed}: {pace:?}");
            }
        }
    }
}

#[test]
fn prompts_that_were_cached_before_the_pickers_time_teach_no_speed() {
    let mut rig = Rig::new(1);
    for (bytes, first_token) in [(40_000, 60), (6_000, 90)].repeat(20) {
        let request = rig.unrelated(bytes);
        rig.stream(request, ms(first_token));
        assert!(speed(&rig, 0).is_none_or(|speed| speed < 100_000.0), "{:?}", speed(&rig, 0));
    }
    assert!(speed(&rig, 0).is_some());
}

#[test]
fn one_stall_teaches_no_speed() {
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
fn the_engines_view_keeps_a_delay_out_of_its_prefill_speed() {
    let mut rig = Rig::new(1);
    serve_varied(&mut rig, true, |tokens| 100.0 + 0.085 * tokens + 14.0, 14.0);
    let engine = rig.views()[0].engine;
    assert!((0.23..0.27).contains(&engine.prefill_speed.unwrap()), "{engine:?}");
    assert!((0.45..0.52).contains(&engine.decode_speed.unwrap()), "{engine:?}");
    assert!((85..115).contains(&engine.delay_ms), "{engine:?}");
}
