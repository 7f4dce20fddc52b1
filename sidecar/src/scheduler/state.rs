//! What is under the scheduler's lock: the picker, and the requests that came through this gateway.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use tokio::sync::{Notify, watch};
use usher_picker::{Adopted, Effect, Event, Input, Outcome, Output, Pick, Picker, RANKED, Refusal, Request, RequestId};
use usher_wire::{Annotations, Fallback, Route, Verdict};

use super::{
    notice::Notice,
    observer::Observer,
    request::{Arrival, Finish, RequestState},
};

/// Takes the verdict on a request that had to wait. It is called under the scheduler's lock.
pub type Later = Box<dyn FnOnce(Verdict) + Send>;

/// How the state wakes the tasks that act on it from outside the lock.
#[derive(Debug, Default)]
pub struct Wakers {
    /// The picker wants a tick sooner than the alarm is set for.
    pub alarm: Notify,
    /// The filters' settings are out of date.
    pub settings: Notify,
    pub model_refresh: watch::Sender<()>,
}

pub struct State {
    picker: Picker,
    observers: Vec<Arc<dyn Observer>>,
    wakers: Arc<Wakers>,
    /// Shared with readers. A request that changes while it is being read is copied.
    requests: HashMap<RequestId, Arc<RequestState>>,
    undecided: HashMap<RequestId, Undecided>,
    /// The verdict on the request that is arriving, if it gets one at once.
    at_once: Option<Verdict>,
    notices: Vec<Notice>,
    /// Threads read the clock before they get the lock, and the picker's time must not run backwards.
    now: Instant,
    alarm: Option<Instant>,
}

struct Undecided {
    route: Route,
    annotate: bool,
    later: Option<Later>,
}

impl State {
    pub fn new(picker: Picker, observers: Vec<Arc<dyn Observer>>, wakers: Arc<Wakers>) -> Self {
        Self {
            picker,
            observers,
            wakers,
            requests: HashMap::default(),
            undecided: HashMap::default(),
            at_once: None,
            notices: Vec::new(),
            now: Instant::now(),
            alarm: None,
        }
    }

    pub fn picker(&self) -> &Picker {
        &self.picker
    }

    pub fn requests(&self) -> impl ExactSizeIterator<Item = (&RequestId, &Arc<RequestState>)> {
        self.requests.iter()
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    pub fn arrive(&mut self, id: RequestId, arrival: Arrival, now: Instant, later: impl FnOnce() -> Later) -> Verdict {
        let Arrival { tracked, route, details, annotate } = arrival;
        let (request, started) = (tracked.request.clone(), Instant::now());
        self.requests.insert(id, tracked.into());
        self.undecided.insert(id, Undecided { route, annotate, later: None });
        self.tell(Input::Arrive { id, request, details }, now);
        let took = started.elapsed();
        self.observe(|observer| observer.decided(took));
        if let Some(undecided) = self.undecided.get_mut(&id) {
            undecided.later = Some(later());
        }
        self.at_once.take().unwrap_or(Verdict::Wait)
    }

    pub fn follow(&mut self, id: RequestId, body_bytes: u64, fallback: Option<Fallback>, now: Instant) {
        let unseen = || RequestState::new(Request { body_bytes, ..Request::default() }, now).into();
        let tracked = Arc::make_mut(self.requests.entry(id).or_insert_with(unseen));
        tracked.fallback = fallback;
        // A verdict that came too late does not count, and nobody is to blame that the request went elsewhere.
        let assigned = tracked.endpoint.take().is_some();
        if self.undecided.remove(&id).is_some() || assigned {
            self.observe(|observer| observer.unassigned(id));
            self.tell(Event::End { id, outcome: Outcome::default() }, now);
        }
    }

    pub fn locate(&mut self, id: RequestId, address: SocketAddr, now: Instant) {
        let Some(tracked) = self.requests.get_mut(&id).filter(|tracked| tracked.endpoint != Some(address)) else {
            return;
        };
        Arc::make_mut(tracked).endpoint = Some(address);
        let event = if tracked.pick.is_some() && tracked.fallback.is_none() {
            Event::Served { id, address }
        } else {
            let Request { prompt, body_bytes, .. } = tracked.request.clone();
            Event::Adopt { id, address, load: Adopted { prompt, body_bytes, remote: false } }
        };
        self.observers.iter().for_each(|observer| observer.assigned(id, tracked));
        self.tell(event, now);
    }

    pub fn first_byte(&mut self, id: RequestId, after: Duration, now: Instant) {
        let Some(tracked) = self.requests.get_mut(&id).filter(|tracked| tracked.first_byte.is_none()) else { return };
        Arc::make_mut(tracked).first_byte = Some(after);
        self.observers.iter().for_each(|observer| observer.first_byte(id, tracked));
        self.tell(Event::FirstByte { id, after: Some(after) }, now);
    }

    pub fn end(&mut self, id: RequestId, finish: Finish, now: Instant) {
        self.undecided.remove(&id);
        if self.close(id, &finish) {
            self.tell(Input::End { id, outcome: finish.outcome, status: finish.status }, now);
        }
    }

    pub fn tell(&mut self, input: impl Into<Input>, now: Instant) {
        self.now = self.now.max(now);
        let outputs: Vec<_> = self.picker.process(input.into(), self.now).collect();
        outputs.into_iter().for_each(|output| self.apply(output));
        if let Some(deadline) = self.picker.next_deadline()
            && self.alarm.is_none_or(|alarm| deadline < alarm)
        {
            self.alarm = Some(deadline);
            self.wakers.alarm.notify_one();
        }
    }

    pub fn set_alarm(&mut self) -> Option<Instant> {
        self.alarm = self.picker.next_deadline();
        self.alarm
    }

    fn apply(&mut self, output: Output) {
        match output {
            Output::Effect(Effect::Route { id, pick }) => self.route(id, pick),
            Output::Effect(Effect::Refuse { id, refusal }) => self.refuse(id, refusal),
            Output::Effect(Effect::RefreshModels) => self.wakers.model_refresh.send_replace(()),
            Output::Effect(Effect::ModelMapChanged) => self.wakers.settings.notify_one(),
            change => self.notices.push(Notice::Change(change)),
        }
    }

    fn route(&mut self, id: RequestId, pick: Pick) {
        let Some(Undecided { mut route, annotate, later }) = self.undecided.remove(&id) else { return };
        let Some((tracked, best)) = self.requests.get_mut(&id).zip(pick.candidates.first()) else { return };
        let ranked = pick.candidates.iter().take(RANKED);
        route.destinations = usher_wire::destinations(ranked.clone().map(|candidate| candidate.address));
        route.note = annotate.then(|| Annotations {
            pods: ranked.map(|candidate| candidate.name.to_string()).collect(),
            wait_ms: pick.waited.as_millis() as u64,
            predicted_cached_tokens: best.cached_tokens,
        });
        let request = Arc::make_mut(tracked);
        (request.endpoint, request.pick) = (Some(best.address), Some(pick));
        self.notices.extend(Notice::requests_are_logged().then(|| Notice::Picked(tracked.clone())));
        self.observers.iter().for_each(|observer| observer.assigned(id, tracked));
        self.deliver(Verdict::Route(route), later);
    }

    fn refuse(&mut self, id: RequestId, Refusal { reason, retry_after }: Refusal) {
        let Some(Undecided { later, .. }) = self.undecided.remove(&id) else { return };
        self.close(id, &Finish { status: Some(reason.status()), refusal: Some(reason), ..Finish::default() });
        let refusal = usher_wire::Refusal {
            status: reason.status(),
            retry_after_s: (retry_after.as_secs_f64().ceil() as u32).max(1),
            code: reason.code().into(),
            message: reason.message().into(),
        };
        self.deliver(Verdict::Refuse(refusal), later);
    }

    fn deliver(&mut self, verdict: Verdict, later: Option<Later>) {
        match later {
            Some(later) => later(verdict),
            None => self.at_once = Some(verdict),
        }
    }

    /// Forgets a request, and says whether it was known.
    fn close(&mut self, id: RequestId, finish: &Finish) -> bool {
        let Some(tracked) = self.requests.remove(&id) else { return false };
        self.observe(|observer| observer.finished(id, &tracked, finish));
        if Notice::requests_are_logged() {
            self.notices.push(Notice::Ended { request: tracked, status: finish.status, ending: finish.outcome.ending });
        }
        true
    }

    fn observe(&self, tell: impl Fn(&dyn Observer)) {
        self.observers.iter().for_each(|observer| tell(observer.as_ref()));
    }
}
