//! A run of requests that fail at once.
//!
//! A server that does this always has room, and would take the whole queue with it. Meanwhile it may still finish the requests
//! that it had, so their success says nothing.

use std::time::Duration;

use crate::base::Moment;

const MIN_FAILURES: u32 = 3;
/// A request that lasts this long ends the run.
const TRIAL: Duration = Duration::from_secs(1);
/// Waiting requests sit out no more of a run than this.
const LONGEST: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Run {
    failures: u32,
    since: Moment,
    last_failure: Moment,
    /// When the first request after that was sent.
    trial: Option<Moment>,
}

impl Run {
    pub fn note_request(&mut self, now: Moment) {
        self.trial.get_or_insert(now);
    }

    pub fn note_failure(&mut self, now: Moment) {
        let goes_on = self.failures > 0 && self.trial.is_none_or(|sent| now < sent + TRIAL);
        let (failures, since) = if goes_on { (self.failures.saturating_add(1), self.since) } else { (1, now) };
        *self = Self { failures, since, last_failure: now, trial: None };
    }

    pub fn note_success(&mut self, sent: Moment) {
        if sent >= self.since {
            self.failures = 0;
        }
    }

    /// A request that `arrived` before the run stays away until this time. So one goes each second, unless new ones do.
    #[inline]
    pub fn spares_until(&self, arrived: impl FnOnce() -> Moment) -> Option<Moment> {
        (self.failures >= MIN_FAILURES && arrived() < self.since)
            .then(|| (self.trial.unwrap_or(self.last_failure) + TRIAL).min(self.since + LONGEST))
    }
}
