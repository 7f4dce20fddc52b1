//! Timestamps, which publishers write in any unit and rarely say which.

use std::{fmt, str::FromStr, time::Duration};

use jiff::{civil::DateTime, tz::TimeZone};

/// The seconds since 1970 of the years 2020 to 2050. A number in this range, in some unit, is taken for a date.
const PRESENT: std::ops::Range<f64> = 1.57e9..2.53e9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeUnit {
    Seconds,
    Milliseconds,
    Microseconds,
    Nanoseconds,
}

impl TimeUnit {
    const ALL: [Self; 4] = [Self::Seconds, Self::Milliseconds, Self::Microseconds, Self::Nanoseconds];

    /// The unit in which `timestamp` is a date of our time, if there is one.
    pub(super) fn of_date(timestamp: f64) -> Option<Self> {
        Self::ALL.into_iter().find(|unit| PRESENT.contains(&(timestamp / unit.per_second())))
    }

    pub(super) fn duration(self, timestamp: f64) -> Option<Duration> {
        Duration::try_from_secs_f64(timestamp / self.per_second()).ok()
    }

    fn per_second(self) -> f64 {
        1000_f64.powi(self as i32)
    }

    fn names(self) -> [&'static str; 2] {
        match self {
            Self::Seconds => ["s", "seconds"],
            Self::Milliseconds => ["ms", "milliseconds"],
            Self::Microseconds => ["us", "microseconds"],
            Self::Nanoseconds => ["ns", "nanoseconds"],
        }
    }
}

impl fmt::Display for TimeUnit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names()[1])
    }
}

impl FromStr for TimeUnit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_named = |unit: &Self| unit.names().iter().any(|name| name.eq_ignore_ascii_case(text.trim()));
        Self::ALL.into_iter().find(is_named).ok_or("expected s, ms, us or ns")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Timestamp {
    /// In a unit that only the whole file can show.
    Number(f64),
    /// Since 1970.
    Date(Duration),
}

impl Timestamp {
    pub fn number(self) -> Option<f64> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }
}

impl FromStr for Timestamp {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let instant = || {
            let in_utc = || text.trim().parse::<DateTime>().ok()?.to_zoned(TimeZone::UTC).ok().map(|it| it.timestamp());
            text.trim().parse::<jiff::Timestamp>().ok().or_else(in_utc)
        };
        let date = || instant()?.as_duration().try_into().ok().map(Self::Date);
        text.trim()
            .parse()
            .ok()
            .map(Self::Number)
            .or_else(date)
            .ok_or("not a number, or a time such as 2023-11-16 18:15:46.680")
    }
}
