use usher_picker::*;

use crate::rig::*;

/// Sends 20 requests a second, of which the `broken` pods fail theirs, and returns how many each pod got.
fn traffic(rig: &mut Rig, seconds: usize, broken: &[usize], ending: Ending) -> [usize; 4] {
    let mut counts = [0; 4];
    for _ in 0..20 * seconds {
        let id = rig.send_unrelated(1, 400)[0];
        let pod = rig.pod_of(id);
        counts[pod] += 1;
        rig.end(id, if broken.contains(&pod) { ending } else { Ending::Served });
        rig.wait(ms(50));
    }
    counts
}

/// Fails requests on one pod, while another serves, until the first is ejected.
fn break_pod(rig: &mut Rig, pod: usize) {
    while !rig.ejected().contains(&pod) {
        let [bad, good] = [pod, 0].map(|pod| only_on(pod, rig.unrelated(400)));
        rig.run(bad, Ending::Failed);
        rig.serve(good);
    }
}

#[test]
fn a_black_hole_is_ejected_once_and_returns_when_it_recovers() {
    let mut rig = Rig::new(4);
    assert!(traffic(&mut rig, 10, &[2], Ending::Failed)[2] < 10);
    assert!(traffic(&mut rig, 100, &[2], Ending::Failed)[2] < 10);
    assert_eq!(rig.views()[2].ejected.as_deref(), Some("its requests fail with an error or a reset"));
    traffic(&mut rig, 16, &[], Ending::Served);
    assert!(traffic(&mut rig, 10, &[], Ending::Served)[2] > 30);
    assert!(matches!(rig.changes[..], [ServerChange::Ejected(_), ServerChange::Restored(_)]), "{:?}", rig.changes);
}

#[test]
fn a_pod_that_relapses_stays_out_for_longer_until_it_has_been_well_for_a_minute() {
    let mut rig = Rig::new(4);
    let seconds_out = |rig: &mut Rig| {
        break_pod(rig, 2);
        let ejected = rig.now;
        while rig.views()[2].ejected.is_some() {
            rig.wait(ms(100));
            let request = rig.unrelated(400);
            rig.serve(request);
        }
        (rig.now - ejected).as_secs()
    };
    assert_eq!([(); 6].map(|()| seconds_out(&mut rig)), [1, 2, 4, 8, 16, 16]);
    rig.wait(60 * SECOND);
    assert_eq!(seconds_out(&mut rig), 1);
}

#[test]
fn clients_faults_eject_nobody() {
    let mut rig = Rig::new(4);
    for ending in [Ending::Rejected, Ending::Abandoned] {
        assert!(traffic(&mut rig, 10, &[2], ending)[2] > 30);
    }
    assert_eq!(rig.changes, []);
}

#[test]
fn the_whole_pool_is_never_ejected() {
    let mut rig = Rig::new(4);
    traffic(&mut rig, 10, &[0, 1, 2, 3], Ending::Failed);
    assert!(rig.views().iter().any(|view| view.ejected.is_none()));

    let mut rig = Rig::new(4);
    traffic(&mut rig, 10, &[0, 1, 2], Ending::Unreachable);
    assert_eq!(rig.views().iter().filter(|view| view.ejected.is_some()).count(), 3);
    rig.set_pool(0..3);
    assert_eq!(rig.eligible(&Request::default()), [0, 1, 2]);
}

#[test]
fn a_pod_that_refuses_connections_gets_no_probes_and_is_back_when_it_accepts() {
    let mut rig = Rig::new(4);
    rig.tell(Event::Refusing { address: address(1), refusing: true });
    assert_eq!(traffic(&mut rig, 30, &[], Ending::Served)[1], 0);
    rig.tell(Event::Refusing { address: address(1), refusing: false });
    assert_eq!(rig.eligible(&Request::default()), [0, 1, 2, 3]);
    assert!(matches!(rig.changes[1], ServerChange::Restored(after) if after == 30 * SECOND));
}

#[test]
fn a_pod_that_retries_pass_over_is_ejected() {
    let mut rig = Rig::new(2);
    for _ in 0..100 {
        let id = rig.send_unrelated(1, 400)[0];
        rig.tell(Event::Served { id, address: address(1), may_have_failed: false });
        rig.end(id, Ending::Served);
    }
    assert_eq!(rig.eligible(&Request::default()), [1]);
}

#[test]
fn an_old_stream_that_ends_well_does_not_restore_its_pod() {
    let mut rig = Rig::new(4);
    let old = rig.send(only_on(2, Request::default()));
    break_pod(&mut rig, 2);
    rig.end(old, Ending::Served);
    assert_eq!(rig.eligible(&Request::default()), [0, 1, 3]);
}

#[test]
fn the_last_pod_is_ejected_once_others_have_recovered() {
    let mut rig = Rig::new(4);
    traffic(&mut rig, 5, &[0, 1, 2], Ending::Failed);
    // The three recover just as the fourth breaks.
    traffic(&mut rig, 16, &[3], Ending::Failed);
    assert!(traffic(&mut rig, 10, &[3], Ending::Failed)[3] < 10);
}
