//! Time as a plain number, which is cheaper to compare for every endpoint than an `Instant`.

use std::{
    ops::{Add, Sub},
    time::{Duration, Instant},
};

use super::units::Millis;

/// Nanoseconds since the picker's first event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(u64);

impl Moment {
    pub const END: Self = Self(u64::MAX);

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    pub fn ms_since(self, earlier: Self) -> Millis {
        Millis(self.0.saturating_sub(earlier.0) as f64 * 1e-6)
    }
}

/// A negative time counts as zero, here and in a subtraction.
impl Add<Millis> for Moment {
    type Output = Self;

    fn add(self, time: Millis) -> Self {
        Self(self.0.saturating_add(time.nanos()))
    }
}

impl Sub<Millis> for Moment {
    type Output = Self;

    fn sub(self, time: Millis) -> Self {
        Self(self.0.saturating_sub(time.nanos()))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)))
    }
}

/// Converts the caller's instants. It never runs backwards, though callers on several threads may.
#[derive(Debug, Default)]
pub(crate) struct Clock {
    origin: Option<Instant>,
    latest: Moment,
}

impl Clock {
    pub fn advance(&mut self, now: Instant) -> Moment {
        self.origin.get_or_insert(now);
        self.latest = self.read(now);
        self.latest
    }

    pub fn read(&self, now: Instant) -> Moment {
        let elapsed = self.origin.map_or(Duration::ZERO, |origin| now.saturating_duration_since(origin));
        self.latest.max(Moment::default() + elapsed)
    }

    pub fn instant(&self, moment: Moment) -> Option<Instant> {
        self.origin?.checked_add(Duration::from_nanos(moment.0))
    }
}
