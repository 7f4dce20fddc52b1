//! A picker with a clock that the test moves, and a record of its verdicts.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use usher_api::{
    Head,
    request::{Occasion, Rules, Writer},
};
use usher_picker::{
    BLOCK_BYTES,
    intake::{Inspected, Intake},
    *,
};

pub const SECOND: Duration = Duration::from_secs(1);

pub fn ms(ms: u64) -> Duration {
    Duration::from_millis(ms)
}

pub fn address(pod: usize) -> SocketAddr {
    SocketAddr::from(([10, 0, (pod / 256) as u8, pod as u8], 8000))
}

pub fn number(address: SocketAddr) -> usize {
    let SocketAddr::V4(address) = address else { panic!("not one of the rig's: {address}") };
    address.ip().to_bits() as usize & 0xffff
}

pub fn endpoint(pod: usize) -> Endpoint {
    Endpoint::new(format!("llm/pod-{pod}"), address(pod))
}

/// A prompt made of messages, each given as what it says and its size in bytes.
pub fn prompt(messages: &[(u64, u32)]) -> Arc<Prompt> {
    let pieces = messages.iter().flat_map(|&(text, bytes)| {
        (0..bytes).step_by(BLOCK_BYTES as usize).map(move |at| (text, (bytes - at).min(BLOCK_BYTES)))
    });
    Arc::new(Prompt::chain(0, pieces))
}

pub fn chat(messages: &[(u64, u32)]) -> Request {
    let prompt = prompt(messages);
    Request { body_bytes: prompt.bytes().into(), prompt, streamed: true, ..Request::default() }
}

pub fn inspect(rules: Rules, path: &str, headers: &[(&str, &str)], body: &str) -> Inspected {
    let headers = [(":method", "POST"), (":path", path)].into_iter().chain(headers.iter().copied());
    let head = Head::read(headers.map(|(name, value)| (name, value.as_bytes())));
    let intake = Intake { rules, ..Intake::default() };
    intake
        .inspect(&head, (body.as_bytes(), &Default::default()), Occasion::default(), |_| Ok(Writer::NotOnRecord))
        .unwrap()
}

pub fn for_path(path: &str, request: Request) -> Request {
    let Request { is_auxiliary, generation, .. } = inspect(Rules::default(), path, &[], "{}").request;
    Request { is_auxiliary, generation, ..request }
}

pub fn only_on(pod: usize, request: Request) -> Request {
    Request { subset: Some(vec![address(pod)]), ..request }
}

pub fn page(running: u32, waiting: u32, kv_usage: f64) -> Metrics {
    Metrics { running: Some(running), waiting: Some(waiting), kv_usage: Some(kv_usage), ..Metrics::default() }
}

pub struct Rig {
    pub picker: Picker,
    pub now: Instant,
    pub routes: BTreeMap<RequestId, Pick>,
    pub refusals: BTreeMap<RequestId, Refusal>,
    /// The routed requests, in order.
    pub order: Vec<RequestId>,
    /// The other effects.
    pub notices: Vec<Effect>,
    pub changes: Vec<ServerChange>,
    pub waits: Vec<(RequestId, WaitReason)>,
    /// Pages that are scraped again every half second.
    pages: BTreeMap<usize, Metrics>,
    /// Pods whose pages are true, and how many requests each runs at once.
    slots: BTreeMap<usize, u32>,
    /// Whether the responses that [`Self::finish`] reports end in a call of a tool.
    pub calls_tools: bool,
    /// The first so many pods only prefill.
    pub prefillers: usize,
    next_scrape: Instant,
    serial: u64,
}

impl Rig {
    pub fn new(pods: usize) -> Self {
        Self::with(Config::default(), pods)
    }

    pub fn with(config: Config, pods: usize) -> Self {
        Self::seeded(config, pods, 1)
    }

    pub fn seeded(config: Config, pods: usize, seed: u64) -> Self {
        let now = Instant::now();
        let mut rig = Self {
            picker: Picker::new(usher_picker::Config { seed, ..config }),
            now,
            routes: BTreeMap::new(),
            refusals: BTreeMap::new(),
            order: Vec::new(),
            notices: Vec::new(),
            changes: Vec::new(),
            waits: Vec::new(),
            pages: BTreeMap::new(),
            slots: BTreeMap::new(),
            calls_tools: false,
            prefillers: 0,
            next_scrape: now,
            serial: 0,
        };
        rig.set_pool(0..pods);
        rig
    }

    /// Every pod has shown that it prefills one prompt at a time, so that requests may be held for it.
    pub fn proven(mut self) -> Self {
        for pod in self.views().iter().map(|view| number(view.address)) {
            for _ in 0..16 {
                let requests = [(); 2].map(|()| only_on(pod, self.unrelated(16_000)));
                let [first, second] = requests.map(|request| self.send(request));
                let third = only_on(pod, self.unrelated(1_000));
                let third = self.send(third);
                self.wait(ms(230));
                for (id, after) in [(first, 115), (second, 225), (third, 230)] {
                    self.tell(Event::FirstByte { id, after: Some(ms(after)) });
                    self.end(id, Ending::Abandoned);
                }
            }
        }
        (self.routes, self.order) = Default::default();
        self
    }

    pub fn tell(&mut self, event: Event) {
        for effect in self.picker.handle(event, self.now) {
            if let Effect::Route { id, .. } | Effect::Refuse { id, .. } = &effect {
                assert!(!self.routes.contains_key(id) && !self.refusals.contains_key(id), "two verdicts for {id:?}");
            }
            match effect {
                Effect::Route { id, pick } => {
                    self.order.push(id);
                    self.routes.insert(id, pick);
                }
                Effect::Refuse { id, refusal } => drop(self.refusals.insert(id, refusal)),
                Effect::Waiting { id, reason } => self.waits.push((id, reason)),
                Effect::Changed { change, .. } => self.changes.push(change),
                notice => self.notices.push(notice),
            }
        }
    }

    pub fn set_pool(&mut self, pods: impl IntoIterator<Item = usize>) {
        let role = |pod| if pod < self.prefillers { Role::Prefill } else { Role::Decode };
        let endpoints = pods.into_iter().map(|pod| Endpoint { role: role(pod), ..endpoint(pod) }).collect();
        self.tell(Event::Endpoints(endpoints));
    }

    /// The pod shows this page from now on.
    pub fn show(&mut self, pod: usize, metrics: Metrics) {
        self.slots.remove(&pod);
        self.pages.insert(pod, metrics.clone());
        self.tell(Event::Scraped { address: address(pod), pages: vec![metrics] });
    }

    /// From now on the pod runs so many of its requests, queues the rest, and says so.
    pub fn limit(&mut self, pod: usize, slots: u32) {
        self.slots.insert(pod, slots);
        let requests = self.views().iter().find(|view| view.address == address(pod)).map_or(0, |view| view.in_flight);
        let metrics = Metrics { kv_usage: None, ..page(requests.min(slots), requests.saturating_sub(slots), 0.0) };
        self.tell(Event::Scraped { address: address(pod), pages: vec![metrics] });
    }

    pub fn hang_metrics(&mut self, pod: usize) {
        self.slots.remove(&pod);
        self.pages.remove(&pod);
    }

    pub fn wait(&mut self, duration: Duration) {
        let end = self.now + duration;
        loop {
            let deadline = self.picker.next_deadline();
            assert!(deadline.is_none_or(|deadline| deadline > self.now), "a deadline in the past would spin");
            let next = deadline.map_or(self.next_scrape, |deadline| deadline.min(self.next_scrape));
            self.now = next.min(end);
            if next > end {
                return;
            } else if deadline == Some(next) {
                self.tell(Event::Tick);
            } else {
                self.next_scrape += ms(500);
                self.pages.clone().into_iter().for_each(|(pod, metrics)| self.show(pod, metrics));
                self.slots.clone().into_iter().for_each(|(pod, slots)| self.limit(pod, slots));
            }
        }
    }

    pub fn new_id(&mut self) -> RequestId {
        self.serial += 1;
        RequestId { origin: 1, serial: self.serial }
    }

    pub fn send(&mut self, request: Request) -> RequestId {
        let id = self.new_id();
        self.tell(Event::Arrive { id, request });
        id
    }

    /// A request that shares nothing with any other.
    pub fn unrelated(&mut self, bytes: u32) -> Request {
        chat(&[(u64::MAX - self.new_id().serial, bytes)])
    }

    pub fn send_unrelated(&mut self, count: usize, bytes: u32) -> Vec<RequestId> {
        let requests: Vec<_> = (0..count).map(|_| self.unrelated(bytes)).collect();
        requests.into_iter().map(|request| self.send(request)).collect()
    }

    pub fn is_waiting(&self, id: RequestId) -> bool {
        !self.routes.contains_key(&id) && !self.refusals.contains_key(&id)
    }

    #[track_caller]
    pub fn pod_of(&self, id: RequestId) -> usize {
        number(self.routes.get(&id).expect("the request was not routed").candidates[0].address)
    }

    /// Every request that has been routed has had its first token.
    pub fn answer_all(&mut self) {
        self.order.clone().into_iter().for_each(|id| self.tell(Event::FirstByte { id, after: None }));
    }

    /// Plays a stream of 100 tokens, 10 ms apart, whose first takes so long. Returns its pod.
    #[track_caller]
    pub fn stream(&mut self, request: Request, first_token: Duration) -> usize {
        let id = self.send(request);
        self.wait(first_token);
        self.finish(id, Some(first_token), first_token + SECOND);
        self.pod_of(id)
    }

    /// Reports a response of 100 tokens.
    pub fn finish(&mut self, id: RequestId, first_token: Option<Duration>, whole: Duration) {
        let called_tool = self.calls_tools;
        self.tell(Event::FirstByte { id, after: first_token.or(Some(whole)) });
        let usage = Usage { output_tokens: Some(100), ..Usage::default() };
        self.tell(Event::End {
            id,
            outcome: Outcome {
                ending: Ending::Served,
                duration: Some(whole),
                estimated_output_tokens: 100,
                usage,
                called_tool,
                ..Default::default()
            },
        });
    }

    pub fn fail(&mut self, id: RequestId, status: u16) {
        let ending = if status < 500 { Ending::Rejected } else { Ending::Failed };
        self.tell(Event::End { id, outcome: Outcome { status: Some(status), ..ending.into() } });
    }

    /// One scrape of an idle pod.
    pub fn show_vitals(&mut self, pod: usize, edit: impl FnOnce(&mut Metrics)) {
        let mut vitals = page(0, 0, 0.0);
        edit(&mut vitals);
        self.tell(Event::Scraped { address: address(pod), pages: vec![vitals] });
    }

    pub fn ejected(&self) -> Vec<usize> {
        self.views().iter().filter(|view| view.ejected.is_some()).map(|view| number(view.address)).collect()
    }

    pub fn end(&mut self, id: RequestId, ending: Ending) {
        self.tell(Event::End { id, outcome: ending.into() });
    }

    /// Sends a request, which must not wait, lets it end, and returns its pod.
    #[track_caller]
    pub fn run(&mut self, request: Request, ending: Ending) -> usize {
        let id = self.send(request);
        let pod = self.pod_of(id);
        self.wait(ms(1));
        self.end(id, ending);
        pod
    }

    #[track_caller]
    pub fn serve(&mut self, request: Request) -> usize {
        self.run(request, Ending::Served)
    }

    pub fn ejections(&self) -> usize {
        self.changes.iter().filter(|change| matches!(change, ServerChange::Ejected(_))).count()
    }

    pub fn views(&self) -> Vec<EndpointView> {
        self.picker.snapshot(self.now).endpoints
    }

    pub fn in_flight(&self) -> Vec<u32> {
        self.views().iter().map(|view| view.in_flight).collect()
    }

    /// The pods that could serve a request, in order of number.
    pub fn eligible(&self, request: &Request) -> Vec<usize> {
        let candidates = self.picker.explain(request, self.now).candidates;
        let mut pods: Vec<_> = candidates.iter().map(|candidate| number(candidate.address)).collect();
        pods.sort_unstable();
        pods
    }

    pub fn cached_on(&self, pod: usize, request: &Request) -> u32 {
        self.picker.explain(&only_on(pod, request.clone()), self.now).candidates[0].cached_tokens
    }
}
