//! Ejecting an endpoint that fails requests, and probing it back.

use std::time::Duration;

use crate::clock::Moment;

const FAILURES_TO_EJECT: u32 = 3;

/// A probe is a user's request, so the pause between them doubles up to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// An endpoint that is ejected again this soon had not recovered, so its pause goes on from where it was.
const PROBATION: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(crate) struct Health {
    /// Requests that failed since the last that did not.
    failures: u32,
    refusing: bool,
    ejection: Option<Ejection>,
    /// When the probation ends, and the pause between probes that had been reached.
    probation: Option<(Moment, Duration)>,
}

#[derive(Debug)]
struct Ejection {
    since: Moment,
    reason: String,
    next_probe: Moment,
    pause: Duration,
}

impl Health {
    pub fn is_ejected(&self) -> bool {
        self.ejection.is_some()
    }

    pub fn reason(&self) -> Option<&str> {
        self.ejection.as_ref().map(|ejection| ejection.reason.as_str())
    }

    /// Whether nothing speaks against the endpoint.
    pub fn is_sound(&self) -> bool {
        self.failures == 0 && !self.refusing && self.ejection.is_none()
    }

    pub fn fail(&mut self) {
        self.failures = self.failures.saturating_add(1);
    }

    /// A request that was `sent` before the ejection says nothing of the endpoint as it is now.
    pub fn succeed(&mut self, sent: Moment) {
        if self.ejection.as_ref().is_none_or(|ejection| sent >= ejection.since) {
            (self.failures, self.refusing) = (0, false);
        }
    }

    pub fn set_refusing(&mut self, refusing: bool) {
        if self.refusing && !refusing {
            self.failures = 0;
        }
        self.refusing = refusing;
    }

    pub fn deserves_ejection(&self) -> bool {
        self.refusing || self.failures >= FAILURES_TO_EJECT
    }

    /// Returns the reason.
    pub fn eject(&mut self, now: Moment) -> String {
        let reason = match self.refusing {
            true => "it refuses connections".to_owned(),
            false => format!("{} requests in a row failed", self.failures),
        };
        let pause = self.probation.filter(|&(until, _)| now < until).map_or(FIRST_PAUSE, |(_, pause)| pause);
        self.ejection = Some(Ejection { since: now, reason: reason.clone(), next_probe: now + pause, pause });
        reason
    }

    /// Returns how long the endpoint was ejected.
    pub fn restore(&mut self, now: Moment) -> Option<Duration> {
        let ejection = self.ejection.take()?;
        self.probation = Some((now + PROBATION, ejection.pause));
        Some(now.since(ejection.since))
    }

    pub fn wants_probe(&self, now: Moment) -> bool {
        self.ejection.as_ref().is_some_and(|ejection| now >= ejection.next_probe && !self.refusing)
    }

    pub fn note_request(&mut self, now: Moment) {
        if let Some(ejection) = &mut self.ejection {
            ejection.pause = (ejection.pause * 2).min(LONGEST_PAUSE);
            ejection.next_probe = now + ejection.pause;
        }
    }
}
