//! How usher and the plain balancer did in one scenario.

use std::time::Duration;

/// In no scenario may usher's mean time be more than this many times the plain balancer's.
pub const MAX_RATIO: f64 = 1.10;
/// Nor more than this, in 99 of 100.
pub const USUAL_RATIO: f64 = 1.03;
/// Nor may it fail more requests than the plain balancer does plus this share of all.
pub const MAX_EXTRA_FAILURES: f64 = 0.01;

/// Each pair is usher's figure, then the plain balancer's. A time runs from a request's first attempt to its last byte.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Trial {
    pub requests: usize,
    pub failed: [usize; 2],
    /// Over the requests that either balancer served. One that this balancer failed counts as long as the slowest that
    /// either served, since otherwise to fail requests would be a way to be quick.
    pub mean_ms: [f64; 2],
    /// Over the requests that this balancer served.
    pub served_mean_ms: [f64; 2],
}

impl Trial {
    /// From the time of each request, or `None` if it failed, in the same order.
    pub(super) fn new(usher: &[Option<Duration>], plain: &[Option<Duration>]) -> Self {
        let slowest = usher.iter().chain(plain).flatten().max().copied().unwrap_or_default();
        let charged = |(own, other): (&Option<Duration>, &Option<Duration>)| own.or(other.and(Some(slowest)));
        Self {
            requests: usher.len(),
            failed: [usher, plain].map(|times| times.iter().filter(|time| time.is_none()).count()),
            mean_ms: [(usher, plain), (plain, usher)]
                .map(|(own, other)| mean_ms(own.iter().zip(other).filter_map(charged))),
            served_mean_ms: [usher, plain].map(|times| mean_ms(times.iter().flatten().copied())),
        }
    }

    pub fn ratio(&self) -> f64 {
        ratio(self.mean_ms)
    }

    pub fn served_ratio(&self) -> f64 {
        ratio(self.served_mean_ms)
    }

    /// As a share of all requests. Negative if usher failed fewer.
    pub fn extra_failures(&self) -> f64 {
        (self.failed[0] as f64 - self.failed[1] as f64) / self.requests.max(1) as f64
    }

    /// How far usher is behind, on the worse of the two counts. Above 1 it has broken a limit.
    pub fn harm(&self) -> f64 {
        ((self.ratio() - 1.0) / (MAX_RATIO - 1.0)).max(self.extra_failures() / MAX_EXTRA_FAILURES)
    }
}

fn mean_ms(times: impl Iterator<Item = Duration>) -> f64 {
    let (sum, count) = times.fold((0.0, 0.0_f64), |(sum, count), time| (sum + time.as_secs_f64() * 1e3, count + 1.0));
    sum / count.max(1.0)
}

/// 1 if either balancer has no time to show.
fn ratio([usher, plain]: [f64; 2]) -> f64 {
    if usher > 0.0 && plain > 0.0 { usher / plain } else { 1.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failing_a_request_is_no_way_to_be_quick() {
        let times = |seconds: [u64; 4]| seconds.map(|seconds| (seconds > 0).then(|| Duration::from_secs(seconds)));
        let trial = Trial::new(&times([1, 1, 0, 0]), &times([1, 1, 4, 0]));
        assert_eq!((trial.failed, trial.ratio(), trial.served_ratio()), ([2, 1], 1.0, 0.5));
        assert_eq!(trial.harm(), 25.0);
    }
}
