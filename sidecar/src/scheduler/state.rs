//! What is under the scheduler's lock: the picker, and the requests that came through this gateway.

use std::{
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use usher_picker::{Adopted, Effect, Event, Outcome, Pick, Picker, RANKED, Refusal, Request, RequestId};
use usher_wire::{Annotations, Fallback, FilterSettings, Route, Verdict};

use super::{Arrival, Finish, Observer, RequestState, Shared};

/// Takes the verdict on a request that had to wait. It is called under the scheduler's lock.
pub type Later = Box<dyn FnOnce(Verdict) + Send>;

pub struct State {
    picker: Picker,
    shared: Arc<Shared>,
    requests: HashMap<RequestId, RequestState>,
    undecided: HashMap<RequestId, Undecided>,
    /// The verdict on the request that is arriving, if it gets one at once.
    at_once: Option<Verdict>,
    settings: FilterSettings,
    /// Whether `settings` lags behind the picker. A pool that is starting changes them many times between two calls.
    settings_stale: bool,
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
    pub(super) fn new(picker: Picker, shared: Arc<Shared>) -> Self {
        Self {
            picker,
            shared,
            requests: HashMap::default(),
            undecided: HashMap::default(),
            at_once: None,
            settings: FilterSettings::default(),
            settings_stale: true,
            now: Instant::now(),
            alarm: None,
        }
    }

    pub fn picker(&self) -> &Picker {
        &self.picker
    }

    /// This gateway's requests that have not ended.
    pub fn requests(&self) -> impl ExactSizeIterator<Item = (&RequestId, &RequestState)> {
        self.requests.iter()
    }

    pub fn settings(&mut self) -> &FilterSettings {
        if std::mem::take(&mut self.settings_stale) {
            self.settings = super::settings(std::mem::take(&mut self.settings.headers), &self.picker);
        }
        &self.settings
    }

    /// Picks and assigns in one step. If the verdict is to wait, `later` makes what will be given the real one.
    pub fn arrive(&mut self, id: RequestId, arrival: Arrival, now: Instant, later: impl FnOnce() -> Later) -> Verdict {
        let Arrival { tracked, route, annotate } = arrival;
        let (request, started) = (tracked.request.clone(), Instant::now());
        self.requests.insert(id, tracked);
        self.undecided.insert(id, Undecided { route, annotate, later: None });
        self.tell(Event::Arrive { id, request }, now);
        let took = started.elapsed();
        self.observe(|observer| observer.decided(took));
        if let Some(undecided) = self.undecided.get_mut(&id) {
            undecided.later = Some(later());
        }
        self.at_once.take().unwrap_or(Verdict::Wait)
    }

    /// A request has left the gateway without this sidecar's verdict: it fell back, or an earlier sidecar routed it.
    pub fn follow(&mut self, id: RequestId, body_bytes: u64, fallback: Option<Fallback>, now: Instant) {
        let unseen = || RequestState::new(Request { body_bytes, ..Request::default() }, now);
        let tracked = self.requests.entry(id).or_insert_with(unseen);
        tracked.fallback = fallback;
        // A verdict that came too late does not count, and nobody is to blame that the request went elsewhere.
        let assigned = tracked.endpoint.take().is_some();
        if self.undecided.remove(&id).is_some() || assigned {
            self.tell(Event::End { id, outcome: Outcome::default() }, now);
        }
    }

    /// Envoy has sent the request to this endpoint.
    pub fn locate(&mut self, id: RequestId, address: SocketAddr, now: Instant) {
        let Some(tracked) = self.requests.get_mut(&id).filter(|tracked| tracked.endpoint != Some(address)) else {
            return;
        };
        tracked.endpoint = Some(address);
        let event = if tracked.pick.is_some() && tracked.fallback.is_none() {
            Event::Served { id, address }
        } else {
            let Request { prompt, body_bytes, .. } = tracked.request.clone();
            Event::Adopt { id, address, load: Adopted { prompt, body_bytes, remote: false } }
        };
        self.shared.observers.iter().for_each(|observer| observer.assigned(id, tracked));
        self.tell(event, now);
    }

    pub fn first_byte(&mut self, id: RequestId, after: Duration, now: Instant) {
        let Some(tracked) = self.requests.get_mut(&id).filter(|tracked| tracked.first_byte.is_none()) else { return };
        tracked.first_byte = Some(after);
        self.shared.observers.iter().for_each(|observer| observer.first_byte(id, tracked));
        self.tell(Event::FirstByte { id, after: Some(after) }, now);
    }

    pub fn end(&mut self, id: RequestId, finish: Finish, now: Instant) {
        self.undecided.remove(&id);
        if self.close(id, &finish) {
            self.tell(Event::End { id, outcome: finish.outcome }, now);
        }
    }

    pub fn tell(&mut self, event: Event, now: Instant) {
        self.now = self.now.max(now);
        let effects: Vec<_> = self.picker.handle(event, self.now).collect();
        effects.into_iter().for_each(|effect| self.apply(effect));
        if let Some(deadline) = self.picker.next_deadline()
            && self.alarm.is_none_or(|alarm| deadline < alarm)
        {
            self.alarm = Some(deadline);
            self.shared.alarm.notify_one();
        }
    }

    pub(super) fn set_alarm(&mut self) -> Option<Instant> {
        self.alarm = self.picker.next_deadline();
        self.alarm
    }

    pub(super) fn want_headers(&mut self, headers: Vec<String>) {
        self.settings.headers = headers;
        self.settings_stale = true;
    }

    fn apply(&mut self, effect: Effect) {
        match effect {
            Effect::Route { id, pick } => self.route(id, pick),
            Effect::Refuse { id, refusal } => self.refuse(id, refusal),
            Effect::Ejected { name, address, reason } => {
                tracing::warn!(pod = &*name, %address, reason, "endpoint ejected");
            }
            Effect::Restored { name, address, after } => {
                tracing::info!(pod = &*name, %address, duration_ms = after.as_millis() as u64, "endpoint restored");
            }
            Effect::RefreshModels => self.shared.scrapers.get().into_iter().for_each(|all| all.refresh_models()),
            Effect::ModelMapChanged => self.settings_stale = true,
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
        tracing::trace!(request_id = tracked.request_id, pod = &*best.name, cost = best.cost, "picked");
        tracked.endpoint = Some(best.address);
        tracked.pick = Some(pick);
        self.shared.observers.iter().for_each(|observer| observer.assigned(id, tracked));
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
        tracing::trace!(request_id = tracked.request_id, status = finish.status, ending = ?finish.outcome.ending, "ended");
        self.observe(|observer| observer.finished(id, &tracked, finish));
        true
    }

    fn observe(&self, tell: impl Fn(&dyn Observer)) {
        self.shared.observers.iter().for_each(|observer| tell(observer.as_ref()));
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").field("requests", &self.requests.len()).finish_non_exhaustive()
    }
}
