//! The prefill that is queued on an endpoint.
//!
//! It drains by the clock, since a response that is not streamed never shows its first token. Reports only correct it.

use std::collections::VecDeque;

use crate::{clock::Moment, units::Millis};

/// A prefill is overdue this long after it should have ended.
const GRACE: Millis = Millis(200.0);

#[derive(Debug, Default)]
pub(crate) struct Backlog {
    clear_at: Moment,
    /// The prefills that are not known to be done, oldest first, and the sum of their times.
    unconfirmed: VecDeque<QueuedPrefill>,
    unconfirmed_time: Millis,
    last_serial: u64,
    /// When the latest requests will be overdue.
    overdue_at: VecDeque<Moment>,
    shield: Option<Shield>,
}

/// Keeps lower priorities off an endpoint until a prefill is done. The engine would batch their prompts with the end of
/// that prefill, whose first token would then wait for the whole batch.
#[derive(Clone, Copy, Debug)]
struct Shield {
    priority: i32,
    serial: u64,
    until: Moment,
}

/// A request's place in the backlog.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueuedPrefill {
    time: Millis,
    serial: u64,
}

impl Backlog {
    pub fn remaining(&self, now: Moment) -> Millis {
        self.clear_at.ms_since(now)
    }

    /// When the backlog will be down to `level`.
    pub fn falls_to(&self, level: Millis) -> Moment {
        self.clear_at - level
    }

    /// How many requests may well be waiting for their prefill.
    pub fn not_overdue(&mut self, now: Moment) -> u32 {
        while self.overdue_at.pop_front_if(|at| *at <= now).is_some() {}
        self.overdue_at.len() as u32
    }

    pub fn push(&mut self, time: Millis, now: Moment) -> QueuedPrefill {
        self.clear_at = self.clear_at.max(now) + time;
        self.not_overdue(now);
        self.overdue_at.push_back(self.clear_at + GRACE);
        self.last_serial += 1;
        self.unconfirmed_time += time;
        *self.unconfirmed.push_back_mut(QueuedPrefill { time, serial: self.last_serial })
    }

    /// Shields the latest request. If it is `streamed`, its first token is worth waiting a little longer for.
    pub fn shield_last(&mut self, priority: i32, streamed: bool) {
        let until = self.clear_at + if streamed { GRACE } else { Millis::ZERO };
        self.shield = Some(Shield { priority, serial: self.last_serial, until });
    }

    pub fn is_shielded_from(&self, priority: i32, now: Moment) -> bool {
        self.shield.is_some_and(|shield| priority < shield.priority && now < shield.until)
    }

    pub fn shielded_until(&self) -> Moment {
        self.shield.map_or(Moment::default(), |shield| shield.until)
    }

    /// The request's prefill ended at `moment`. Engines go first come, first served, so those behind it start then.
    pub fn done_at(&mut self, prefill: QueuedPrefill, moment: Moment) {
        let Some(position) = self.position(prefill) else { return };
        self.unconfirmed_time -= self.unconfirmed.drain(..=position).map(|done| done.time).sum();
        self.shield.take_if(|shield| shield.serial <= prefill.serial);
        self.clear_at = moment + self.unconfirmed_time;
    }

    /// The request's prefill ended at `moment` or before.
    pub fn done_by(&mut self, prefill: QueuedPrefill, moment: Moment) {
        let expected = self.clear_at;
        self.done_at(prefill, moment);
        self.clear_at = self.clear_at.min(expected);
    }

    /// What is left of the request's prefill will not be done.
    pub fn cancel(&mut self, prefill: QueuedPrefill, now: Moment) {
        let Some(position) = self.position(prefill) else { return };
        self.shield.take_if(|shield| shield.serial == prefill.serial);
        self.unconfirmed.remove(position);
        self.unconfirmed_time -= prefill.time;
        let left = self.remaining(now) - self.unconfirmed.range(position..).map(|behind| behind.time).sum();
        self.clear_at = self.clear_at - left.min(prefill.time);
    }

    pub fn clear(&mut self) {
        (self.clear_at, self.unconfirmed_time, self.shield) = Default::default();
        self.unconfirmed.clear();
        self.overdue_at.clear();
    }

    fn position(&self, prefill: QueuedPrefill) -> Option<usize> {
        self.unconfirmed.binary_search_by_key(&prefill.serial, |queued| queued.serial).ok()
    }
}
