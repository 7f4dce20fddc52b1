use super::*;

fn job(id: u64, prompt_tokens: u32, output_tokens: u32) -> Job {
    Job { id, prompt: Content::new(prompt_tokens, 16, [], id), output_tokens }
}

/// Runs until idle, and gives what happened with its time in milliseconds.
fn drain(engine: &mut Engine) -> Vec<(f64, Progress)> {
    let (mut now, mut log) = (0.0, vec![]);
    while let Some(step) = engine.begin_step() {
        now += step.as_secs_f64() * 1e3;
        engine.end_step(|progress| log.push(((now * 100.0).round() / 100.0, progress)));
    }
    log
}

#[test]
fn a_lone_request_takes_the_time_of_the_formula() {
    let mut engine = Engine::new(Hardware::default(), Limits::default());
    assert!(engine.submit(job(1, 10_000, 3)));
    // Two steps of 7 ms, 250 ms for the tokens and 50 ms for attention; then 7.605 ms a token.
    let expected = [(314.0, Progress::FirstToken { id: 1, cached_tokens: 0 }), (329.21, Progress::Finished { id: 1 })];
    assert_eq!(drain(&mut engine), expected);
}

#[test]
fn speeds_scale_their_own_part_of_a_step() {
    let mut engine =
        Engine::new(Hardware { prefill_speed: 2.0, decode_speed: 0.5, ..Hardware::default() }, Limits::default());
    assert!(engine.submit(job(1, 10_000, 1)));
    assert_eq!(drain(&mut engine)[0].0, 150.0 + 28.0);
}

#[test]
fn a_repeated_prompt_computes_only_its_last_token() {
    let mut engine = Engine::new(Hardware::default(), Limits::default());
    assert!(engine.submit(job(1, 10_000, 1)));
    drain(&mut engine);
    assert!(engine.submit(job(1, 10_000, 1)));
    assert_eq!(drain(&mut engine)[0], (7.03, Progress::FirstToken { id: 1, cached_tokens: 9_999 }));
}

#[test]
fn a_request_waits_for_room_and_holds_up_those_behind_it() {
    let mut engine = Engine::new(Hardware { kv_tokens: 1000, ..Hardware::default() }, Limits::default());
    for job in [job(1, 500, 100), job(2, 500, 100), job(3, 10, 1)] {
        assert!(engine.submit(job));
    }
    engine.begin_step();
    assert_eq!((engine.running(), engine.waiting(), engine.kv_usage()), (1, 2, 0.6));
    engine.end_step(|_| ());
    assert_eq!(drain(&mut engine)[0].1, Progress::Finished { id: 1 });
    assert!(!engine.submit(job(4, 1000, 1)));
}

#[test]
fn a_batch_is_bounded() {
    let mut engine = Engine::new(Hardware::default(), Limits::default());
    (0..300).for_each(|id| assert!(engine.submit(job(id, 10, 10))));
    engine.begin_step();
    assert_eq!((engine.running(), engine.waiting()), (256, 44));
}

#[test]
fn aborting_in_any_phase_leaves_nothing_behind() {
    let mut engine = Engine::new(Hardware::default(), Limits::default());
    for job in [job(1, 100, 100), job(2, 50_000, 100), job(3, 100, 100)] {
        assert!(engine.submit(job));
    }
    for _ in 0..3 {
        engine.begin_step();
        engine.end_step(|_| ());
    }
    assert_eq!((engine.decoding().count(), engine.running(), engine.waiting()), (1, 2, 1));
    (1..=3).for_each(|id| engine.abort(id));
    assert_eq!((engine.begin_step(), engine.kv_usage(), engine.decoding_context), (None, 0.0, 0));
}
