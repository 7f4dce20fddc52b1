//! How many prefills a rank runs at once, and whether it has shown that more would wait.
//!
//! Each streamed request that is predicted to wait for other prefills is a test of the prediction. Requests are held
//! back only while the tests pass, and one is let through every so often to make another test.

use crate::base::{Mean, Millis, Recent};

const MAX_LANES: u32 = 1024;
/// More lanes than this for each engine stand for something that the model lacks. That is enough to rank by, no more.
const MAX_LANES_TO_HOLD: u32 = 2;
/// A verdict takes so many tests.
const FEWEST_TESTS: u32 = 3;
/// The mean of the waits, as shares of what was predicted: below the first there are more lanes, from the second the
/// prediction holds, and above the third there are fewer.
const MORE_LANES: f64 = 0.45;
const PROVEN: f64 = 0.65;
const FEWER_LANES: f64 = 1.8;
/// A longer wait has another cause, and shows only that there is no lane too few.
const UNEXPLAINED: f64 = 3.0;
/// For each test so far, so many requests may go by without another, up to a limit.
const UNTESTED_PER_TEST: u32 = 4;
const MAX_UNTESTED: u32 = 64;

/// When a request's first token is expected.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Forecast {
    /// The time for its own work and the fixed delay, and for the prefills ahead of it on so many lanes.
    pub own_time: Millis,
    pub wait: Millis,
    pub lanes: u32,
    /// Whether the wait is long enough to be told from the error in `own_time`.
    pub is_test: bool,
}

impl Forecast {
    pub fn time_to_first_token(&self) -> Millis {
        self.wait + self.own_time
    }
}

#[derive(Debug)]
pub(crate) struct Lanes {
    count: u32,
    /// The number of engines behind the port, each of which has a lane.
    engines: u32,
    shares: Mean<12>,
    /// The tests with this count of lanes, and how many of them the prediction explains.
    tests: u32,
    explained: u32,
    untested: u32,
    /// Whether the engines have shown that prefills wait for each other.
    pub were_proven: bool,
    /// How late the last first tokens were that had no wait to speak of. The least is a delay that is no wait.
    lateness: Recent<Millis, 8>,
}

impl Default for Lanes {
    fn default() -> Self {
        Self {
            count: 1,
            engines: 1,
            shares: Mean::assuming(1.0),
            tests: 0,
            explained: 0,
            untested: 0,
            were_proven: false,
            lateness: Recent::default(),
        }
    }
}

impl Lanes {
    pub fn count(&self) -> u32 {
        self.count
    }

    /// Whether a request may be held back for the prefills that are ahead of it.
    #[inline]
    pub fn are_proven(&self) -> bool {
        let tests = self.explained.max(FEWEST_TESTS);
        self.were_proven
            && self.count <= self.engines * MAX_LANES_TO_HOLD
            && (self.tests < FEWEST_TESTS || self.shares.get() >= PROVEN)
            && self.untested < tests.saturating_mul(UNTESTED_PER_TEST).min(MAX_UNTESTED)
    }

    pub fn set_engines(&mut self, engines: u32) {
        let engines = engines.clamp(1, MAX_LANES);
        if engines != self.engines {
            *self = Self { count: engines, engines, ..Self::default() };
        }
    }

    pub fn note_request(&mut self, is_test: bool) {
        self.untested = if is_test { 0 } else { self.untested.saturating_add(1) };
    }

    /// A request's first token has `taken` so long.
    pub fn test(&mut self, forecast: &Forecast, taken: Millis) {
        if !forecast.is_test {
            return self.lateness.push(taken - forecast.own_time - forecast.wait);
        }
        if forecast.lanes != self.count {
            return;
        }
        let delay = self.lateness.iter().reduce(Millis::min).unwrap_or_default().max(Millis::ZERO);
        let share = (taken - forecast.own_time - delay) / forecast.wait;
        self.shares.add(share.clamp(-0.5, 2.0), 1.0);
        self.tests = self.tests.saturating_add(1);
        self.explained = self.explained.saturating_add((share < UNEXPLAINED).into());
        self.were_proven |= self.count == self.engines && self.explained >= FEWEST_TESTS && self.shares.get() >= PROVEN;
        let count = match self.shares.get() {
            _ if self.tests < FEWEST_TESTS => return,
            ..MORE_LANES => (self.count * 2).min(MAX_LANES),
            FEWER_LANES.. if self.count > self.engines => (self.count / 2).max(self.engines),
            _ => return,
        };
        let Self { engines, were_proven, .. } = *self;
        *self = Self { count, engines, were_proven, lateness: std::mem::take(&mut self.lateness), ..Self::default() };
    }
}
