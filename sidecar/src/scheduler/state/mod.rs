//! What is under the scheduler's lock: the picker, and the requests that came through this gateway.

use std::{sync::Arc, time::Instant};

use foldhash::HashMap;
use tokio::sync::{Notify, watch};
use usher_picker::{Effect, Event, Pick, Picker, Refusal, RequestId, WaitReason};
use usher_wire::Verdict;

use super::{
    arrival::{Arrival, Decision, Draft},
    ledger::Ledger,
    notice::Notice,
    observer::Observer,
    request::{Finish, RequestState},
    stored::{StoredResponse, StoredResponses},
};

mod reports;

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
    ledger: Ledger,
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
            ledger: Ledger::default(),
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

    pub fn stored(&self) -> &StoredResponses {
        &self.stored
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    pub fn arrive(&mut self, id: RequestId, arrival: Arrival, now: Instant, later: impl FnOnce() -> Later) -> Decision {
        let Arrival { mut tracked, draft } = arrival;
        self.stored.bind(&mut tracked, &self.picker);
        let (request, started) = (tracked.request.clone(), Instant::now());
        self.requests.insert(id, tracked.into());
        let draft = match draft {
            Ok(draft) => draft,
            Err(refusal) => {
                self.close(id, &Finish::from(&refusal));
                return Verdict::Refuse(refusal).into();
            }
        };
        self.undecided.insert(id, Undecided { draft, later: None });
        self.tell(Event::Arrive { id, request }, now);
        let took = started.elapsed();
        self.observe(|observer| observer.decided(took));
        if let Some(undecided) = self.undecided.get_mut(&id) {
            undecided.later = Some(later());
        }
        self.at_once.take().unwrap_or_else(|| Verdict::Wait.into())
    }

    /// Another replica has seen this response stored.
    pub fn remember(&mut self, response: StoredResponse) {
        if response.output_tokens > 0 {
            self.ledger.settle(response.key);
        }
        self.stored.insert(response);
    }

    pub fn tell(&mut self, event: Event, now: Instant) {
        self.now = self.now.max(now);
        if matches!(event, Event::Endpoints(_)) {
            self.wakers.settings.notify_one();
        }
        let effects: Vec<_> = self.picker.handle(event, self.now).collect();
        effects.into_iter().for_each(|effect| self.apply(effect));
        while let Some(id) = self.unused_prefills.pop() {
            self.prefilled(id, Finish::default(), now);
        }
        for charge in self.ledger.take_overdue(self.now) {
            self.observe(|observer| observer.charged(&charge));
        }
        if let Some(deadline) = self.next_deadline()
            && self.alarm.is_none_or(|alarm| deadline < alarm)
        {
            self.alarm = Some(deadline);
            self.wakers.alarm.notify_one();
        }
    }

    pub fn set_alarm(&mut self) -> Option<Instant> {
        self.alarm = self.next_deadline();
        self.alarm
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.picker.next_deadline().into_iter().chain(self.ledger.next_due()).min()
    }

    fn apply(&mut self, effect: Effect) {
        match effect {
            Effect::Route { id, pick } => self.route(id, pick),
            Effect::Refuse { id, refusal } => self.refuse(id, refusal),
            Effect::RefreshModels => self.wakers.model_refresh.send_replace(()),
            Effect::ModelMapChanged => self.wakers.settings.notify_one(),
            Effect::Waiting { id, reason } => {
                if let Some(tracked) = self.requests.get_mut(&id).map(Arc::make_mut) {
                    tracked.wait_reason = Some(reason);
                    tracked.was_deferred |= reason == WaitReason::CacheRoom;
                }
            }
            Effect::FellBack { id, to } => {
                if let Some(request) = self.requests.get_mut(&id).map(|tracked| &mut Arc::make_mut(tracked).request) {
                    (request.model, request.prompt) = (Some(to.model), to.prompt);
                }
            }
            Effect::Changed { name, address, change } => {
                // The filters are told which prefillers are sound.
                self.wakers.settings.notify_one();
                self.notices.push(Notice::Change(name, address, change));
            }
        }
    }

    fn route(&mut self, id: RequestId, pick: Pick) {
        let Some((Undecided { draft, later }, tracked)) = self.undecided.remove(&id).zip(self.requests.get_mut(&id))
        else {
            return;
        };
        let was_paired = pick.prefiller.is_some();
        let decision = draft.complete(Arc::make_mut(tracked), pick, &self.picker);
        self.notices.extend(Notice::requests_are_logged().then(|| Notice::Picked(tracked.clone())));
        self.observers.iter().for_each(|observer| observer.assigned(id, tracked));
        let lacks_prefiller = was_paired && tracked.prefill.is_none();
        self.unused_prefills.extend(lacks_prefiller.then_some(id));
        self.deliver(decision, later);
    }

    fn refuse(&mut self, id: RequestId, refusal: Refusal) {
        let reason = refusal.reason;
        let Some(Undecided { later, .. }) = self.undecided.remove(&id) else { return };
        self.close(id, &Finish { status: Some(reason.status()), refusal: Some(reason), ..Finish::default() });
        self.deliver(Verdict::Refuse(refusal.into()).into(), later);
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
