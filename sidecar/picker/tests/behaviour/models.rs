use usher_api::request::{ModelRule, Rules};
use usher_picker::*;

use crate::rig::*;

/// All but the first name are adapters of the first.
fn list(rig: &mut Rig, pod: usize, names: &[&str]) {
    let model = |(at, name): (usize, &&str)| Model { parent: (at > 0).then(|| names[0].into()), ..Model::named(*name) };
    rig.tell(Event::Models { address: address(pod), models: Some(names.iter().enumerate().map(model).collect()) });
}

fn ask(model: &str) -> Request {
    Request { model: Some(model.into()), ..chat(&[(1, 100)]) }
}

fn refreshes(rig: &Rig) -> usize {
    rig.notices.iter().filter(|&notice| *notice == Effect::RefreshModels).count()
}

#[test]
fn a_request_and_its_retries_go_only_to_pods_with_its_model() {
    let mut rig = Rig::new(4);
    list(&mut rig, 0, &["llama"]);
    list(&mut rig, 1, &["llama", "sql"]);
    list(&mut rig, 2, &["qwen"]);
    rig.show(3, Metrics { models: vec!["qwen".into()], ..Metrics::default() });
    assert_eq!(["llama", "sql", "qwen"].map(|model| rig.eligible(&ask(model))), [vec![0, 1], vec![1], vec![2, 3]]);
    // A request that names no model goes to the model of the least busy pod.
    rig.send_unrelated(4, 400);
    assert!(rig.views().iter().all(|view| view.in_flight > 0));
    assert_eq!(rig.picker.snapshot(rig.now).model_map()[1], ("qwen".into(), vec![address(2), address(3)]));
    assert_eq!(rig.notices.last(), Some(&Effect::ModelMapChanged));
}

#[test]
fn the_map_is_empty_and_quiet_while_any_pod_will_do() {
    let mut rig = Rig::new(3);
    for pod in [0, 1, 0, 1] {
        list(&mut rig, pod, &["llama"]);
    }
    assert_eq!(rig.eligible(&ask("llama")), [0, 1, 2]);
    assert_eq!((rig.picker.snapshot(rig.now).model_map(), rig.notices), (vec![], vec![]));
}

#[test]
fn where_models_differ_a_new_pod_is_asked_before_it_is_tried() {
    let mut rig = Rig::new(3);
    list(&mut rig, 0, &["llama"]);
    list(&mut rig, 1, &["qwen"]);
    assert_eq!(rig.eligible(&ask("llama")), [0]);
    rig.tell(Event::Models { address: address(2), models: None });
    assert_eq!(rig.eligible(&ask("llama")), [0, 2]);
}

#[test]
fn not_found_takes_a_pod_out_for_that_model_for_a_while() {
    for listed in [false, true] {
        let mut rig = Rig::new(2);
        for pod in 0..2 {
            rig.show(pod, Metrics::default());
            if listed {
                list(&mut rig, pod, &["llama", "sql"]);
            }
        }
        let pod = rig.run(ask("sql"), Ending::ModelNotFound);
        assert_eq!([rig.eligible(&ask("sql")), rig.eligible(&ask("llama"))], [vec![1 - pod], vec![0, 1]]);
        rig.wait(61 * SECOND);
        assert_eq!(rig.eligible(&ask("sql")), [0, 1]);
    }
}

#[test]
fn a_request_for_an_adapter_that_was_just_loaded_waits_for_the_lists() {
    let mut rig = Rig::new(3);
    (0..3).for_each(|pod| list(&mut rig, pod, &["llama"]));
    let id = rig.send(ask("sql"));
    assert_eq!((refreshes(&rig), rig.picker.queue(rig.now).requests), (1, 1));
    rig.wait(ms(5));
    list(&mut rig, 0, &["llama"]);
    assert!(rig.is_waiting(id));
    list(&mut rig, 2, &["llama", "sql"]);
    assert_eq!((rig.pod_of(id), rig.routes[&id].candidates.len()), (2, 1));
}

#[test]
fn an_unknown_model_goes_on_when_the_lists_are_fresh_or_late() {
    let mut rig = Rig::new(2);
    (0..2).for_each(|pod| list(&mut rig, pod, &["llama"]));
    let answered = rig.send(ask("typo"));
    rig.wait(ms(5));
    (0..2).for_each(|pod| list(&mut rig, pod, &["llama"]));
    let unanswered = rig.send(ask("typo"));
    rig.wait(SECOND);
    assert_eq!([rig.routes[&answered].waited, rig.routes[&unanswered].waited], [ms(5), ms(500)]);
}

#[test]
fn a_server_that_accepts_any_name_is_not_asked_again() {
    let mut rig = Rig::new(1);
    list(&mut rig, 0, &["/models/smol.gguf"]);
    let first = rig.send(ask("gpt-4"));
    rig.wait(SECOND);
    rig.end(first, Ending::Served);
    rig.serve(ask("anything"));
    assert_eq!(refreshes(&rig), 1);
}

#[test]
fn a_flood_of_unknown_names_is_paced_and_does_not_disturb_real_ones() {
    let mut rig = Rig::new(2);
    (0..2).for_each(|pod| list(&mut rig, pod, &["llama"]));
    let mut ended = 0;
    for name in 0..5_000 {
        rig.send(ask(&name.to_string()));
        rig.wait(ms(1));
        while let Some(&id) = rig.order.get(ended) {
            rig.end(id, Ending::ModelNotFound);
            ended += 1;
        }
    }
    assert!(refreshes(&rig) <= 21 && rig.picker.queue(rig.now).requests <= 256);
    assert_eq!((rig.eligible(&ask("llama")), rig.picker.snapshot(rig.now).model_map()), (vec![0, 1], vec![]));
}

#[test]
fn a_loaded_adapter_is_preferred_and_then_a_free_slot() {
    let mut rig = Rig::new(3);
    for (pod, active) in [&["a", "b"][..], &["a"], &["a", "sql"]].into_iter().enumerate() {
        list(&mut rig, pod, &["llama", "a", "b", "sql"]);
        let adapters = Adapters { slots: 2, active: active.iter().map(|&name| name.into()).collect() };
        rig.show(pod, Metrics { adapters: Some(adapters), ..Metrics::default() });
    }
    let ranked = |model| rig.picker.explain(&ask(model), rig.now).candidates;
    assert_eq!(ranked("sql").iter().map(|one| number(one.address)).collect::<Vec<_>>(), [2, 1, 0]);
    assert!(ranked("llama").iter().all(|one| one.terms.contains(&(Term::Adapter, 0.0))));
}

fn two_models(queue: QueueLimits) -> Rig {
    let mut rig = Rig::with(Config { queue, ..Config::default() }, 2);
    list(&mut rig, 0, &["big"]);
    list(&mut rig, 1, &["small", "sql"]);
    rig
}

/// Sends a body through the intake, where `big` falls back to `small`.
fn post(rig: &mut Rig, path: &str, body: &str) -> RequestId {
    let rule = ModelRule { name: "big".into(), fallback: Some("small".into()), fallback_after: Some(5 * SECOND) };
    let intake::Inspected { request, .. } = inspect(Rules { models: vec![rule], ..Rules::default() }, path, &[], body);
    let id = rig.new_id();
    rig.tell(Event::Arrive { id, request });
    id
}

#[test]
fn sglangs_two_ways_to_name_an_adapter_reach_its_pod() {
    let mut rig = Rig::new(3);
    (0..3).for_each(|pod| list(&mut rig, pod, &["s3://m", "sql"][..if pod == 1 { 2 } else { 1 }]));
    for body in [r#"{"model":"s3://m:sql"}"#, r#"{"model":"s3://m","lora_path":"sql"}"#].repeat(5) {
        let id = post(&mut rig, "/v1/chat/completions", body);
        assert_eq!(rig.pod_of(id), 1);
    }
}

#[test]
fn a_model_without_pods_waits_or_is_refused_and_goes_to_no_other() {
    let mut rig = two_models(QueueLimits::default());
    rig.set_pool([0]);
    rig.tell(Event::NamedModels(vec!["named".into()]));
    for model in ["small", "sql", "named"] {
        let id = rig.send(ask(model));
        assert_eq!(rig.refusals[&id].reason, RefusalReason::NoEndpoints);
    }

    let mut rig = two_models(QueueLimits { empty_pool_wait: 60 * SECOND, ..QueueLimits::default() });
    rig.set_pool([0]);
    let id = rig.send(ask("small"));
    rig.set_pool([0, 2]);
    rig.wait(10 * SECOND);
    assert!(rig.is_waiting(id));
    let others = [(); 4].map(|()| rig.send(ask("big")));
    assert_eq!(others.map(|id| rig.pod_of(id)), [0; 4], "the new pod may be the other model's");
    list(&mut rig, 2, &["small"]);
    assert_eq!(rig.pod_of(id), 2);
}

#[test]
fn a_model_stays_absent_when_its_last_request_ends_or_another_pod_serves_any_name() {
    let mut rig = two_models(QueueLimits { empty_pool_wait: 60 * SECOND, ..QueueLimits::default() });
    let draining = rig.send(ask("small"));
    rig.set_pool([0]);
    let waiting = rig.send(ask("small"));
    rig.end(draining, Ending::Served);
    let nameless = rig.send(ask(""));
    rig.wait(SECOND);
    rig.end(nameless, Ending::Served);
    let later = rig.send(ask("small"));
    rig.wait(10 * SECOND);
    assert!(rig.is_waiting(waiting) && rig.is_waiting(later));
}

#[test]
fn an_adapter_whose_pod_has_left_may_be_loaded_by_another_of_its_model() {
    let mut rig = Rig::new(2);
    list(&mut rig, 0, &["llama"]);
    list(&mut rig, 1, &["llama", "sql"]);
    rig.set_pool([0]);
    let id = rig.send(ask("sql"));
    rig.wait(SECOND);
    assert_eq!(rig.pod_of(id), 0);
}

#[test]
fn a_fallback_takes_over_when_there_is_no_sound_pod_or_the_wait_is_long() {
    let big = |rig: &mut Rig| post(rig, "/v1/completions", r#"{"model":"big","prompt":"Hi"}"#);
    let mut rig = two_models(QueueLimits::default());
    let ids = [(); 3].map(|()| big(&mut rig));
    assert_eq!(ids.map(|id| rig.pod_of(id)), [0; 3]);
    rig.limit(0, 2);
    rig.wait(2 * SECOND);
    let late = big(&mut rig);
    rig.wait(10 * SECOND);
    assert_eq!((rig.pod_of(late), rig.routes[&late].waited), (1, 5 * SECOND));

    rig.tell(Event::Refusing { address: address(0), refusing: true });
    let unserved = big(&mut rig);
    let fallbacks = rig.notices.iter().filter(|notice| matches!(notice, Effect::FellBack { .. }));
    assert_eq!((rig.pod_of(unserved), fallbacks.count()), (1, 2));
}

#[test]
fn a_saturated_model_pays_for_a_full_queue_and_ejection_is_bounded_for_each() {
    let mut rig = two_models(QueueLimits { max_requests: 10, empty_pool_wait: 60 * SECOND, ..QueueLimits::default() });
    (0..3).for_each(|_| _ = rig.send(ask("big")));
    rig.limit(0, 2);
    rig.wait(2 * SECOND);
    rig.set_pool([0]);
    (0..20).for_each(|_| _ = rig.send(ask("big")));
    let small = rig.send(ask("small"));
    assert!(rig.is_waiting(small));

    let mut rig = Rig::new(6);
    (0..6).for_each(|pod| list(&mut rig, pod, &[if pod < 2 { "big" } else { "small" }]));
    for (model, ending) in [("big", Ending::Failed), ("small", Ending::Served)].repeat(200) {
        let request = Request { model: Some(model.into()), ..rig.unrelated(100) };
        rig.run(request, ending);
    }
    assert_eq!(rig.ejected(), [0usize; 0]);
}

#[test]
fn a_background_response_is_load_until_the_page_no_longer_shows_it() {
    let mut rig = Rig::new(1);
    let id = post(&mut rig, "/v1/responses", r#"{"input":"Hi","background":true}"#);
    rig.end(id, Ending::Served);
    rig.show(0, page(1, 0, 0.0));
    rig.wait(60 * SECOND);
    assert_eq!(rig.in_flight(), [1]);
    rig.show(0, page(0, 0, 0.0));
    rig.wait(SECOND);
    assert_eq!(rig.in_flight(), [0]);
}

#[test]
fn one_models_queue_leaves_anothers_costs_alone() {
    let mut rig = two_models(QueueLimits::default());
    (0..4).for_each(|_| _ = rig.send(ask("small")));
    rig.answer_all();
    (0..3).for_each(|_| _ = rig.send(ask("big")));
    rig.limit(0, 2);
    rig.wait(2 * SECOND);
    let probe = Request { model: Some("small".into()), ..chat(&[(9, 40_000)]) };
    let before = rig.picker.explain(&probe, rig.now).candidates;
    let waiter = rig.send(Request { priority: -1, ..ask("big") });
    assert!(rig.is_waiting(waiter));
    assert_eq!(rig.picker.explain(&probe, rig.now).candidates, before);
}

#[test]
fn a_model_whose_pods_have_left_is_forgotten_after_an_hour_with_all_that_was_learnt_of_it() {
    let mut rig = two_models(QueueLimits::default());
    let tokens = |rig: &Rig| {
        rig.picker.explain(&Request { model: Some("small".into()), ..chat(&[(7, 4000)]) }, rig.now).prompt_tokens
    };
    let assumed = tokens(&rig);
    let id = rig.send(Request { model: Some("small".into()), ..chat(&[(8, 4000)]) });
    let usage = Usage { prompt_tokens: Some(2000), ..Usage::default() };
    rig.tell(Event::End { id, outcome: Outcome { usage, ..Ending::Served.into() } });
    assert!(tokens(&rig) > assumed);

    rig.set_pool([0]);
    let exists = |rig: &mut Rig, minutes: u32| {
        rig.wait(minutes * 60 * SECOND);
        rig.tell(Event::Tick);
        rig.picker.snapshot(rig.now).base_models().contains_key("small")
    };
    assert_eq!([exists(&mut rig, 59), exists(&mut rig, 2)], [true, false]);
    assert!(!rig.picker.routes_by_model());
    rig.set_pool([0, 2]);
    list(&mut rig, 2, &["small"]);
    assert_eq!(tokens(&rig), assumed);
}

#[test]
fn a_long_request_goes_only_to_pods_that_have_room_for_its_prompt_and_its_response() {
    let mut rig = Rig::new(3);
    for (pod, length) in [4096, 32_768, 131_072].into_iter().enumerate() {
        let model = Model { context_length: Some(length), ..Model::named("m") };
        rig.tell(Event::Models { address: address(pod), models: Some(vec![model]) });
    }
    let pods = |(bytes, output)| rig.eligible(&Request { max_output_tokens: Some(output), ..chat(&[(1, bytes)]) });
    let sizes = [(4000, 100), (4000, 4000), (200_000, 100), (900_000, 100)];
    assert_eq!(sizes.map(pods), [vec![0, 1, 2], vec![1, 2], vec![2], vec![2]]);
}

#[test]
fn an_adapter_that_was_loaded_on_demand_may_go_to_any_pod_of_its_base_that_would_refuse_it_otherwise() {
    for checks_model in [true, false] {
        let mut rig = Rig::new(3);
        for pod in 0..3 {
            list(&mut rig, pod, &["llama"]);
            rig.tell(Event::Described {
                address: address(pod),
                abilities: Abilities { checks_model, ..Abilities::default() },
            });
        }
        let first = rig.send(ask("sql"));
        rig.wait(MODEL_WAIT);
        let pod = rig.pod_of(first);
        list(&mut rig, pod, &["llama", "sql"]);
        assert_eq!(rig.eligible(&ask("sql")), [pod]);
        rig.end(first, Ending::Served);
        assert_eq!(rig.eligible(&ask("sql")).len(), if checks_model { 3 } else { 1 });

        if checks_model {
            rig.run(only_on((pod + 1) % 3, ask("sql")), Ending::ModelNotFound);
            assert_eq!(rig.eligible(&ask("sql")), [pod]);
        }
    }
}
