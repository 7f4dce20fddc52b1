//! When a first token is expected, and whether a rank makes prefills wait for each other as that assumes.
//!
//! A proxy in front of several engines does not. Requests are held back only for a rank that has shown that it does.

use crate::base::{Mean, Millis, Recent};

/// A wait can be told from the error in a request's own time if it is as long as that, and this long.
const MIN_TESTED_WAIT: Millis = Millis(40.0);
const FEWEST_TESTS: u32 = 3;
/// The real waits must on average be this share of what was predicted.
const PROVEN: f64 = 0.65;
/// Holding requests back prevents tests. So after this many without one, the proof lapses until one is sent.
const MAX_UNTESTED: u32 = 64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Forecast {
    /// The time for the request's own work, and for the prefills ahead of it.
    pub own_time: Millis,
    pub wait: Millis,
}

impl Forecast {
    pub fn time_to_first_token(&self) -> Millis {
        self.wait + self.own_time
    }

    pub fn is_test(&self) -> bool {
        self.wait >= self.own_time.max(MIN_TESTED_WAIT)
    }
}

/// The waits that first tokens have shown, as shares of those that were forecast.
#[derive(Debug, Default)]
pub(crate) struct Waits {
    shares: Mean<12>,
    tests: u32,
    untested: u32,
    /// How late the last first tokens were that had no wait to speak of. The least is a delay that is no wait.
    lateness: Recent<Millis, 8>,
}

impl Waits {
    #[inline]
    pub fn are_proven(&self) -> bool {
        self.tests >= FEWEST_TESTS && self.shares.get() >= PROVEN && self.untested < MAX_UNTESTED
    }

    /// For requests that others must not delay, a rank is taken to make prefills wait until it has shown otherwise.
    #[inline]
    pub fn are_refuted(&self) -> bool {
        self.tests >= FEWEST_TESTS && self.shares.get() < PROVEN / 2.0
    }

    pub fn note_request(&mut self, is_test: bool) {
        self.untested = if is_test { 0 } else { self.untested.saturating_add(1) };
    }

    /// A request's first token has `taken` so long.
    pub fn test(&mut self, forecast: &Forecast, taken: Millis) {
        if !forecast.is_test() {
            return self.lateness.push(taken - forecast.time_to_first_token());
        }
        let delay = self.lateness.iter().reduce(Millis::min).unwrap_or_default().max(Millis::ZERO);
        self.shares.add(((taken - forecast.own_time - delay) / forecast.wait).clamp(-0.5, 2.0), 1.0);
        self.tests = self.tests.saturating_add(1);
    }
}
