//! Small running statistics.

use std::collections::VecDeque;

use super::{Millis, Moment};

/// A running mean that follows its first samples quickly, and later about the last `MEMORY`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mean<const MEMORY: u32> {
    value: f64,
    weight: f64,
}

impl<const MEMORY: u32> Mean<MEMORY> {
    pub fn assuming(value: f64) -> Self {
        Self { value, weight: 0.0 }
    }

    pub fn get(&self) -> f64 {
        self.value
    }

    pub fn known(&self) -> Option<f64> {
        (self.weight > 0.0).then_some(self.value)
    }

    /// `weight` is at most 1. The assumption counts as half a sample.
    pub fn add(&mut self, sample: f64, weight: f64) {
        self.weight = (self.weight + weight).min(f64::from(MEMORY));
        self.value += (sample - self.value) * weight / (self.weight + 0.5);
    }
}

/// The ratio of two running sums, so that large requests count for more.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ratio<const MEMORY: u32> {
    part: f64,
    whole: f64,
}

impl<const MEMORY: u32> Ratio<MEMORY> {
    pub fn add(&mut self, part: f64, whole: f64) {
        let keep = 1.0 - 1.0 / f64::from(MEMORY);
        *self = Self { part: self.part * keep + part, whole: self.whole * keep + whole };
    }

    pub fn known(&self) -> Option<f64> {
        (self.whole > 0.0).then(|| self.part / self.whole)
    }
}

/// The last `COUNT` samples.
#[derive(Clone, Debug, Default)]
pub(crate) struct Recent<T, const COUNT: usize>(VecDeque<T>);

impl<T: Copy, const COUNT: usize> Recent<T, COUNT> {
    pub fn push(&mut self, sample: T) {
        self.keep_last(COUNT - 1);
        self.0.push_back(sample);
    }

    pub fn keep_last(&mut self, count: usize) {
        self.0.drain(..self.0.len().saturating_sub(count));
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = T> {
        self.0.iter().copied()
    }
}

/// The value that this `share` of the values lie below, if there are `at_least` so many.
pub(crate) fn quantile(values: impl Iterator<Item = f64>, share: f64, at_least: usize) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    let position = (values.len().saturating_sub(1) as f64 * share).round() as usize;
    (values.len() >= at_least.max(1)).then(|| *values.select_nth_unstable_by(position, f64::total_cmp).1)
}

pub(crate) fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

/// A sum whose parts lose half of their weight every so many `SECONDS`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Fading<const SECONDS: u32> {
    sum: f64,
    at: Moment,
}

impl<const SECONDS: u32> Fading<SECONDS> {
    /// A steady rate gives a sum of as much as comes in this time.
    pub const MEAN_LIFE: Millis = Millis(1e3 * SECONDS as f64 / std::f64::consts::LN_2);

    pub fn add(&mut self, part: f64, now: Moment) {
        *self = Self { sum: self.get(now) + part, at: now };
    }

    pub fn get(&self, now: Moment) -> f64 {
        if self.sum == 0.0 { 0.0 } else { self.sum * (-(now.ms_since(self.at) / Self::MEAN_LIFE)).exp() }
    }
}
