//! What is under the scheduler's lock: the picker, and the requests that came through this gateway.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use tokio::sync::{Notify, watch};
use usher_picker::{
    Adopted, Effect, Ending, Event, Input, Outcome, Output, Pick, Picker, Refusal, Request, RequestId, WaitReason,
    intake::ResponseKey,
};
use usher_wire::{Fallback, HostFields, Verdict};

use super::{
    arrival::{Arrival, Draft},
    notice::Notice,
    observer::Observer,
    request::{Decision, Finish, RequestState},
    stored::{StoredResponse, StoredResponses},
};

const BYTES_PER_TOKEN: u32 = 4;

/// Takes the verdict on a request that had to wait. It is called under the scheduler's lock.
pub type Later = Box<dyn FnOnce(Decision) + Send>;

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
    at_once: Option<Decision>,
    /// The requests that went without the prefiller that the picker gave them.
    unused_prefills: Vec<RequestId>,
    stored: StoredResponses,
    notices: Vec<Notice>,
    /// Threads read the clock before they get the lock, and the picker's time must not run backwards.
    now: Instant,
    alarm: Option<Instant>,
}

struct Undecided {
    draft: Draft,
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
            unused_prefills: Vec::new(),
            stored: StoredResponses::default(),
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

    pub fn arrive(&mut self, id: RequestId, arrival: Arrival, now: Instant, later: impl FnOnce() -> Later) -> Decision {
        let Arrival { mut tracked, details, draft } = arrival;
        self.find_stored(&mut tracked);
        let (request, started) = (tracked.request.clone(), Instant::now());
        self.requests.insert(id, tracked.into());
        let Some(draft) = draft else {
            let refusal = HostFields::refusal();
            self.close(id, &Finish { status: Some(refusal.status), ..Finish::default() });
            return Verdict::Refuse(refusal).into();
        };
        self.undecided.insert(id, Undecided { draft, later: None });
        self.tell(Input::Arrive { id, request, details }, now);
        let took = started.elapsed();
        self.observe(|observer| observer.decided(took));
        if let Some(undecided) = self.undecided.get_mut(&id) {
            undecided.later = Some(later());
        }
        self.at_once.take().unwrap_or_else(|| Verdict::Wait.into())
    }

    pub fn follow(
        &mut self,
        id: RequestId,
        body_bytes: u64,
        tenant: Option<Arc<str>>,
        fallback: Option<Fallback>,
        now: Instant,
    ) {
        let unseen =
            || RequestState { tenant, ..RequestState::new(Request { body_bytes, ..Request::default() }, now) }.into();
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
        let event = if tracked.pick.is_some() && tracked.fallback.is_none() && !tracked.searches {
            if tracked.retries_failures { Input::Retried { id, address } } else { Event::Served { id, address }.into() }
        } else {
            let Request { prompt, body_bytes, .. } = tracked.request.clone();
            Event::Adopt { id, address, load: Adopted { prompt, body_bytes, remote: false } }.into()
        };
        self.observers.iter().for_each(|observer| observer.assigned(id, tracked));
        self.tell(event, now);
    }

    pub fn prefilled(&mut self, id: RequestId, Finish { outcome, status, .. }: Finish, now: Instant) {
        self.end_prefill(id, outcome);
        self.tell(Input::Prefilled { id, outcome, status }, now);
    }

    fn end_prefill(&mut self, id: RequestId, outcome: Outcome) {
        let is_open =
            |tracked: &&mut Arc<RequestState>| tracked.prefill.as_ref().is_some_and(|it| it.outcome.is_none());
        let Some(tracked) = self.requests.get_mut(&id).filter(is_open) else { return };
        Arc::make_mut(tracked).prefill.iter_mut().for_each(|prefill| prefill.outcome = Some(outcome));
        self.observers.iter().for_each(|observer| observer.prefilled(id, tracked));
    }

    pub fn first_byte(&mut self, id: RequestId, after: Duration, now: Instant) {
        let Some(tracked) = self.requests.get_mut(&id).filter(|tracked| tracked.first_byte.is_none()) else { return };
        Arc::make_mut(tracked).first_byte = Some(after);
        self.observers.iter().for_each(|observer| observer.first_byte(id, tracked));
        if tracked.prefill.as_ref().is_some_and(|prefill| !prefill.is_reported) {
            self.end_prefill(id, Outcome { ending: Ending::Served, ..Outcome::default() });
        }
        self.tell(Event::FirstByte { id, after: Some(after) }, now);
    }

    pub fn called_tool(&mut self, id: RequestId, now: Instant) {
        if let Some(tracked) = self.requests.get_mut(&id) {
            Arc::make_mut(tracked).called_tool = true;
            self.tell(Input::CalledTool { id }, now);
        }
    }

    pub fn end(&mut self, id: RequestId, finish: Finish, now: Instant) {
        self.undecided.remove(&id);
        self.end_prefill(id, Outcome::default());
        let Some(tracked) = self.close(id, &finish) else { return };
        if finish.outcome.ending == Ending::Served || tracked.stored_as.is_some() {
            self.note_stored(&tracked, finish.outcome.usage.output_tokens.unwrap_or(0));
        }
        // That a response is not stored says nothing against an endpoint.
        let status = finish.status.filter(|&status| status != 404 || tracked.storage.refers_to.is_none());
        self.tell(Input::End { id, outcome: finish.outcome, status }, now);
    }

    pub fn response_id(&mut self, id: RequestId, key: ResponseKey) {
        let Some(tracked) = self.requests.get_mut(&id) else { return };
        Arc::make_mut(tracked).stored_as = Some(key);
        let tracked = tracked.clone();
        self.note_stored(&tracked, 0);
    }

    pub fn remember(&mut self, response: StoredResponse) {
        self.stored.insert(response);
    }

    /// Binds a request to the endpoint that holds the response which it refers to, or else has it search.
    pub fn find_stored(&self, tracked: &mut RequestState) {
        let Some(key) = tracked.storage.refers_to else { return };
        let Some(stored) = self.stored.get(key).filter(|stored| self.picker.has_endpoint(stored.address)) else {
            tracked.searches = tracked.request.subset.is_none();
            return;
        };
        let request = &mut tracked.request;
        request.subset = Some(vec![stored.address]);
        if request.prompt.bytes() > 0 {
            let output_bytes = stored.output_tokens.saturating_mul(BYTES_PER_TOKEN);
            request.prompt = stored.prompt.continued(output_bytes, &request.prompt).into();
        }
    }

    fn note_stored(&mut self, tracked: &RequestState, output_tokens: u32) {
        let Some(address) = tracked.endpoint else { return };
        let found = tracked.storage.refers_to.filter(|_| tracked.searches).map(|key| (key, Arc::default()));
        for (key, prompt) in found.into_iter().chain(tracked.stored_as.map(|key| (key, tracked.request.prompt.clone())))
        {
            let response = StoredResponse { key, address, prompt, output_tokens };
            self.observe(|observer| observer.stored(&response));
            self.stored.insert(response);
        }
    }

    pub fn tell(&mut self, input: impl Into<Input>, now: Instant) {
        self.now = self.now.max(now);
        let outputs: Vec<_> = self.picker.process(input.into(), self.now).collect();
        outputs.into_iter().for_each(|output| self.apply(output));
        while let Some(id) = self.unused_prefills.pop() {
            self.prefilled(id, Finish::default(), now);
        }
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
            Output::Directions { id, directions } => {
                self.undecided.entry(id).and_modify(|undecided| undecided.draft.directions = directions);
            }
            Output::Prefiller { id, prefiller } => {
                self.undecided.entry(id).and_modify(|undecided| undecided.draft.prefiller = Some(prefiller));
            }
            Output::Waiting { id, reason } => {
                if let Some(tracked) = self.requests.get_mut(&id).map(Arc::make_mut) {
                    tracked.wait_reason = Some(reason);
                    tracked.was_deferred |= reason == WaitReason::CacheRoom;
                }
            }
            Output::FellBack { id, to } => {
                if let Some(request) = self.requests.get_mut(&id).map(|tracked| &mut Arc::make_mut(tracked).request) {
                    (request.model, request.prompt) = (Some(to.model), to.prompt);
                }
            }
            change => {
                // The filters are told which prefillers are sound.
                self.wakers.settings.notify_one();
                self.notices.push(Notice::Change(change));
            }
        }
    }

    fn route(&mut self, id: RequestId, pick: Pick) {
        let Some((Undecided { draft, later }, tracked)) = self.undecided.remove(&id).zip(self.requests.get_mut(&id))
        else {
            return;
        };
        let was_paired = draft.prefiller.is_some();
        let model = tracked.request.model.clone();
        let decision = draft.complete(Arc::make_mut(tracked), pick, self.picker.addresses(model.as_deref()));
        self.notices.extend(Notice::requests_are_logged().then(|| Notice::Picked(tracked.clone())));
        self.observers.iter().for_each(|observer| observer.assigned(id, tracked));
        let lacks_prefiller = was_paired && tracked.prefill.is_none();
        self.unused_prefills.extend(lacks_prefiller.then_some(id));
        self.deliver(decision, later);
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
        self.deliver(Verdict::Refuse(refusal).into(), later);
    }

    fn deliver(&mut self, decision: Decision, later: Option<Later>) {
        match later {
            Some(later) => later(decision),
            None => self.at_once = Some(decision),
        }
    }

    /// Forgets a request, and returns it if it was known.
    fn close(&mut self, id: RequestId, finish: &Finish) -> Option<Arc<RequestState>> {
        let tracked = self.requests.remove(&id)?;
        self.observe(|observer| observer.finished(id, &tracked, finish));
        if Notice::requests_are_logged() {
            self.notices.push(Notice::Ended {
                request: tracked.clone(),
                status: finish.status,
                ending: finish.outcome.ending,
            });
        }
        Some(tracked)
    }

    fn observe(&self, tell: impl Fn(&dyn Observer)) {
        self.observers.iter().for_each(|observer| tell(observer.as_ref()));
    }
}
