//! The prefill that is queued on a rank, and the requests that the rank has not answered.
//!
//! It drains by the clock, since a response that is not streamed never shows its first token. Reports only correct it.

use std::collections::VecDeque;

use crate::base::{Millis, Moment};

/// A prefill is overdue this long after it should have ended.
const GRACE: Millis = Millis(200.0);

#[derive(Debug, Default)]
pub(crate) struct Backlog {
    pub clear_at: Moment,
    /// The prefills that are not known to be done, oldest first, the sum of their times, and how many are streamed.
    unconfirmed: VecDeque<Entry>,
    unconfirmed_time: Millis,
    unconfirmed_streams: u32,
    /// How many of those, from the first, have been given up on.
    lost: usize,
    last_serial: u64,
    /// When the latest requests will be overdue.
    overdue_at: VecDeque<Moment>,
}

/// A request's place in the backlog.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket(u64);

/// What is expected of one request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expectation {
    /// How long it keeps the rank from other prefills.
    pub time: Millis,
    pub streamed: bool,
    pub sent: Moment,
    /// How long its answer may take before it is late, and before it is given up on.
    pub late_after: Millis,
    pub lost_after: Millis,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    serial: u64,
    expected: Expectation,
}

impl Backlog {
    pub fn remaining(&self, now: Moment) -> Millis {
        self.clear_at.ms_since(now)
    }

    /// How many requests may still be waiting for their first token.
    pub fn prefills(&self, now: Moment) -> u32 {
        if now < self.clear_at { self.unconfirmed.len() as u32 } else { self.unconfirmed_streams }
    }

    /// How late the first token of the oldest stream is. A request that goes behind it will wait as long again.
    pub fn lateness(&self, now: Moment) -> Millis {
        let oldest = self.unconfirmed.get(self.lost).map(|entry| &entry.expected).filter(|oldest| oldest.streamed);
        oldest.map_or(Millis::ZERO, |oldest| now.ms_since(oldest.sent + oldest.late_after))
    }

    pub fn first_unanswered(&self) -> Option<&Expectation> {
        self.unconfirmed.front().map(|entry| &entry.expected)
    }

    pub fn last_unanswered(&self) -> Option<&Expectation> {
        self.unconfirmed.back().map(|entry| &entry.expected)
    }

    /// When the rank is sure to be done with its prefills. A stream will tell of that, so it is worth waiting a little
    /// longer for.
    pub fn settled_at(&self) -> Moment {
        let will_tell = self.last_unanswered().is_some_and(|last| last.streamed);
        self.clear_at + if will_tell { GRACE } else { Millis::ZERO }
    }

    pub fn is_lost(&self, ticket: Ticket) -> bool {
        self.position(ticket).is_some_and(|position| position < self.lost)
    }

    /// How many requests may well be waiting for their prefill.
    pub fn not_overdue(&mut self, now: Moment) -> u32 {
        while self.overdue_at.pop_front_if(|at| *at <= now).is_some() {}
        self.overdue_at.len() as u32
    }

    pub fn push(&mut self, expected: Expectation) -> Ticket {
        self.clear_at = self.clear_at.max(expected.sent) + expected.time;
        self.not_overdue(expected.sent);
        self.overdue_at.push_back(self.clear_at + GRACE);
        self.last_serial += 1;
        self.unconfirmed_time += expected.time;
        self.unconfirmed_streams += u32::from(expected.streamed);
        self.unconfirmed.push_back(Entry { serial: self.last_serial, expected });
        Ticket(self.last_serial)
    }

    /// Gives up on the oldest request if the rank, which was last `alive` then, has been silent for too long.
    pub fn lose_one(&mut self, alive: Moment, now: Moment) -> bool {
        let is_lost = |Entry { expected, .. }: &Entry| now.ms_since(expected.sent.max(alive)) > expected.lost_after;
        let lost = self.unconfirmed.get(self.lost).is_some_and(is_lost);
        self.lost += usize::from(lost);
        lost
    }

    /// The request's prefill ended at `moment`, or, if that is not `exact`, before. Engines go first come, first
    /// served, so those ahead of it are done too and those behind it start then. Returns how many had been given up on.
    pub fn confirm(&mut self, ticket: Ticket, moment: Moment, exact: bool) -> usize {
        let Some(position) = self.position(ticket) else { return 0 };
        for Entry { expected, .. } in self.unconfirmed.drain(..=position) {
            self.unconfirmed_time -= expected.time;
            self.unconfirmed_streams -= u32::from(expected.streamed);
        }
        let clear_at = moment + self.unconfirmed_time;
        self.clear_at = if exact { clear_at } else { clear_at.min(self.clear_at) };
        let found = self.lost.min(position + 1);
        self.lost -= found;
        found
    }

    /// What is left of the request's prefill will not be done. Returns whether it had been given up on.
    pub fn cancel(&mut self, ticket: Ticket, now: Moment) -> bool {
        let Some(position) = self.position(ticket) else { return false };
        let Some(Entry { expected, .. }) = self.unconfirmed.remove(position) else { return false };
        let was_lost = position < self.lost;
        self.lost -= usize::from(was_lost);
        self.unconfirmed_time -= expected.time;
        self.unconfirmed_streams -= u32::from(expected.streamed);
        let behind = self.unconfirmed.range(position..).map(|behind| behind.expected.time).sum();
        self.clear_at = self.clear_at - (self.remaining(now) - behind).min(expected.time);
        was_lost
    }

    /// The rank has no request left.
    pub fn clear(&mut self) {
        self.clear_at = Moment::default();
        self.unconfirmed_time = Millis::ZERO;
        self.overdue_at.clear();
    }

    fn position(&self, ticket: Ticket) -> Option<usize> {
        self.unconfirmed.binary_search_by_key(&ticket.0, |entry| entry.serial).ok()
    }
}
