//! Any sequence of events keeps the counts, the queue, the backlog, the prefix index and the models true.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Instant,
};

use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use usher_picker::*;

use crate::rig::*;

const PODS: usize = 4;
const MODELS: [&str; 3] = ["a", "b", "c"];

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
    /// The models that a pod lists.
    List(usize, Vec<&'static str>),
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    use Ending::*;
    let count = || prop::option::of(select(vec![0, 1, 2, 5_000, u32::MAX]));
    let messages = prop::collection::vec((0..3u64, select(vec![0, 50, 3_000, 300_000])), 0..4);
    let (pod, model) = (prop::option::weighted(0.2, 0..PODS), prop::option::of(select(&MODELS)));
    let send = (messages, -1..2, 0..3u64, any::<bool>(), pod, model).prop_map(
        |(messages, priority, tenant, streamed, pod, model)| {
            let (subset, model) = (pod.map(|pod| vec![address(pod)]), model.map(Arc::from));
            Step::Send(Request { priority, tenant, streamed, subset, model, ..chat(&messages) })
        },
    );
    let ending = select(vec![Served, Served, Rejected, ModelNotFound, Failed, Unreachable, Abandoned]);
    let outcome =
        (ending, count(), count(), count()).prop_map(|(ending, prompt_tokens, cached_tokens, output_tokens)| Outcome {
            ending,
            duration: Some(ms(7)),
            estimated_output_tokens: 3,
            status: None,
            lacks_rank: cached_tokens.is_none(),
            called_tool: false,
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
        1 => (0..PODS, prop::collection::vec(select(&MODELS), 0..4)).prop_map(|(pod, list)| Step::List(pod, list)),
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
    prompts: BTreeMap<RequestId, Arc<Prompt>>,
    parked_until: BTreeMap<RequestId, Instant>,
    answered: BTreeSet<RequestId>,
    /// The pods, with their restarts, on which a request has ended in a way that may leave its prompt cached.
    may_have_cached: BTreeSet<(usize, u32)>,
    lists: [Vec<&'static str>; PODS],
    /// The pods that have ever answered "not found".
    denied: BTreeSet<usize>,
    model_map: Vec<(Arc<str>, Vec<SocketAddr>)>,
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
            Step::Send(request) => {
                let (prompt, may_park, id) = (request.prompt.clone(), request.model.is_some(), rig.send(request));
                self.parked_until.extend(may_park.then_some((id, rig.now + MODEL_WAIT)));
                self.prompts.insert(id, prompt);
                self.waiting.insert(id);
            }
            Step::Adopt { request, pod, bytes } => {
                let id = if self.waiting.contains(&id(request)) { id(request) } else { rig.new_id() };
                self.assign(id, pod);
                let request = Request { body_bytes: bytes.into(), ..Request::default() };
                rig.tell(Event::Adopt { id, address: address(pod), request, is_remote: bytes % 2 == 0 });
            }
            Step::Served { request, pod } => {
                if self.assigned.contains_key(&id(request)) {
                    self.assign(id(request), pod);
                }
                rig.tell(Event::Served { id: id(request), address: address(pod), may_have_failed: false });
            }
            Step::FirstByte { request, ms: after } => {
                self.answered.extend(Some(id(request)).filter(|id| self.assigned.contains_key(id)));
                rig.tell(Event::FirstByte { id: id(request), after: Some(ms(after)) });
            }
            Step::End { request, outcome } => {
                self.waiting.remove(&id(request));
                match (self.assigned.remove(&id(request)), outcome.ending) {
                    (Some(server), Ending::Served | Ending::Abandoned) => drop(self.may_have_cached.insert(server)),
                    (Some((pod, _)), Ending::ModelNotFound) => drop(self.denied.insert(pod)),
                    _ => {}
                }
                rig.tell(Event::End { id: id(request), outcome });
            }
            Step::Pool(pods) => {
                let present = pods.into_iter().enumerate().filter_map(|(pod, incarnation)| Some((pod, incarnation?)));
                let endpoints = present.map(|(pod, incarnation)| {
                    if std::mem::replace(&mut self.incarnations[pod], incarnation) != incarnation {
                        self.restarts[pod] += 1;
                        self.lists[pod].clear();
                    }
                    Endpoint { incarnation, ..endpoint(pod) }
                });
                rig.tell(Event::Endpoints(endpoints.collect()));
            }
            Step::Show(pod, metrics) => rig.show(pod, metrics),
            Step::Refusing(pod, refusing) => rig.tell(Event::Refusing { address: address(pod), refusing }),
            Step::List(pod, names) => {
                let models = names.iter().map(|&name| usher_picker::Model::named(name)).collect();
                rig.tell(Event::Models { address: address(pod), models: Some(models) });
                if rig.views().iter().any(|view| view.address == address(pod)) {
                    self.lists[pod] = names;
                }
            }
            Step::Wait(duration) => rig.wait(ms(duration)),
        }
        self.waiting.retain(|id| !rig.refusals.contains_key(id));
        for id in std::mem::take(&mut rig.order) {
            assert!(self.waiting.contains(&id), "{id:?} was routed though it did not wait");
            assert!(rig.routes[&id].candidates.iter().all(|candidate| candidate.cost.is_finite()));
            self.assign(id, rig.pod_of(id));
        }
    }

    fn check_counts(&self, rig: &Rig) {
        assert_eq!(rig.picker.in_flight(), self.assigned.len());
        assert_eq!(rig.picker.queue(rig.now).requests, self.waiting.len());
        // A request for a model that no pod lists waits outside the queue, and only for a moment.
        assert!(
            self.waiting.iter().filter(|id| self.parked_until.get(id).is_none_or(|&end| end < rig.now)).count() <= 8
        );
        for view in rig.views() {
            let pod = number(view.address);
            let expected = self.assigned.values().filter(|&&assigned| assigned == (pod, self.restarts[pod])).count();
            assert_eq!(view.in_flight as usize, expected);
        }
    }

    fn on(&self, pod: usize) -> impl Iterator<Item = &RequestId> {
        self.assigned.iter().filter(move |&(_, &server)| server == (pod, self.restarts[pod])).map(|(id, _)| id)
    }

    fn check_backlog_and_index(&self, rig: &Rig, policy: Policy) {
        for view in rig.views() {
            let pod = number(view.address);
            let probe = rig.picker.explain(&only_on(pod, Request::default()), rig.now);
            if policy == Policy::Usher && self.on(pod).all(|id| self.answered.contains(id)) {
                let (name, wait) = probe.candidates[0].terms[0];
                assert!(name == Term::Queue && wait < 1e-3, "{wait} ms of prefill on pod {pod}, which has none");
            }
            for prompt in self.on(pod).filter_map(|id| self.prompts.get(id)) {
                let again = only_on(pod, Request { prompt: prompt.clone(), ..Request::default() });
                let explanation = rig.picker.explain(&again, rig.now);
                assert_eq!(explanation.candidates[0].cached_tokens, explanation.prompt_tokens, "a prompt in flight");
            }
            if self.on(pod).count() == 0 && !self.may_have_cached.contains(&(pod, self.restarts[pod])) {
                assert_eq!(view.indexed_tokens, 0, "pod {pod} has computed nothing");
            }
        }
    }

    fn check_models(&mut self, rig: &mut Rig) {
        let map = rig.picker.snapshot(rig.now).model_map();
        let announced = std::mem::take(&mut rig.notices).contains(&Effect::ModelMapChanged);
        assert!(announced || map == self.model_map, "the map changed in silence");
        let members: Vec<_> = rig.views().iter().map(|view| number(view.address)).collect();
        for name in MODELS.into_iter().filter(|name| members.iter().any(|&pod| self.lists[pod].contains(name))) {
            let mapped = map.iter().find(|(model, _)| **model == *name);
            let serving = mapped.map_or(members.clone(), |(_, pods)| pods.iter().copied().map(number).collect());
            let eligible = rig.eligible(&Request { model: Some(name.into()), ..Request::default() });
            assert!(eligible.iter().all(|pod| serving.contains(pod)), "{name}: {eligible:?} of {serving:?}");
            for &pod in members.iter().filter(|&&pod| self.denied.is_empty() && !self.lists[pod].is_empty()) {
                assert_eq!(serving.contains(&pod), self.lists[pod].contains(&name), "{name} on pod {pod}");
            }
        }
        self.model_map = map;
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn the_state_stays_true_and_every_request_gets_one_verdict(
        policy in prop_oneof![Just(Policy::Usher), select(Policy::ALL.to_vec())],
        steps in prop::collection::vec(step(), 1..150),
    ) {
        let queue = QueueLimits { max_requests: 8, max_wait: 20 * SECOND, empty_pool_wait: SECOND, ..QueueLimits::default() };
        let mut rig = Rig::with(Config { policy, queue, ..Config::default() }, PODS);
        let mut model = Model::default();
        for step in steps.into_iter().chain([Step::Wait(20_000)]) {
            model.apply(&mut rig, step);
            model.check_counts(&rig);
            model.check_backlog_and_index(&rig, policy);
            model.check_models(&mut rig);
        }
        prop_assert!(model.waiting.is_empty());
        model.assigned.into_keys().for_each(|id| rig.end(id, Ending::Abandoned));
        prop_assert!(rig.in_flight().iter().all(|&count| count == 0));
        prop_assert_eq!(rig.picker.next_deadline(), None);
    }
}
