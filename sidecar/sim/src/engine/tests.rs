use super::*;
use crate::Content;

fn steady(hardware: Hardware) -> Engine {
    Engine::new(Hardware { jitter: 0.0, ..hardware }, Limits::default(), 0)
}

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
fn a_lone_request_takes_the_times_of_its_profile() {
    let mut engine = steady(Hardware::default());
    assert!(engine.submit(job(1, 8192 + 2048, 2)));
    // The cells for 8,192 tokens after none and for 2,048 after those. The step lies between two cells.
    let expected = [(256.14, Progress::FirstToken { id: 1, cached_tokens: 0 }), (262.66, Progress::Finished { id: 1 })];
    assert_eq!(drain(&mut engine), expected);
}

#[test]
fn speeds_scale_their_own_table() {
    let mut engine = steady(Hardware { prefill_speed: 2.0, decode_speed: 0.5, ..Hardware::default() });
    assert!(engine.submit(job(1, 512, 2)));
    assert_eq!(Vec::from_iter(drain(&mut engine).into_iter().map(|(ms, _)| ms)), [6.01, 18.37]);
}

#[test]
fn a_step_with_both_kinds_of_work_reads_the_weights_once() {
    let (prefill, decode) = (Batch { size: 2048, context: 0 }, Batch { size: 16, context: 16 * 8192 });
    assert!((Hardware::default().step_ms(prefill, decode) - (43.51 + 13.08 - 6.18)).abs() < 1e-9);
}

#[test]
fn a_batch_that_was_not_measured_is_priced_like_its_neighbours() {
    let [measured, estimated] = ["llama-8b-h100-measured", "llama-8b-h100"].map(|name| Profile::named(name).unwrap());
    for (requests, context) in [(48.0, 8192.0), (12.0, 32_768.0), (3.0, 131_072.0), (300.0, 1024.0)] {
        let ratio = measured.decode.at(requests, context) / estimated.decode.at(requests, context);
        assert!((0.9..1.1).contains(&ratio), "{requests} of {context}: {ratio}");
    }
}

#[test]
fn a_bad_profile_is_named_by_its_field() {
    let good = r#"{"kv_tokens": 9, "prefill": {"new_tokens": [1, 2], "cached_tokens": [0], "ms": [[3, 4]]},
        "decode": {"requests": [1], "context_tokens": [5, 6], "ms": [[7], [null]]}}"#;
    assert_eq!(Profile::parse("", good).unwrap().prefill.at(4.0, 100.0), 6.0);
    for (old, new, expected) in [
        ("[1, 2]", "[2, 1]", "prefill.new_tokens must be a list of rising"),
        ("[1, 2]", "[0, 2]", "prefill.new_tokens must begin above 0"),
        ("[[3, 4]]", "[[3]]", "prefill.ms must have a row for each of cached_tokens"),
        ("[[3, 4]]", "[[3, -4]]", "prefill.ms has -4"),
        ("[[7], [null]]", "[[null], [7]]", "decode.ms must have a time in its first row"),
        ("[5, 6]", "[5, true]", "line 2: invalid type: boolean `true`, expected u32 (decode.context_tokens[1]"),
        (": 9", ": 0", "kv_tokens must be above 0"),
    ] {
        let error = Profile::parse("", &good.replace(old, new)).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn jitter_spreads_the_steps_and_keeps_their_mean() {
    let mut engine = Engine::new(Hardware { jitter: 0.2, ..Hardware::default() }, Limits::default(), 1);
    assert!(engine.submit(job(1, 16, 1000)));
    let steps = std::iter::from_fn(|| engine.begin_step().inspect(|_| engine.end_step(|_| ())));
    let mut shares: Vec<_> = steps.skip(1).map(|step| step.as_secs_f64() / 6.18e-3).collect();
    for (share, expected) in [(0.0, 0.8), (0.5, 1.0), (1.0, 1.2)] {
        assert!((crate::quantile(&mut shares, share) - expected).abs() < 0.02, "{share}");
    }
}

#[test]
fn a_repeated_prompt_computes_only_its_last_token() {
    let mut engine = steady(Hardware::default());
    assert!(engine.submit(job(1, 8193, 1)));
    drain(&mut engine);
    assert!(engine.submit(job(1, 8193, 1)));
    assert_eq!(drain(&mut engine)[0], (6.89, Progress::FirstToken { id: 1, cached_tokens: 8192 }));
}

#[test]
fn when_output_fills_the_cache_the_latest_request_starts_again_and_loses_no_token() {
    let mut engine = steady(Hardware { kv_tokens: 1000, ..Hardware::default() });
    (1..=2).for_each(|id| assert!(engine.submit(job(id, 400, 300))));
    let (mut log, mut later_tokens) = (vec![], [0; 3]);
    while engine.begin_step().is_some() {
        assert!(engine.kv_usage() <= 1.0);
        engine.decoding().for_each(|id| later_tokens[id as usize] += 1);
        engine.end_step(|progress| log.push(progress));
    }
    let first = |id| Progress::FirstToken { id, cached_tokens: 0 };
    assert_eq!(log, [first(1), first(2), Progress::Finished { id: 1 }, Progress::Finished { id: 2 }]);
    let Totals { preemptions, generated_tokens, .. } = engine.totals();
    assert_eq!((preemptions, generated_tokens, later_tokens, engine.kv_usage()), (1, 600, [0, 299, 299], 0.0));
}

#[test]
fn a_request_waits_for_room_and_holds_up_those_behind_it() {
    let mut engine = steady(Hardware { kv_tokens: 1000, ..Hardware::default() });
    for job in [job(1, 500, 100), job(2, 500, 100), job(3, 10, 1)] {
        assert!(engine.submit(job));
    }
    engine.begin_step();
    assert_eq!((engine.running(), engine.waiting(), engine.kv_usage()), (1, 2, 0.501));
    engine.end_step(|_| ());
    assert_eq!(drain(&mut engine)[0].1, Progress::Finished { id: 1 });
    assert!(!engine.submit(job(4, 1000, 1)));
}

#[test]
fn a_batch_is_bounded() {
    let mut engine = steady(Hardware::default());
    (0..300).for_each(|id| assert!(engine.submit(job(id, 10, 10))));
    engine.begin_step();
    assert_eq!((engine.running(), engine.waiting()), (256, 44));
}

#[test]
fn aborting_in_any_phase_leaves_nothing_behind() {
    let mut engine = steady(Hardware::default());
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

#[test]
fn prompts_that_share_a_step_do_not_attend_to_each_other() {
    let mut engine = steady(Hardware::default());
    assert!((1..=4).all(|id| engine.submit(job(id, 2048, 1))));
    // One prompt of 8,192 tokens takes 199.72 ms, and 249.98 after as many more. These have 3,072 fewer before each.
    assert_eq!(drain(&mut engine)[0].0, 180.87);
}
