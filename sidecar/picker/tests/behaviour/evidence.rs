//! The model may rank pods, but only evidence makes a request wait.

use usher_picker::*;

use crate::rig::*;

fn queued(rig: &Rig) -> usize {
    rig.picker.queue(rig.now).requests
}

#[test]
fn nothing_waits_for_a_pod_that_has_shown_nothing() {
    for (mut rig, expected) in [(Rig::new(1), 0), (Rig::new(1).proven(), 9)] {
        rig.send_unrelated(10, 100_000);
        assert_eq!(queued(&rig), expected);
    }
}

#[test]
fn a_first_token_that_takes_a_second_at_any_load_holds_nothing_back() {
    let mut rig = Rig::new(1);
    for _ in 0..30 {
        let ids = rig.send_unrelated(20, 16_000);
        assert_eq!(queued(&rig), 0);
        rig.wait(SECOND);
        ids.into_iter().for_each(|id| rig.finish(id, Some(SECOND), SECOND + ms(700)));
    }
}

#[test]
fn a_pod_that_stops_queueing_is_let_go() {
    let mut rig = Rig::new(1).proven();
    rig.send_unrelated(2_000, 16_000);
    for _ in 0..1_000 {
        rig.wait(ms(20));
        for id in std::mem::take(&mut rig.order) {
            rig.finish(id, Some(ms(20)), ms(700));
        }
    }
    assert_eq!(queued(&rig), 0);
}

#[test]
fn a_fast_pod_is_let_go_although_its_replies_are_not_streamed() {
    for (path, output_tokens) in [("/v1/completions", Some(100)), ("/v1/embeddings", None)] {
        let mut rig = Rig::new(1).proven();
        for _ in 0..2_000 {
            let (id, request) = (rig.new_id(), Request { streamed: false, ..rig.unrelated(16_000) });
            rig.tell(Event::Arrive { id, request: for_path(path, request) });
        }
        // By the model they would take 200 seconds.
        for _ in 0..1_000 {
            rig.wait(ms(20));
            for id in std::mem::take(&mut rig.order) {
                let usage = Usage { output_tokens, ..Usage::default() };
                rig.tell(Event::FirstByte { id, after: Some(ms(20)) });
                let outcome = Outcome {
                    ending: Ending::Served,
                    duration: Some(ms(20)),
                    estimated_output_tokens: 1,
                    usage,
                    ..Default::default()
                };
                rig.tell(Event::End { id, outcome });
            }
        }
        assert_eq!(queued(&rig), 0, "{path}");
    }
}

#[test]
fn a_slow_first_token_from_a_cold_engine_is_outvoted() {
    let mut rig = Rig::new(1);
    for first_token in [20 * SECOND, ms(60), ms(60), ms(60)] {
        let request = rig.unrelated(8_000);
        rig.stream(request, first_token);
    }
    assert!(rig.views()[0].prefill_tokens_per_second > Some(30_000.0));
}

#[test]
fn each_rank_behind_a_port_takes_a_prefill() {
    let mut rig = Rig::new(1).proven();
    rig.show_vitals(0, |vitals| vitals.engines = 4);
    rig.send_unrelated(4, 100_000);
    assert_eq!(queued(&rig), 0);
}

#[test]
fn a_stuck_page_holds_nothing_back() {
    for stuck in [page(0, 0, 1.0), page(2, 5, 0.1)] {
        let mut rig = Rig::new(2);
        (0..2).for_each(|pod| rig.show(pod, stuck.clone()));
        for _ in 0..20 {
            rig.send_unrelated(5, 400);
            rig.answer_all();
            assert_eq!(queued(&rig), 0, "{stuck:?}");
            rig.wait(ms(500));
        }
    }
}

#[test]
fn a_pod_without_metrics_takes_a_share_of_the_queue_and_not_all() {
    let mut rig = Rig::new(2);
    rig.send_unrelated(12, 100);
    (0..2).for_each(|pod| rig.limit(pod, 4));
    rig.wait(2 * SECOND);
    rig.send_unrelated(200, 100);
    rig.set_pool(0..3);
    rig.wait(SECOND);
    assert!((4..212 / 3).contains(&rig.in_flight()[2]), "{:?}", rig.in_flight());
}

#[test]
fn a_pod_whose_metrics_hang_does_not_take_the_queue() {
    let mut rig = Rig::new(3);
    rig.send_unrelated(18, 100);
    (0..3).for_each(|pod| rig.limit(pod, 4));
    rig.wait(2 * SECOND);
    rig.send_unrelated(200, 100);
    rig.hang_metrics(2);
    rig.wait(10 * SECOND);
    assert!(rig.in_flight()[2] <= 218 / 3 && queued(&rig) > 100, "{:?}", rig.in_flight());
}

#[test]
fn a_long_prompt_that_was_rejected_lets_no_other_skip_the_queue() {
    let mut rig = Rig::new(1).proven();
    rig.serve(chat(&[(1, 100_000)]));
    let first = rig.send_unrelated(1, 200_000)[0];
    rig.fail(first, 401);
    let ids = [100_000, 200_000].map(|bytes| rig.send_unrelated(1, bytes)[0]);
    assert!(rig.is_waiting(ids[1]));
}

#[test]
fn a_prompt_that_may_be_too_long_holds_nobody_up() {
    let mut rig = Rig::new(1).proven();
    rig.serve(chat(&[(1, 100_000)]));
    let first = rig.send_unrelated(1, 1_200_000)[0];
    rig.fail(first, 400);
    let next = rig.send_unrelated(1, 16_000)[0];
    assert!(!rig.is_waiting(next));
}

#[test]
fn a_quick_reply_does_not_clear_the_backlog() {
    let mut rig = Rig::new(1).proven();
    let ids = rig.send_unrelated(2, 400_000);
    for path in ["/v1/models", "/tokenize"] {
        let id = rig.new_id();
        rig.tell(Event::Arrive { id, request: for_path(path, Request::default()) });
        rig.finish(id, None, ms(1));
    }
    let refused = rig.send_unrelated(1, 100)[0];
    rig.fail(refused, 400);
    rig.wait(SECOND);
    assert!(rig.is_waiting(ids[1]));
}

#[test]
fn no_belief_puts_all_requests_on_one_pod() {
    let mut rig = Rig::new(4);
    // The first pod has seemed to be far faster than the others.
    for pod in (0..4).cycle().take(48) {
        let request = only_on(pod, rig.unrelated(8_000));
        rig.stream(request, if pod == 0 { ms(5) } else { SECOND });
    }
    rig.send_unrelated(200, 400);
    assert!(rig.in_flight()[0] < 100, "{:?}", rig.in_flight());
}

#[test]
fn long_conversations_move_to_a_pod_that_joins() {
    let mut rig = Rig::new(1);
    let mut homes = Vec::new();
    for turn in 0..20 {
        rig.set_pool(0..if turn < 10 { 1 } else { 2 });
        let ids: Vec<_> = (1..=24).map(|user| rig.send(chat(&[(user, 60_000), (0, 256 * (turn + 1))]))).collect();
        rig.answer_all();
        rig.wait(5 * SECOND);
        homes = ids.iter().map(|&id| rig.pod_of(id)).collect();
        ids.into_iter().for_each(|id| rig.finish(id, None, 5 * SECOND));
    }
    assert!((6..=14).contains(&homes.iter().sum::<usize>()), "{homes:?}");
}

#[test]
fn one_glimpse_of_a_queue_on_one_pod_is_no_limit_for_its_peers() {
    let mut rig = Rig::new(2);
    for _ in 0..3 {
        let request = only_on(1, rig.unrelated(400));
        rig.send(request);
    }
    rig.show(0, page(1, 5, 0.0));
    let request = rig.unrelated(400);
    let candidates = rig.picker.explain(&request, rig.now).candidates;
    let peer = candidates.iter().find(|candidate| candidate.address == address(1)).unwrap();
    assert!(peer.terms.contains(&(Term::Saturation, 0.0)), "{peer:?}");
}
