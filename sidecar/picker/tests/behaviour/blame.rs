//! Pods are judged against their peers, and requests against other requests.

use usher_picker::*;

use crate::rig::*;

/// Sends requests at 20 a second, and returns how many each pod got. `status` says how a pod answers one.
fn traffic(rig: &mut Rig, count: usize, status: impl Fn(usize, usize) -> u16) -> Vec<usize> {
    let mut counts = vec![0; rig.views().len()];
    for serial in 0..count {
        let id = rig.send_unrelated(1, 400)[0];
        let pod = rig.pod_of(id);
        counts[pod] += 1;
        rig.wait(ms(50));
        match status(pod, serial) {
            200 => rig.finish(id, Some(ms(20)), ms(50)),
            status => rig.fail(id, status),
        }
    }
    counts
}

#[test]
fn a_pod_that_alone_fails_is_ejected_whatever_its_status() {
    for status in [400, 401, 404, 424, 429, 500, 503] {
        let mut rig = Rig::new(8);
        let counts = traffic(&mut rig, 400, |pod, _| if pod == 3 { status } else { 200 });
        assert!(counts[3] <= 10, "{status}: {counts:?}");
        assert_eq!(rig.views()[3].ejected, Some(format!("its requests fail with status {status}")));
    }
}

#[test]
fn requests_that_fail_on_any_pod_eject_none() {
    for (status, bad) in [(500, 100..140), (501, 0..400), (400, 100..300)] {
        let mut rig = Rig::new(8);
        traffic(&mut rig, 400, |_, serial| if bad.contains(&serial) || serial % 5 == 0 { status } else { 200 });
        assert_eq!(rig.ejections(), 0, "{status}");
    }
}

#[test]
fn a_retry_goes_elsewhere_and_a_prompt_that_keeps_failing_ejects_nobody() {
    let mut rig = Rig::new(4);
    let poison = chat(&[(1, 40_000), (2, 100)]);
    let mut pods = vec![rig.serve(chat(&[(1, 40_000)]))];
    for _ in 0..12 {
        traffic(&mut rig, 8, |_, _| 200);
        pods.push(rig.run(poison.clone(), Ending::Failed));
    }
    assert!(pods[0] == pods[1] && pods[2] != pods[1] && !pods[1..3].contains(&pods[3]), "{pods:?}");
    assert_eq!(rig.ejections(), 0);
}

#[test]
fn a_pod_that_never_answers_is_ejected_and_keeps_no_prefix() {
    let mut rig = Rig::new(4);
    (0..4).for_each(|pod| rig.limit(pod, 256));
    traffic(&mut rig, 40, |_, _| 200);
    let mut hung = 0;
    for _ in 0..400 {
        let request = rig.unrelated(4_000);
        let id = rig.send(request.clone());
        if rig.pod_of(id) == 1 {
            hung += 1;
            rig.wait(5 * SECOND);
            rig.end(id, Ending::Abandoned);
            assert_eq!(rig.cached_on(1, &request), 0);
            assert_ne!(rig.serve(request), 1);
        } else {
            rig.wait(ms(50));
            rig.finish(id, Some(ms(40)), ms(50));
        }
    }
    assert!(hung <= 6, "{hung}");
    assert_eq!(rig.views()[1].ejected.as_deref(), Some("its requests fail for lack of an answer"));
}

#[test]
fn no_more_than_half_are_ejected_and_the_rest_show_as_failing() {
    let mut rig = Rig::new(4);
    traffic(&mut rig, 2_000, |pod, _| if pod == 0 { 200 } else { 500 });
    assert_eq!(rig.ejected().len(), 2);
    let failing = rig.picker.snapshot(rig.now).endpoints.into_iter().filter_map(|view| view.failing);
    assert!(failing.eq(["its requests fail with status 500"]));
}

#[test]
fn the_last_pod_is_said_to_fail_and_to_recover() {
    let mut rig = Rig::new(1);
    traffic(&mut rig, 200, |_, _| 500);
    traffic(&mut rig, 5, |_, _| 200);
    assert!(matches!(rig.changes[..], [ServerChange::Failing(_), ServerChange::Recovered(_)]), "{:?}", rig.changes);
}

#[test]
fn an_ejected_pod_that_accepts_connections_beats_one_that_refuses() {
    let mut rig = Rig::new(2);
    traffic(&mut rig, 100, |pod, _| if pod == 0 { 500 } else { 200 });
    assert_eq!(rig.ejected(), [0]);
    rig.tell(Event::Refusing { address: address(1), refusing: true });
    assert_eq!(traffic(&mut rig, 20, |_, _| 200), [20, 0]);
    assert_eq!(rig.ejected(), [1]);
}

#[test]
fn a_sleeping_engine_gets_only_what_needs_no_engine_and_wakes_without_prefixes() {
    let mut rig = Rig::new(2);
    let request = chat(&[(1, 4_000)]);
    rig.serve(only_on(0, request.clone()));
    rig.show_vitals(0, |vitals| vitals.asleep = true);
    assert_eq!((rig.eligible(&request), rig.views()[0].ejected.as_deref()), (vec![1], Some("its engine is asleep")));

    let (held, wake_up) = (rig.send(only_on(0, chat(&[(2, 100)]))), rig.new_id());
    rig.tell(Event::Arrive { id: wake_up, request: for_path("/wake_up", only_on(0, Request::default())) });
    assert!(rig.is_waiting(held) && rig.pod_of(wake_up) == 0);
    rig.show_vitals(0, |_| {});
    assert_eq!((rig.pod_of(held), rig.cached_on(0, &request)), (0, 0));
}

#[test]
fn an_engine_that_restarts_at_its_address_has_no_prefixes() {
    for sign in ["none", "start time", "counter", "port"] {
        let mut rig = Rig::new(1);
        let show = |rig: &mut Rig, started, tokens| {
            rig.show_vitals(0, |vitals| (vitals.started, vitals.generated_tokens) = (Some(started), Some(tokens)));
        };
        show(&mut rig, 100.0, 50.0);
        let request = chat(&[(1, 4_000)]);
        rig.serve(request.clone());
        rig.wait(SECOND);
        match sign {
            "start time" => show(&mut rig, 160.0, 50.0),
            "counter" => show(&mut rig, 100.0, 0.0),
            "port" => drop([true, false].map(|refusing| rig.tell(Event::Refusing { address: address(0), refusing }))),
            _ => show(&mut rig, 100.5, 60.0),
        }
        assert_eq!(rig.cached_on(0, &request), if sign == "none" { 1_000 } else { 0 }, "{sign}");
    }
}

#[test]
fn a_run_of_failures_is_chance_where_requests_have_always_failed_often() {
    let mut rig = Rig::new(4);
    let round = |rig: &mut Rig, fails: &dyn Fn(usize) -> bool| {
        for pod in 0..4 {
            let request = only_on(pod, rig.unrelated(400));
            rig.run(request, if fails(pod) { Ending::Failed } else { Ending::Served });
        }
    };
    (0..100).for_each(|serial| round(&mut rig, &|_| serial % 5 < 2));
    (0..20).for_each(|_| round(&mut rig, &|_| false));
    (0..4).for_each(|_| round(&mut rig, &|pod| pod == 1));
    assert_eq!(rig.ejections(), 0);
    (0..6).for_each(|_| round(&mut rig, &|pod| pod == 1));
    assert_eq!(rig.ejected(), [1]);
}

#[test]
fn a_vanished_pod_is_not_restored_by_its_silence() {
    let mut rig = Rig::new(1);
    traffic(&mut rig, 10, |_, _| 200);
    let ids = rig.send_unrelated(4, 400);
    ids[1..].iter().for_each(|&id| rig.end(id, Ending::Unreachable));
    rig.wait(10 * SECOND);
    rig.end(ids[0], Ending::Abandoned);
    assert!(matches!(rig.changes[..], [ServerChange::Ejected(_)]), "{:?}", rig.changes);
}

#[test]
fn a_past_outage_of_the_whole_pool_does_not_hide_a_pod_that_fails_later() {
    let mut rig = Rig::new(2);
    traffic(&mut rig, 2000, |_, _| 401);
    traffic(&mut rig, 100, |_, _| 200);
    let counts = traffic(&mut rig, 200, |pod, _| if pod == 1 { 401 } else { 200 });
    assert!(rig.ejected() == [1] && counts[1] <= 20, "{counts:?}");
}

/// Each of one client's requests shares a prefix that one pod has, and ends as `end` says. Others' requests are served.
fn one_client(rig: &mut Rig, end: impl Fn(&mut Rig, RequestId)) {
    traffic(rig, 40, |_, _| 200);
    rig.serve(chat(&[(1, 40_000)]));
    for turn in 0..200 {
        let id = rig.send(chat(&[(1, 40_000), (turn + 2, 100)]));
        end(rig, id);
        traffic(rig, 2, |_, _| 200);
    }
}

#[test]
fn one_clients_bad_key_ejects_nobody() {
    for status in [400, 401, 403, 404, 429] {
        let mut rig = Rig::new(4);
        one_client(&mut rig, |rig, id| rig.fail(id, status));
        assert_eq!(rig.ejections(), 0, "{status}");
    }
}

#[test]
fn one_clients_impatience_ejects_nobody() {
    let mut rig = Rig::new(4);
    one_client(&mut rig, |rig, id| {
        rig.wait(ms(500));
        rig.end(id, Ending::Abandoned);
    });
    assert_eq!(rig.ejections(), 0);
}
