//! Any sequence of events keeps the requests in flight and the queue exact.

use std::collections::{BTreeMap, BTreeSet};

use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use usher_picker::*;

use crate::rig::*;

const PODS: usize = 4;

#[derive(Clone, Debug)]
enum Step {
    Send(Request),
    Adopt {
        request: u64,
        pod: usize,
        bytes: u32,
    },
    Served {
        request: u64,
        pod: usize,
    },
    FirstByte {
        request: u64,
        ms: u64,
    },
    End {
        request: u64,
        outcome: Outcome,
    },
    /// The incarnation of each pod that is present.
    Pool([Option<u64>; PODS]),
    Show(usize, Metrics),
    Refusing(usize, bool),
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    use Ending::*;
    let count = || prop::option::of(select(vec![0, 1, 2, 5_000, u32::MAX]));
    let messages = prop::collection::vec((0..3u64, select(vec![0, 50, 3_000, 300_000])), 0..4);
    let send = (messages, -1..2, 0..3u64, any::<bool>(), prop::option::weighted(0.2, 0..PODS)).prop_map(
        |(messages, priority, tenant, streamed, pod)| {
            let subset = pod.map(|pod| vec![address(pod)]);
            Step::Send(Request { priority, tenant, streamed, subset, ..chat(&messages) })
        },
    );
    let ending = select(vec![Served, Served, Rejected, ModelNotFound, Failed, Unreachable, Abandoned]);
    let outcome =
        (ending, count(), count(), count()).prop_map(|(ending, prompt_tokens, cached_tokens, output_tokens)| Outcome {
            ending,
            duration: Some(ms(7)),
            chunks: 3,
            usage: Usage { prompt_tokens, cached_tokens, output_tokens },
        });
    let usage = prop::option::of(select(vec![0.0, 0.5, 1.0, -3.0, f64::NAN]));
    let metrics = (count(), count(), usage, count()).prop_map(|(waiting, running, kv_usage, kv_tokens)| Metrics {
        waiting,
        running,
        kv_usage,
        kv_tokens: kv_tokens.map(u64::from),
        ..Metrics::default()
    });
    let request = || 1..30u64;
    prop_oneof![
        6 => send,
        1 => (request(), 0..PODS, 0..99_999u32).prop_map(|(request, pod, bytes)| Step::Adopt { request, pod, bytes }),
        1 => (request(), 0..PODS).prop_map(|(request, pod)| Step::Served { request, pod }),
        3 => (request(), 0..9_999u64).prop_map(|(request, ms)| Step::FirstByte { request, ms }),
        4 => (request(), outcome).prop_map(|(request, outcome)| Step::End { request, outcome }),
        1 => prop::array::uniform(prop::option::weighted(0.7, 0..2u64)).prop_map(Step::Pool),
        2 => (0..PODS, metrics).prop_map(|(pod, metrics)| Step::Show(pod, metrics)),
        1 => (0..PODS, any::<bool>()).prop_map(|(pod, refusing)| Step::Refusing(pod, refusing)),
        2 => select(vec![0, 1, 80, 2_500, 11_000]).prop_map(Step::Wait),
    ]
}

/// The plainest possible account of where each request is.
#[derive(Default)]
struct Model {
    waiting: BTreeSet<RequestId>,
    /// The pod, and how many times it had restarted.
    assigned: BTreeMap<RequestId, (usize, u32)>,
    incarnations: [u64; PODS],
    restarts: [u32; PODS],
}

impl Model {
    fn assign(&mut self, id: RequestId, pod: usize) {
        self.waiting.remove(&id);
        if self.assigned.get(&id).is_none_or(|assigned| assigned.0 != pod) {
            self.assigned.insert(id, (pod, self.restarts[pod]));
        }
    }

    fn apply(&mut self, rig: &mut Rig, step: Step) {
        let id = |serial| RequestId { origin: 1, serial };
        match step {
            Step::Send(request) => drop(self.waiting.insert(rig.send(request))),
            Step::Adopt { request, pod, bytes } => {
                let id = if self.waiting.contains(&id(request)) { id(request) } else { rig.new_id() };
                self.assign(id, pod);
                let load = Adopted { body_bytes: bytes.into(), remote: bytes % 2 == 0, ..Adopted::default() };
                rig.tell(Event::Adopt { id, address: address(pod), load });
            }
            Step::Served { request, pod } => {
                if self.assigned.contains_key(&id(request)) {
                    self.assign(id(request), pod);
                }
                rig.tell(Event::Served { id: id(request), address: address(pod) });
            }
            Step::FirstByte { request, ms: after } => {
                rig.tell(Event::FirstByte { id: id(request), after: Some(ms(after)) });
            }
            Step::End { request, outcome } => {
                self.waiting.remove(&id(request));
                self.assigned.remove(&id(request));
                rig.tell(Event::End { id: id(request), outcome });
            }
            Step::Pool(pods) => {
                let present = pods.into_iter().enumerate().filter_map(|(pod, incarnation)| Some((pod, incarnation?)));
                let endpoints = present.map(|(pod, incarnation)| {
                    self.restarts[pod] +=
                        u32::from(std::mem::replace(&mut self.incarnations[pod], incarnation) != incarnation);
                    Endpoint { incarnation, ..endpoint(pod) }
                });
                rig.tell(Event::Pool(endpoints.collect()));
            }
            Step::Show(pod, metrics) => rig.show(pod, metrics),
            Step::Refusing(pod, refusing) => rig.tell(Event::Refusing { address: address(pod), refusing }),
            Step::Wait(duration) => rig.wait(ms(duration)),
        }
        self.waiting.retain(|id| !rig.refusals.contains_key(id));
        for id in std::mem::take(&mut rig.order) {
            assert!(self.waiting.contains(&id), "{id:?} was routed though it did not wait");
            assert!(rig.routes[&id].candidates.iter().all(|candidate| candidate.cost.is_finite()));
            self.assign(id, rig.pod_of(id));
        }
    }

    fn check(&self, rig: &Rig) {
        assert_eq!(rig.picker.in_flight(), self.assigned.len());
        assert_eq!(rig.picker.queue(rig.now).requests, self.waiting.len());
        assert!(self.waiting.len() <= 8);
        for view in rig.views() {
            let pod = number(view.address);
            let expected = self.assigned.values().filter(|&&assigned| assigned == (pod, self.restarts[pod])).count();
            assert_eq!(view.in_flight as usize, expected);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn counts_stay_exact_and_every_request_gets_one_verdict(
        policy in prop_oneof![Just(Policy::Usher), select(Policy::ALL.to_vec())],
        steps in prop::collection::vec(step(), 1..150),
    ) {
        let queue = QueueLimits { max_requests: 8, max_wait: 20 * SECOND, empty_pool_wait: SECOND, ..QueueLimits::default() };
        let mut rig = Rig::with(Config { policy, queue, ..Config::default() }, PODS);
        let mut model = Model::default();
        for step in steps.into_iter().chain([Step::Wait(20_000)]) {
            model.apply(&mut rig, step);
            model.check(&rig);
        }
        prop_assert!(model.waiting.is_empty());
        model.assigned.into_keys().for_each(|id| rig.end(id, Ending::Abandoned));
        prop_assert!(rig.in_flight().iter().all(|&count| count == 0));
        prop_assert_eq!(rig.picker.next_deadline(), None);
    }
}
