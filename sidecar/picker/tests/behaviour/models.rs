use usher_picker::*;

use crate::rig::*;

/// All but the first name are adapters of the first.
fn list(rig: &mut Rig, pod: usize, names: &[&str]) {
    let model = |(at, name): (usize, &&str)| Model { name: (*name).into(), parent: (at > 0).then(|| names[0].into()) };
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
    assert_eq!(rig.eligible(&Request::default()), [0, 1, 2, 3]);
    assert_eq!(rig.picker.model_map()[1], ("qwen".into(), vec![address(2), address(3)]));
    assert_eq!(rig.notices.last(), Some(&Effect::ModelMapChanged));
}

#[test]
fn the_map_is_empty_and_quiet_while_any_pod_will_do() {
    let mut rig = Rig::new(3);
    for pod in [0, 1, 0, 1] {
        list(&mut rig, pod, &["llama"]);
    }
    assert_eq!(rig.eligible(&ask("llama")), [0, 1, 2]);
    assert_eq!((rig.picker.model_map(), rig.notices), (vec![], vec![]));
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
    assert_eq!((rig.eligible(&ask("llama")), rig.picker.model_map()), (vec![0, 1], vec![]));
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
    assert!(ranked("llama").iter().all(|one| one.terms.contains(&("adapter", 0.0))));
}
