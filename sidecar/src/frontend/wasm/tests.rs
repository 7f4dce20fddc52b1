//! The front end on a virtual clock, with calls lost, repeated and reordered.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::FutureExt as _;
use parking_lot::Mutex;
use usher_api::{Account, Work, response::End};
use usher_picker::{Config, Endpoint, Event, RequestId};
use usher_scheduler::{Charge, Finish, RequestState};
use usher_wire::{Ask, Call, CallKind, Heartbeat, Phase, Report, Unpicked, Verdict};

use super::Frontend;
use crate::scheduler::{Observer, Scheduler};

const PODS: [&str; 2] = ["127.0.0.1:1", "127.0.0.1:2"];
const SECOND: Duration = Duration::from_secs(1);

struct Rig {
    scheduler: Arc<Scheduler>,
    frontend: Arc<Frontend>,
    charges: Arc<Charges>,
    now: Instant,
}

#[derive(Default)]
struct Charges(Mutex<Vec<u32>>);

impl Observer for Charges {
    fn finished(&self, _: RequestId, _: &RequestState, _: &Finish) {}

    fn charged(&self, charge: &Charge) {
        self.0.lock().push(charge.counts.input.tokens);
    }
}

impl Rig {
    fn new() -> Self {
        let charges = Arc::new(Charges::default());
        let scheduler = Scheduler::new(Config::default(), false, vec![charges.clone()]).unwrap();
        let endpoint = |pod: &str| Endpoint::new(pod, pod.parse().unwrap());
        scheduler.tell(Event::Endpoints(PODS.map(endpoint).into()));
        Self { frontend: Frontend::new(scheduler.clone()), scheduler, charges, now: Instant::now() }
    }

    fn call(&mut self, call: &Call) -> Vec<(u64, Verdict)> {
        let outgoing = self.frontend.answer(call.encode(Vec::new()).into(), || self.now).now_or_never();
        outgoing
            .expect("only a poll waits")
            .decisions
            .into_iter()
            .map(|(id, decision)| (id, decision.into_verdict()))
            .collect()
    }

    fn a_second_passes(&mut self) -> Option<u64> {
        self.now += SECOND;
        self.frontend.sweep(self.now)
    }

    fn in_flight(&self) -> Vec<u32> {
        self.scheduler.pool().endpoints.iter().map(|view| view.in_flight).collect()
    }
}

fn call(seq: u64, kind: CallKind, reports: Vec<Report>) -> Call {
    Call { vm: 1, seq, settings_version: 0, reports, kind }
}

fn ask(seq: u64, id: u64) -> Call {
    call(seq, CallKind::Ask(Ask { id, ..Ask::default() }), Vec::new())
}

fn heartbeat(seq: u64, reports: Vec<Report>) -> Call {
    call(seq, CallKind::Heartbeat(Heartbeat { generation: 0, siblings: 1 }), reports)
}

fn on(pod: &str, id: u64, phase: Phase) -> Report {
    Report { id, phase, endpoint: Some(pod.into()), ..Report::default() }
}

fn ended(report: Report) -> Report {
    Report { end: Some(End { status: 200, complete: true, ..End::default() }), ..report }
}

#[test]
fn a_request_is_counted_for_as_long_as_its_vm_lists_it_and_no_longer() {
    let mut rig = Rig::new();
    rig.call(&ask(1, 1));
    for seq in 2..20 * 60 {
        rig.call(&heartbeat(seq, vec![on(PODS[0], 1, Phase::Routed)]));
        rig.a_second_passes();
    }
    assert_eq!(rig.in_flight(), [1, 0], "after twenty silent minutes");
    for _ in 0..4 {
        rig.a_second_passes();
    }
    assert_eq!(rig.in_flight(), [0, 0], "after its Envoy was killed");
}

#[test]
fn a_sidecar_that_was_frozen_does_not_take_everyone_for_dead() {
    let mut rig = Rig::new();
    rig.call(&heartbeat(1, vec![on(PODS[0], 1, Phase::Routed)]));
    rig.a_second_passes();
    rig.now += 60 * SECOND;
    assert_eq!((rig.a_second_passes(), rig.in_flight()), (None, vec![1, 0]));
}

#[test]
fn counts_are_exact_in_any_order_of_calls() {
    let fell_back = Phase::Unrouted(Unpicked::SidecarFailed);
    let live = || vec![on(PODS[1], 2, fell_back), on(PODS[1], 3, Phase::Routed)];
    // Request 1 is served, 2 fails open although its ask arrives, 3 is still open, and the client of 4 leaves.
    let calls = [
        ask(1, 1),
        ask(2, 2),
        heartbeat(3, vec![on(PODS[0], 1, Phase::Routed), Report { id: 2, phase: Phase::Asking, ..Report::default() }]),
        ask(4, 3),
        ask(5, 4),
        call(6, CallKind::Report, vec![ended(on(PODS[0], 1, Phase::Routed)), on(PODS[1], 2, fell_back)]),
        call(7, CallKind::Report, vec![ended(Report { id: 4, phase: Phase::Refused, ..Report::default() })]),
        heartbeat(8, live()),
    ];
    for seed in 0..2000 {
        let (mut rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let mut arrivals: Vec<_> = calls.iter().flat_map(|call| vec![call; rng.usize(..3)]).collect();
        rng.shuffle(&mut arrivals);
        let (early, late) = arrivals.split_at(rng.usize(..=arrivals.len()));
        early.iter().for_each(|call| drop(rig.call(call)));
        rig.call(&heartbeat(9, live()));
        rig.call(&heartbeat(10, live()));
        assert_eq!(rig.in_flight(), [0, 2], "seed {seed}");
        late.iter().for_each(|call| drop(rig.call(call)));
        assert_eq!((rig.in_flight(), rig.scheduler.open_requests()), (vec![0, 2], 2), "seed {seed}");
    }
}

#[test]
fn a_final_report_counts_once_however_often_and_however_late_it_comes() {
    let last = |id| Report {
        account: Some(Account { work: Work::Inference, prompt_tokens: id as u32, ..Account::default() }),
        end: Some(End { status: 200, complete: true, has_output: true, ..End::default() }),
        ..on(PODS[0], id, Phase::Routed)
    };
    let mut rig = Rig::new();
    rig.call(&ask(1, 1));
    rig.call(&ask(2, 2));
    (3..10).for_each(|seq| drop(rig.call(&heartbeat(seq, vec![last(1), on(PODS[0], 2, Phase::Routed)]))));
    // The VM is frozen for a minute. An earlier sidecar routed the third request.
    (0..60).for_each(|_| _ = rig.a_second_passes());
    (10..20).for_each(|seq| drop(rig.call(&heartbeat(seq, vec![last(1), last(2), last(3)]))));
    assert_eq!((&*rig.charges.0.lock(), rig.in_flight()), (&vec![1, 2, 3], vec![0, 0]));
}

#[test]
fn a_release_does_not_touch_the_next_server_at_the_same_address() {
    let mut rig = Rig::new();
    let address: SocketAddr = PODS[0].parse().unwrap();
    let pool = |incarnation| Event::Endpoints(vec![Endpoint { incarnation, ..Endpoint::new("pod", address) }]);
    rig.scheduler.tell(pool(1));
    rig.call(&ask(1, 1));
    rig.scheduler.tell(pool(2));
    rig.call(&ask(2, 2));
    rig.call(&call(3, CallKind::Report, vec![ended(on(PODS[0], 1, Phase::Routed))]));
    assert_eq!(rig.in_flight(), [1]);
}

#[test]
fn a_waiting_request_that_is_not_known_is_asked_for_again() {
    let waiting = Report { id: 7, phase: Phase::Waiting, ..Report::default() };
    let mut rig = Rig::new();
    assert_eq!(rig.call(&heartbeat(1, vec![waiting])), [(7, Verdict::Unknown)]);
    assert!(matches!(rig.call(&ask(2, 7))[..], [(7, Verdict::Route(_))]));
}

#[test]
fn only_a_vm_that_dies_alone_has_the_filter_reloaded() {
    let reloads = |alive: &dyn Fn(u64) -> Vec<u64>| {
        let mut rig = Rig::new();
        (1..30).find_map(|second| {
            for vm in alive(second) {
                rig.call(&Call {
                    vm,
                    ..call(second, CallKind::Heartbeat(Heartbeat { generation: 5, siblings: 2 }), vec![])
                });
            }
            rig.a_second_passes()
        })
    };
    assert_eq!(reloads(&|second| if second < 9 { vec![1, 2] } else { vec![1] }), Some(5));
    assert_eq!(reloads(&|_| vec![1]), Some(5), "it died before this sidecar started");
    assert_eq!(reloads(&|second| if second < 9 { vec![1, 2] } else { vec![] }), None, "Envoy stopped");
    assert_eq!(reloads(&|second| if second < 9 { vec![1, 2] } else { vec![3, 4] }), None, "Envoy restarted");
}
