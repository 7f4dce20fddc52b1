//! The picker, the requests that came through this gateway, and what it shares with its replicas.

mod admission;
mod overflow;
mod reports;
mod sharing;

use std::{net::SocketAddr, sync::Arc, time::Instant};

use foldhash::HashMap;
use usher_api::{request::Writer, stored::ResponseKey};
use usher_picker::{Effect, Event, Explanation, Pick, Picker, Refusal, RequestId, ServerChange, WaitReason};
use usher_wire::Verdict;

use crate::{
    arrival::{Arrival, Decision, Draft},
    budgets::Budgets,
    ledger::{Charge, Ledger},
    parcel::Parcel,
    replicas::{Outbox, Peers},
    request::{Finish, RequestState},
    stored::StoredResponses,
};

/// What the caller of [`State`] is to do, or may want to know.
#[derive(Debug)]
pub enum Action {
    /// The verdict on a request that was told to wait.
    Deliver(RequestId, Decision),
    /// Send the request to its overflow, and then call [`State::overflowed`] or [`State::overflow_failed`].
    Overflow(RequestId, Parcel),
    /// Call [`State::set_alarm`] again: a tick is needed sooner.
    ResetAlarm,
    /// Call [`State::take_batch`], and send the batch to the other replicas.
    SendBatch,
    /// Call [`Budgets::announce`] soon: a request waits for that.
    Announce,
    /// The filters' settings are out of date.
    UpdateSettings,
    /// Ask the servers for their models again.
    RefreshModels,
    ServerChanged {
        name: Arc<str>,
        address: SocketAddr,
        change: ServerChange,
    },
    Picked(Arc<RequestState>),
    Finished(RequestId, Arc<RequestState>, Finish),
    /// Tokens have been used. For most requests this follows at once on their end.
    Charged(Charge),
}

/// After any call that changes it, carry out its [`actions`](Self::actions).
#[derive(Debug)]
pub struct State {
    picker: Picker,
    /// Shared with readers. A request that changes while it is being read is copied.
    requests: HashMap<RequestId, Arc<RequestState>>,
    undecided: HashMap<RequestId, Draft>,
    /// The requests that went without the prefiller that the picker gave them.
    unused_prefills: Vec<RequestId>,
    stored: StoredResponses,
    ledger: Ledger,
    budgets: Budgets,
    /// `None` for a gateway that shares nothing.
    outbox: Option<Outbox>,
    peers: Peers,
    actions: Vec<Action>,
    /// Threads read the clock before they get the lock, and this must not run backwards.
    now: Instant,
    alarm: Option<Instant>,
}

impl State {
    /// A gateway with a `replica` id, which no other has, shares its requests.
    pub fn new(config: usher_picker::Config, replica: Option<u64>, now: Instant) -> Self {
        Self {
            picker: Picker::new(config),
            requests: HashMap::default(),
            undecided: HashMap::default(),
            unused_prefills: Vec::new(),
            stored: StoredResponses::default(),
            ledger: Ledger::default(),
            budgets: Budgets::new(0, false, now),
            outbox: replica.map(|replica| Outbox::new(replica, now)),
            peers: Peers::default(),
            actions: Vec::new(),
            now,
            alarm: None,
        }
    }

    pub fn picker(&self) -> &Picker {
        &self.picker
    }

    /// This gateway's requests that have not ended.
    pub fn requests(&self) -> &HashMap<RequestId, Arc<RequestState>> {
        &self.requests
    }

    pub fn writer_of(&self, key: ResponseKey) -> Writer {
        self.stored.writer(key)
    }

    pub fn explain(&self, arrival: &mut Arrival, now: Instant) -> Explanation {
        self.stored.bind(&mut arrival.tracked, &self.picker);
        self.picker.explain(&arrival.tracked.request, now)
    }

    /// Picks and assigns in one step. If the verdict is to wait, [`Action::Deliver`] has the real one later.
    pub fn arrive(&mut self, id: RequestId, Arrival { mut tracked, draft }: Arrival, now: Instant) -> Decision {
        self.stored.bind(&mut tracked, &self.picker);
        self.now = self.now.max(now);
        let draft = match draft {
            Ok(draft) => draft,
            Err(refusal) => {
                self.requests.insert(id, tracked.into());
                self.close(id, Finish::from(&refusal));
                return Verdict::Refuse(refusal).into();
            }
        };
        let is_limited = draft.uses_engine && self.budgets.has_limits(&tracked.tenant);
        if is_limited {
            let choices = if draft.plan.api.generates() { draft.plan.reading().choices } else { 0 };
            self.budgets.claim(id, &tracked.tenant, tracked.size(&draft.plan.account(), choices), self.now);
        }
        self.requests.insert(id, tracked.into());
        self.undecided.insert(id, draft);
        if is_limited {
            self.obey_budgets()
        } else {
            self.obey(id, Ok(None))
        }
        match self.actions.extract_if(.., |action| matches!(action, Action::Deliver(own, _) if *own == id)).next() {
            Some(Action::Deliver(_, decision)) => decision,
            _ => Verdict::Wait.into(),
        }
    }

    /// Tells the picker of something that is not one of this gateway's requests.
    pub fn tell(&mut self, event: Event, now: Instant) {
        self.now = self.now.max(now);
        self.actions
            .extend(matches!(event, Event::Endpoints(_) | Event::Described { .. }).then_some(Action::UpdateSettings));
        let effects: Vec<_> = self.picker.handle(event, self.now).collect();
        effects.into_iter().for_each(|effect| self.apply(effect));
        while let Some(id) = self.unused_prefills.pop() {
            self.prefilled(id, Finish::default(), now);
        }
    }

    /// Call this at the time that [`Self::set_alarm`] gave.
    pub fn tick(&mut self, now: Instant) {
        self.peers.sweep(now).into_iter().for_each(|event| self.tell(event, now));
        self.tell(Event::Tick, now);
    }

    /// When to call [`Self::tick`].
    pub fn set_alarm(&mut self) -> Option<Instant> {
        self.alarm = self.next_deadline();
        self.alarm
    }

    /// What has followed from the calls since the last.
    pub fn actions(&mut self) -> impl Iterator<Item = Action> {
        self.ledger.take_overdue(self.now).into_iter().for_each(|charge| self.charge(charge, self.now));
        self.obey_budgets();
        self.actions.extend(self.budgets.take_urgency().then_some(Action::Announce));
        if self.outbox.as_mut().is_some_and(|outbox| outbox.announce(self.now)) {
            self.actions.push(Action::SendBatch);
        }
        if let Some(deadline) = self.next_deadline().filter(|&due| self.alarm.is_none_or(|alarm| due < alarm)) {
            self.alarm = Some(deadline);
            self.actions.push(Action::ResetAlarm);
        }
        self.actions.drain(..)
    }

    fn next_deadline(&self) -> Option<Instant> {
        let batch = self.outbox.as_ref().and_then(Outbox::next_due);
        [
            self.picker.next_deadline(),
            self.ledger.next_due(),
            self.budgets.next_deadline(),
            self.peers.next_sweep(),
            batch,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    fn apply(&mut self, effect: Effect) {
        match effect {
            Effect::Route { id, pick } => self.route(id, pick),
            Effect::Refuse { id, refusal } => self.refuse(id, refusal),
            Effect::Overflow { id } => self.overflow(id),
            Effect::RefreshModels => self.actions.push(Action::RefreshModels),
            Effect::ModelMapChanged => self.actions.push(Action::UpdateSettings),
            Effect::Waiting { id, reason } => {
                if let Some(tracked) = self.requests.get_mut(&id).map(Arc::make_mut) {
                    tracked.wait_reason = Some(reason);
                    tracked.was_deferred |= reason == WaitReason::CacheRoom;
                }
            }
            Effect::FellBack { id, to } => {
                if let Some(tracked) = self.requests.get_mut(&id).map(Arc::make_mut) {
                    tracked.request.model = Some(to.model);
                    tracked.request.prompt = to.prompt;
                }
            }
            // The filters are told which prefillers are sound.
            Effect::Changed { name, address, change } => {
                self.actions.extend([Action::UpdateSettings, Action::ServerChanged { name, address, change }]);
            }
        }
    }

    fn route(&mut self, id: RequestId, pick: Pick) {
        let Some((draft, tracked)) = self.undecided.remove(&id).zip(self.requests.get_mut(&id)) else { return };
        let was_paired = pick.prefiller.is_some();
        self.actions.push(Action::Deliver(id, draft.complete(Arc::make_mut(tracked), pick, &self.picker)));
        self.actions.push(Action::Picked(tracked.clone()));
        self.outbox.iter_mut().for_each(|outbox| outbox.assigned(id, tracked));
        self.unused_prefills.extend((was_paired && tracked.prefill.is_none()).then_some(id));
    }

    fn refuse(&mut self, id: RequestId, refusal: Refusal) {
        if self.undecided.remove(&id).is_some() {
            let reason = refusal.reason;
            self.actions.push(Action::Deliver(id, Verdict::Refuse(refusal.into()).into()));
            self.close(id, Finish { status: Some(reason.status()), refusal: Some(reason), ..Finish::default() });
        }
    }

    /// Forgets a request, and returns it if it was known.
    fn close(&mut self, id: RequestId, finish: Finish) -> Option<Arc<RequestState>> {
        let tracked = self.requests.remove(&id)?;
        match tracked.reservation {
            Some(reservation) => self.budgets.release(&tracked.tenant, reservation),
            None => self.budgets.withdraw(id, &tracked.tenant),
        }
        self.outbox.iter_mut().for_each(|outbox| outbox.finished(id, &tracked, &finish.outcome));
        self.actions.push(Action::Finished(id, tracked.clone(), finish));
        Some(tracked)
    }
}
