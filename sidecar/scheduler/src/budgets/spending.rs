//! What one tenant has taken through one sidecar. Times are whole seconds since 1970, which replicas have in common.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::limits::Limit;

pub(super) const MINUTE_S: u64 = 60;
pub const DAY_S: u64 = 24 * 3600;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Spending {
    /// The last minute, oldest first. A request counts in the second in which it was admitted, by its reservation until it
    /// has ended.
    seconds: VecDeque<Second>,
    /// A day in UTC, and the tokens of the requests that ended in it.
    day: (u64, u64),
    /// The requests that have not ended, and their reservations.
    open: u64,
    reserved: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Second {
    at: u64,
    requests: u64,
    tokens: u64,
}

impl Spending {
    /// How much of a limit is taken at this time, if nothing more is admitted.
    pub fn used(&self, limit: Limit, now: u64) -> u64 {
        let recent = self.seconds.iter().filter(|second| now < second.at.saturating_add(MINUTE_S));
        match limit {
            Limit::TokensPerDay => self.today(now).saturating_add(self.reserved),
            Limit::TokensPerMinute => recent.map(|second| second.tokens).fold(0, u64::saturating_add),
            Limit::RequestsPerMinute => recent.map(|second| second.requests).fold(0, u64::saturating_add),
            Limit::Concurrent => self.open,
        }
    }

    pub fn is_void(&self, now: u64) -> bool {
        [Limit::TokensPerDay, Limit::RequestsPerMinute, Limit::Concurrent].iter().all(|&it| self.used(it, now) == 0)
    }

    pub fn reserve(&mut self, tokens: u64, now: u64) {
        self.add(1, tokens, now);
        self.open += 1;
        self.reserved += tokens;
    }

    /// Undoes the reservation that was made at this time. The request itself still counts.
    pub fn release(&mut self, tokens: u64, at: u64) {
        self.second(at).into_iter().for_each(|second| second.tokens = second.tokens.saturating_sub(tokens));
        self.open = self.open.saturating_sub(1);
        self.reserved = self.reserved.saturating_sub(tokens);
    }

    /// Counts the tokens of a request that had `reserved` so many `at` that time.
    pub fn spend(&mut self, tokens: u64, (reserved, at): (u64, u64), now: u64) {
        match self.second(at).filter(|_| now < at + MINUTE_S) {
            Some(second) => second.tokens += tokens,
            // The reservation has had its minute.
            None => self.add(0, tokens.saturating_sub(reserved), now),
        }
        self.day = (now / DAY_S, self.today(now).saturating_add(tokens));
    }

    /// At least so many tokens have been spent today.
    pub fn recall(&mut self, tokens: u64, now: u64) {
        self.day = (now / DAY_S, self.today(now).max(tokens));
    }

    pub fn today(&self, now: u64) -> u64 {
        if self.day.0 >= now / DAY_S { self.day.1 } else { 0 }
    }

    /// Its sidecar is gone. Another will count the requests that it had open.
    pub fn abandon(&mut self) {
        (self.open, self.reserved) = (0, 0);
    }

    fn add(&mut self, requests: u64, tokens: u64, now: u64) {
        while self.seconds.pop_front_if(|second| second.at + MINUTE_S <= now).is_some() {}
        match self.second(now) {
            Some(second) => {
                *second = Second { at: now, requests: second.requests + requests, tokens: second.tokens + tokens }
            }
            None => self.seconds.push_back(Second { at: now, requests, tokens }),
        }
    }

    fn second(&mut self, at: u64) -> Option<&mut Second> {
        self.seconds.iter_mut().rev().find(|second| second.at == at)
    }
}
