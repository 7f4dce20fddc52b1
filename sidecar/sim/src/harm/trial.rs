//! How two balancers did in one scenario.

use std::{iter::Sum, time::Duration};

/// Each pair is the figure of the balancer on trial, then its rival's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Trial {
    pub requests: usize,
    pub failed: [usize; 2],
    /// Counted only if the requests have targets.
    pub on_time: [usize; 2],
    /// From each request's first attempt to its last byte, summed over those that either balancer served. One that this
    /// balancer failed counts as long as the slowest that either served, or to fail would be a way to be quick.
    pub time: [Duration; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    None,
    Some,
    Severe,
    Intolerable,
}

impl Harm {
    /// Each begins past a ratio of times, or past a share of extra failures.
    const LIMITS: [(Self, f64, f64); 3] =
        [(Self::Intolerable, 2.0, 0.2), (Self::Severe, 1.25, 0.05), (Self::Some, 1.1, 0.02)];
}

impl Trial {
    /// From the time of each request, or `None` if it failed, in the same order.
    pub(super) fn new(own: &[Option<Duration>], rival: &[Option<Duration>]) -> Self {
        let slowest = own.iter().chain(rival).flatten().max().copied().unwrap_or_default();
        let charged = |(one, other): (&Option<Duration>, &Option<Duration>)| one.or(other.and(Some(slowest)));
        Self {
            requests: own.len(),
            on_time: [0; 2],
            failed: [own, rival].map(|times| times.iter().filter(|time| time.is_none()).count()),
            time: [(own, rival), (rival, own)].map(|(one, other)| one.iter().zip(other).filter_map(charged).sum()),
        }
    }

    /// Of the mean times. It is 1 if nothing was served.
    pub fn ratio(&self) -> f64 {
        if self.time[1].is_zero() { 1.0 } else { self.time[0].div_duration_f64(self.time[1]) }
    }

    /// As a share of all requests. Negative if the rival failed more.
    pub fn extra_failures(&self) -> f64 {
        (self.failed[0] as f64 - self.failed[1] as f64) / self.requests.max(1) as f64
    }

    /// Whether one run is bad enough to be worth repeating.
    pub fn is_suspect(&self) -> bool {
        self.ratio() > 1.05 || self.extra_failures() > 0.01
    }

    /// To be slower is no harm if that serves 1% more of the requests.
    pub fn harm(&self) -> Harm {
        let extra = self.extra_failures();
        let is_past =
            |&(_, ratio, failures): &(Harm, f64, f64)| extra > failures || (self.ratio() > ratio && extra > -0.01);
        Harm::LIMITS.into_iter().find(is_past).map_or(Harm::None, |(harm, ..)| harm)
    }
}

impl Sum for Trial {
    fn sum<I: Iterator<Item = Self>>(trials: I) -> Self {
        trials.fold(Self::default(), |a, b| Self {
            requests: a.requests + b.requests,
            failed: [0, 1].map(|side| a.failed[side] + b.failed[side]),
            on_time: [0, 1].map(|side| a.on_time[side] + b.on_time[side]),
            time: [0, 1].map(|side| a.time[side] + b.time[side]),
        })
    }
}
