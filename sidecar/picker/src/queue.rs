//! The requests that wait in the picker, in every order that it needs them in.
//!
//! Higher priorities go first. Within one, tenants take turns by the tokens that they have been served (start-time
//! fair queueing). Within a tenant, short prefills pass long ones for a bounded time. No operation visits them all.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
};

use foldhash::HashMap;

use crate::{Request, RequestId, clock::Moment, pod::PodId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LaneId {
    pub priority: i32,
    pub tenant: u64,
}

impl LaneId {
    pub fn of(request: &Request) -> Self {
        Self { priority: request.priority, tenant: request.tenant }
    }
}

#[derive(Debug)]
pub(crate) struct Waiter {
    pub request: Request,
    pub arrived: Moment,
    /// Its order in its lane: its arrival, put back by the length of its prefill.
    pub rank: Moment,
    /// When it must be looked at, wherever it stands.
    pub deadline: Moment,
    /// The pod that it was last found to be waiting for.
    pub target: PodId,
    pub tokens: u64,
}

impl Waiter {
    fn by_target(&self, id: RequestId) -> (PodId, Reverse<i32>, Moment, RequestId) {
        (self.target, Reverse(self.request.priority), self.rank, id)
    }
}

#[derive(Debug, Default)]
struct Lane {
    /// The tokens that it has been served, counted on from the least served lane when it formed.
    served: u64,
    waiters: BTreeSet<(Moment, RequestId)>,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    waiters: HashMap<RequestId, Waiter>,
    bytes: u64,
    lanes: HashMap<LaneId, Lane>,
    lanes_by_turn: BTreeSet<(Reverse<i32>, u64, u64)>,
    lanes_by_length: BTreeSet<(i32, Reverse<usize>, u64)>,
    by_arrival: BTreeSet<(Moment, RequestId)>,
    by_deadline: BTreeSet<(Moment, RequestId)>,
    by_target: BTreeSet<(PodId, Reverse<i32>, Moment, RequestId)>,
}

const FIRST_ID: RequestId = RequestId { origin: 0, serial: 0 };

impl Queue {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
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

    pub fn first_for(&self, pod: PodId) -> Option<RequestId> {
        let first = self.by_target.range((pod, Reverse(i32::MAX), Moment::default(), FIRST_ID)..).next();
        first.filter(|entry| entry.0 == pod).map(|entry| entry.3)
    }

    pub fn has_lower_than(&self, priority: i32) -> bool {
        self.lanes_by_length.first().is_some_and(|&(lowest, ..)| lowest < priority)
    }

    /// Who gives way when the queue is full: the last in the longest lane of the lowest priority.
    pub fn most_expendable(&self) -> Option<RequestId> {
        let &(priority, _, tenant) = self.lanes_by_length.first()?;
        self.lanes.get(&LaneId { priority, tenant })?.waiters.last().map(|&(_, id)| id)
    }

    /// The first `count` waiters, in the order in which they should be served.
    pub fn front(&self, count: usize) -> Vec<RequestId> {
        let mut lanes = Vec::new();
        let mut heads = BinaryHeap::new();
        for &(Reverse(priority), served, tenant) in self.lanes_by_turn.iter().take(count) {
            let Some(lane) = self.lanes.get(&LaneId { priority, tenant }) else { continue };
            let mut waiters = lane.waiters.iter();
            heads.extend(waiters.next().map(|&key| (priority, Reverse((served, key)), lanes.len())));
            lanes.push(waiters);
        }
        let mut front = Vec::with_capacity(count.min(self.len()));
        while let Some((priority, Reverse((served, (_, id))), lane)) = heads.pop().filter(|_| front.len() < count) {
            front.push(id);
            let served = served + self.get(id).map_or(0, |waiter| waiter.tokens);
            heads.extend(lanes[lane].next().map(|&key| (priority, Reverse((served, key)), lane)));
        }
        front
    }

    pub fn insert(&mut self, id: RequestId, waiter: Waiter) {
        self.edit_lane(LaneId::of(&waiter.request), |lane| {
            lane.waiters.insert((waiter.rank, id));
        });
        self.bytes = self.bytes.saturating_add(waiter.request.body_bytes);
        self.by_arrival.insert((waiter.arrived, id));
        self.by_deadline.insert((waiter.deadline, id));
        self.by_target.insert(waiter.by_target(id));
        self.waiters.insert(id, waiter);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&id)?;
        self.edit_lane(LaneId::of(&waiter.request), |lane| {
            lane.waiters.remove(&(waiter.rank, id));
        });
        self.bytes = self.bytes.saturating_sub(waiter.request.body_bytes);
        self.by_arrival.remove(&(waiter.arrived, id));
        self.by_deadline.remove(&(waiter.deadline, id));
        self.by_target.remove(&waiter.by_target(id));
        Some(waiter)
    }

    pub fn update(&mut self, id: RequestId, target: PodId, deadline: Moment) {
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

    /// Brings the deadlines forward to `now` of all who wait for a target that `is_gone`.
    pub fn hasten(&mut self, is_gone: impl Fn(PodId) -> bool, now: Moment) {
        let mut targets: Vec<_> = self.by_target.iter().map(|entry| entry.0).collect();
        targets.dedup();
        targets.retain(|&target| is_gone(target));
        let stranded = self.by_target.iter().filter(|entry| targets.binary_search(&entry.0).is_ok());
        for (target, id) in stranded.map(|entry| (entry.0, entry.3)).collect::<Vec<_>>() {
            self.update(id, target, now);
        }
    }

    /// Counts tokens against a tenant. One with nothing waiting is within its share, and is not remembered.
    pub fn charge(&mut self, id: LaneId, tokens: i64) {
        if !self.is_empty() && self.lanes.contains_key(&id) {
            self.edit_lane(id, |lane| lane.served = lane.served.saturating_add_signed(tokens));
        }
    }

    fn edit_lane(&mut self, id: LaneId, edit: impl FnOnce(&mut Lane)) {
        let LaneId { priority, tenant } = id;
        let mut lane = self.lanes.remove(&id).unwrap_or_else(|| {
            let next = self.lanes_by_turn.range((Reverse(priority), 0, 0)..=(Reverse(priority), u64::MAX, 0)).next();
            Lane { served: next.map_or(0, |&(_, served, _)| served), ..Lane::default() }
        });
        self.lanes_by_turn.remove(&(Reverse(priority), lane.served, tenant));
        self.lanes_by_length.remove(&(priority, Reverse(lane.waiters.len()), tenant));
        edit(&mut lane);
        if !lane.waiters.is_empty() {
            self.lanes_by_turn.insert((Reverse(priority), lane.served, tenant));
            self.lanes_by_length.insert((priority, Reverse(lane.waiters.len()), tenant));
            self.lanes.insert(id, lane);
        }
    }
}
