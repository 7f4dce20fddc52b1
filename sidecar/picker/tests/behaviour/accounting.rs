use usher_picker::*;

use crate::rig::*;

#[test]
fn counts_return_to_zero_however_a_request_ends() {
    use Ending::*;
    for ending in [Served, Rejected, ModelNotFound, Failed, Unreachable, Abandoned] {
        let mut rig = Rig::new(1).proven();
        let ids = rig.send_unrelated(3, 100_000);
        rig.tell(Event::FirstByte { id: ids[0], after: Some(ms(0)) });
        assert!(!rig.is_waiting(ids[1]) && rig.is_waiting(ids[2]));
        ids.into_iter().rev().for_each(|id| rig.end(id, ending));
        assert_eq!((rig.in_flight(), rig.picker.in_flight()), (vec![0], 0));
        assert_eq!(rig.picker.queue(rig.now), QueueView::default());
        assert_eq!(rig.picker.next_deadline(), None);
    }
}

#[test]
fn a_silent_request_is_counted_until_it_is_released() {
    let mut rig = Rig::new(1);
    rig.show(0, page(0, 0, 0.0));
    let id = rig.send(chat(&[(1, 1_000)]));
    rig.wait(20 * 60 * SECOND);
    assert_eq!(rig.in_flight(), [1]);
    rig.end(id, Ending::Abandoned);
    assert_eq!(rig.in_flight(), [0]);
}

#[test]
fn repeated_and_reordered_reports_count_once() {
    let mut rig = Rig::new(1);
    let ids = rig.send_unrelated(2, 100);
    rig.tell(Event::Arrive { id: ids[0], request: Request::default() });
    rig.tell(Event::Adopt { id: ids[0], address: address(0), request: Request::default(), is_remote: false });
    assert_eq!(rig.in_flight(), [2]);
    for _ in 0..2 {
        rig.end(ids[0], Ending::Served);
        rig.tell(Event::FirstByte { id: ids[0], after: Some(ms(1)) });
        rig.tell(Event::Served { id: ids[0], address: address(0), may_have_failed: false });
        assert_eq!(rig.in_flight(), [1]);
    }
}

#[test]
fn a_restarted_pod_has_no_prefixes_and_none_of_its_predecessors_requests() {
    let mut rig = Rig::new(1);
    let request = chat(&[(1, 400)]);
    let old = rig.send(request.clone());
    rig.tell(Event::Endpoints(vec![Endpoint { incarnation: 1, ..endpoint(0) }]));
    assert_eq!((rig.cached_on(0, &request), rig.in_flight()), (0, vec![0]));
    rig.send_unrelated(1, 100);
    rig.end(old, Ending::Served);
    assert_eq!((rig.cached_on(0, &request), rig.in_flight()), (0, vec![1]));
}

#[test]
fn a_pod_that_was_briefly_unready_keeps_its_requests_and_prefixes() {
    let mut rig = Rig::new(2);
    let request = only_on(1, chat(&[(1, 400)]));
    let ids = [rig.send(request.clone()), rig.send(request.clone())];
    rig.set_pool([0]);
    assert_eq!(rig.eligible(&Request::default()), [0]);
    rig.end(ids[0], Ending::Served);
    rig.set_pool([0, 1]);
    assert_eq!((rig.cached_on(1, &request), rig.in_flight()), (100, vec![0, 1]));
}

#[test]
fn load_and_prefix_go_to_the_pod_that_served_a_retry() {
    let mut rig = Rig::new(2);
    let request = chat(&[(1, 4_000)]);
    let id = rig.send(request.clone());
    let (first, second) = (rig.pod_of(id), 1 - rig.pod_of(id));
    rig.tell(Event::Served { id, address: address(second), may_have_failed: false });
    assert_eq!([rig.in_flight()[first], rig.in_flight()[second]], [0, 1]);
    rig.end(id, Ending::Served);
    assert_eq!([rig.cached_on(first, &request), rig.cached_on(second, &request)], [0, 1_000]);
}

#[test]
fn a_rejected_request_leaves_no_prefix_of_its_own_and_evicts_none() {
    let mut rig = Rig::new(1);
    rig.show(0, page(0, 0, 0.0));
    let bystander = chat(&[(3, 4_000)]);
    rig.serve(bystander.clone());
    rig.serve(chat(&[(1, 4_000)]));
    let too_long = chat(&[(1, 4_000), (2, 4_000_000)]);
    let id = rig.send(too_long.clone());
    // A scrape comes while the engine tokenizes the prompt, and the body of its 400 has a first byte like any other.
    rig.wait(SECOND);
    rig.tell(Event::FirstByte { id, after: Some(SECOND) });
    rig.end(id, Ending::Rejected);
    assert_eq!([rig.cached_on(0, &too_long), rig.cached_on(0, &bystander)], [1_000, 1_000]);
    assert_eq!(rig.views()[0].indexed_tokens, 2_000);
}

#[test]
fn the_index_holds_no_more_than_the_pods_cache() {
    let mut rig = Rig::new(1);
    rig.show(0, Metrics { kv_tokens: Some(10_000), ..Metrics::default() });
    for user in 0..100 {
        rig.serve(chat(&[(user, 4_000)]));
    }
    assert!((9_000..=10_000).contains(&rig.views()[0].indexed_tokens));
    assert_eq!([rig.cached_on(0, &chat(&[(80, 4_000)])), rig.cached_on(0, &chat(&[(95, 4_000)]))], [0, 1_000]);
}

#[test]
fn another_replicas_request_is_load_and_cache_but_not_a_failure() {
    let mut rig = Rig::new(4);
    let load = Request { prompt: prompt(&[(1, 4_000)]), body_bytes: 4_100, ..Request::default() };
    for ending in [Ending::Served, Ending::Failed, Ending::Failed, Ending::Failed] {
        let id = rig.new_id();
        rig.tell(Event::Adopt { id, address: address(2), request: load.clone(), is_remote: true });
        assert_eq!(rig.in_flight(), [0, 0, 1, 0]);
        rig.tell(Event::FirstByte { id, after: None });
        rig.end(id, ending);
    }
    assert_eq!(rig.serve(chat(&[(1, 4_000), (2, 100)])), 2);
    assert_eq!(rig.changes, []);
}

#[test]
fn a_request_adopted_before_its_pod_is_known_is_counted_once_it_is() {
    let mut rig = Rig::new(0);
    let id = rig.new_id();
    rig.tell(Event::Adopt {
        id,
        address: address(1),
        request: Request { body_bytes: 9_000, ..Request::default() },
        is_remote: false,
    });
    rig.set_pool(0..2);
    assert_eq!(rig.in_flight(), [0, 1]);
}

#[test]
fn a_waiter_that_fails_open_leaves_the_queue_with_its_prompt() {
    let mut rig = Rig::new(1).proven();
    rig.send_unrelated(1, 100_000);
    let request = chat(&[(1, 100_000)]);
    let id = rig.send(request.clone());
    rig.tell(Event::Adopt { id, address: address(0), request: Request::default(), is_remote: false });
    rig.wait(20 * SECOND);
    assert!(!rig.routes.contains_key(&id));
    assert_eq!((rig.in_flight(), rig.cached_on(0, &request)), (vec![2], 25_000));
}

#[test]
fn a_cancelled_prefill_stays_out_of_the_backlog() {
    let mut rig = Rig::with(Config { late_binding: ms(0), ..Config::default() }, 1);
    let ids = rig.send_unrelated(2, 100_000);
    rig.end(ids[1], Ending::Abandoned);
    rig.tell(Event::FirstByte { id: ids[0], after: Some(ms(0)) });
    assert_eq!(rig.picker.explain(&Request::default(), rig.now).candidates[0].terms[0], (Term::Queue, 0.0));
}
