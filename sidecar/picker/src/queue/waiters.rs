//! The requests that wait in the picker, in every order that it needs them in.
//!
//! Higher priorities go first, and within one, requests that are not late. Among those, tenants take turns by the tokens that they have been served (start-time
//! fair queueing). Within a tenant, short prefills pass long ones for a bounded time. No operation visits them all.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
};

use foldhash::HashMap;

use crate::base::{Moment, RankId, Request, RequestId, WaitReason};

/// Envoy buffers no more of one body.
const MAX_HELD_BYTES: u64 = 64 << 20;
/// A tenant that has taken less than others may make up for so many tokens.
const MAX_CREDIT: u64 = 500_000;
/// Clients may name their own tenants, so only so many flows are remembered.
pub(super) const MAX_FLOWS: usize = 1024;
/// The oldest waiter goes first once higher levels have been served so many times its tokens. So none starves.
const MAX_PASSED_BY: u64 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FlowId {
    pub level: Level,
    pub tenant: u64,
}

/// Higher goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Level {
    pub priority: i32,
    is_timely: bool,
}

impl FlowId {
    pub fn of(request: &Request) -> Self {
        Self { level: Level { priority: request.priority, is_timely: !request.is_late }, tenant: request.tenant }
    }
}

/// The order within a flow: by arrival, put back by the length of the prefill.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Order {
    NewestFirst(Reverse<Moment>),
    OldestFirst(Moment),
}

#[derive(Debug)]
pub(crate) struct Waiter {
    pub request: Request,
    pub arrived: Moment,
    pub order: Order,
    /// When the waiter must be looked at, wherever it stands.
    pub deadline: Moment,
    /// The rank that the waiter was last found to be waiting for, or the default if there is none.
    pub target: RankId,
    pub tokens: u64,
    pub reason: Option<WaitReason>,
}

impl Waiter {
    /// What the gateway holds for the request. A length that was only declared may be any number.
    pub fn bytes(&self) -> u64 {
        self.request.body_bytes.min(MAX_HELD_BYTES)
    }

    fn by_target(&self, id: RequestId) -> (RankId, Reverse<Level>, Order, RequestId) {
        (self.target, Reverse(FlowId::of(&self.request).level), self.order, id)
    }
}

#[derive(Debug, Default)]
struct Flow {
    /// The tokens that the flow has been served, but no fewer than others less the credit.
    served: u64,
    waiters: BTreeSet<(Order, RequestId)>,
    by_size: BTreeSet<(u64, Order, RequestId)>,
    bytes: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    waiters: HashMap<RequestId, Waiter>,
    pub bytes: u64,
    /// The tokens that higher levels have been served while the oldest waiter has been the oldest.
    passed_by: u64,
    flows: HashMap<FlowId, Flow>,
    /// How many tokens the flows that have nothing waiting have been served, and the most that any has.
    resting: HashMap<FlowId, u64>,
    most_served: u64,
    flows_by_turn: BTreeSet<(Reverse<Level>, u64, u64)>,
    flows_by_length: BTreeSet<(Level, Reverse<u64>, u64)>,
    flows_by_bytes: BTreeSet<(Level, Reverse<u64>, u64)>,
    by_arrival: BTreeSet<(Moment, RequestId)>,
    by_deadline: BTreeSet<(Moment, RequestId)>,
    by_target: BTreeSet<(RankId, Reverse<Level>, Order, RequestId)>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub fn get(&self, id: RequestId) -> Option<&Waiter> {
        self.waiters.get(&id)
    }

    pub fn first_arrival(&self) -> Option<Moment> {
        self.by_arrival.first().map(|&(arrived, _)| arrived)
    }

    pub fn first_deadline(&self) -> Option<(Moment, RequestId)> {
        self.by_deadline.first().copied()
    }

    pub fn first_for(&self, rank: RankId) -> Option<RequestId> {
        let first = self
            .by_target
            .range(
                (
                    rank,
                    Reverse(Level { priority: i32::MAX, is_timely: true }),
                    Order::NewestFirst(Reverse(Moment::END)),
                    RequestId::default(),
                )..,
            )
            .next();
        first.filter(|entry| entry.0 == rank).map(|entry| entry.3)
    }

    pub fn served(&self, id: FlowId) -> u64 {
        self.flows.get(&id).map(|flow| flow.served).or_else(|| self.resting.get(&id).copied()).unwrap_or(0)
    }

    pub fn has_several_flows(&self) -> bool {
        self.flows.len() > 1
    }

    pub fn has_lower_than(&self, priority: i32) -> bool {
        self.flows_by_length.first().is_some_and(|&(lowest, ..)| lowest.priority < priority)
    }

    /// The waiter that gives way when too many bytes wait: the largest in the largest flow of the lowest priority. Of
    /// several queues' answers, the least is the right one.
    pub fn largest_expendable(&self) -> Option<(Level, Reverse<u64>, RequestId)> {
        let &(level, bytes, tenant) = self.flows_by_bytes.first()?;
        self.flows.get(&FlowId { level, tenant })?.by_size.last().map(|&(.., id)| (level, bytes, id))
    }

    /// The same when too many requests wait: the last in the longest flow of the lowest priority.
    pub fn last_expendable(&self) -> Option<(Level, Reverse<u64>, RequestId)> {
        let &(level, length, tenant) = self.flows_by_length.first()?;
        self.flows.get(&FlowId { level, tenant })?.waiters.last().map(|&(_, id)| (level, length, id))
    }

    /// The first `count` waiters, in the order in which they should be served.
    pub fn front(&self, count: usize) -> Vec<RequestId> {
        let mut flows = Vec::new();
        let mut heads = BinaryHeap::new();
        for &(Reverse(level), served, tenant) in self.flows_by_turn.iter().take(count) {
            let Some(flow) = self.flows.get(&FlowId { level, tenant }) else { continue };
            let mut waiters = flow.waiters.iter();
            heads.extend(waiters.next().map(|&key| (level, Reverse((served, key)), flows.len())));
            flows.push(waiters);
        }
        let mut front = Vec::with_capacity(count.min(self.len()));
        while let Some((level, Reverse((served, (_, id))), flow)) = heads.pop().filter(|_| front.len() < count) {
            front.push(id);
            let served = served + self.get(id).map_or(0, |waiter| waiter.tokens);
            heads.extend(flows[flow].next().map(|&key| (level, Reverse((served, key)), flow)));
        }
        if let Some(starving) = self.starving() {
            front.retain(|&id| id != starving);
            front.insert(0, starving);
        }
        front
    }

    /// The oldest waiter, if it is its turn in spite of its level.
    pub fn starving(&self) -> Option<RequestId> {
        self.oldest().filter(|(_, waiter)| self.passed_by > waiter.tokens * MAX_PASSED_BY).map(|(id, _)| id)
    }

    fn oldest(&self) -> Option<(RequestId, &Waiter)> {
        self.by_arrival.first().and_then(|&(_, id)| Some((id, self.get(id)?)))
    }

    /// Returns whether that is news.
    pub fn note_reason(&mut self, id: RequestId, reason: WaitReason) -> bool {
        self.waiters.get_mut(&id).is_some_and(|waiter| waiter.reason.replace(reason) != Some(reason))
    }

    pub fn insert(&mut self, id: RequestId, waiter: Waiter) {
        self.edit_flow(FlowId::of(&waiter.request), |flow| {
            flow.waiters.insert((waiter.order, id));
            flow.by_size.insert((waiter.bytes(), waiter.order, id));
            flow.bytes += waiter.bytes();
        });
        self.bytes += waiter.bytes();
        self.by_arrival.insert((waiter.arrived, id));
        self.by_deadline.insert((waiter.deadline, id));
        self.by_target.insert(waiter.by_target(id));
        self.waiters.insert(id, waiter);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&id)?;
        self.edit_flow(FlowId::of(&waiter.request), |flow| {
            flow.waiters.remove(&(waiter.order, id));
            flow.by_size.remove(&(waiter.bytes(), waiter.order, id));
            flow.bytes -= waiter.bytes();
        });
        self.bytes -= waiter.bytes();
        if self.by_arrival.first() == Some(&(waiter.arrived, id)) {
            self.passed_by = 0;
        }
        self.by_arrival.remove(&(waiter.arrived, id));
        self.by_deadline.remove(&(waiter.deadline, id));
        self.by_target.remove(&waiter.by_target(id));
        Some(waiter)
    }

    pub fn update(&mut self, id: RequestId, target: RankId, deadline: Moment) {
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        if waiter.target != target {
            self.by_target.remove(&waiter.by_target(id));
            waiter.target = target;
            self.by_target.insert(waiter.by_target(id));
        }
        if waiter.deadline != deadline {
            self.by_deadline.remove(&(waiter.deadline, id));
            waiter.deadline = deadline;
            self.by_deadline.insert((deadline, id));
        }
    }

    /// Brings forward to `now` the deadline of every waiter whose target `is_gone`.
    pub fn expedite(&mut self, is_gone: impl Fn(RankId) -> bool, now: Moment) {
        let stranded = self.by_target.iter().filter(|entry| is_gone(entry.0));
        for (target, id) in stranded.map(|entry| (entry.0, entry.3)).collect::<Vec<_>>() {
            self.update(id, target, now);
        }
    }

    /// Counts tokens against a tenant.
    pub fn charge(&mut self, id: FlowId, tokens: i64) {
        if self.oldest().is_some_and(|(_, waiter)| FlowId::of(&waiter.request).level < id.level) {
            self.passed_by = self.passed_by.saturating_add_signed(tokens);
        }
        self.edit_flow(id, |flow| flow.served = flow.served.saturating_add_signed(tokens));
    }

    fn edit_flow(&mut self, id: FlowId, edit: impl FnOnce(&mut Flow)) {
        let FlowId { level, tenant } = id;
        let mut flow = self.flows.remove(&id).unwrap_or_else(|| {
            let next = self.flows_by_turn.range((Reverse(level), 0, 0)..=(Reverse(level), u64::MAX, u64::MAX)).next();
            let floor = next.map_or(self.most_served, |&(_, served, _)| served).saturating_sub(MAX_CREDIT);
            Flow { served: self.resting.remove(&id).unwrap_or(0).max(floor), ..Flow::default() }
        });
        self.flows_by_turn.remove(&(Reverse(level), flow.served, tenant));
        self.flows_by_length.remove(&(level, Reverse(flow.waiters.len() as u64), tenant));
        self.flows_by_bytes.remove(&(level, Reverse(flow.bytes), tenant));
        edit(&mut flow);
        self.most_served = self.most_served.max(flow.served);
        if flow.waiters.is_empty() {
            if self.resting.len() >= MAX_FLOWS {
                self.resting.clear();
            }
            self.resting.insert(id, flow.served);
        } else {
            self.flows_by_turn.insert((Reverse(level), flow.served, tenant));
            self.flows_by_length.insert((level, Reverse(flow.waiters.len() as u64), tenant));
            self.flows_by_bytes.insert((level, Reverse(flow.bytes), tenant));
            self.flows.insert(id, flow);
        }
    }
}
