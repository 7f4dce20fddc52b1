//! A histogram of plain numbers. Its owner has a lock already, and may export it under several names.

const MOST_BOUNDS: usize = 18;

/// The upper bounds of buckets, in rising order. Dashboards depend on them.
pub type Bounds = &'static [f64];

pub const LATENCY: Bounds =
    &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 3.0, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 300.0, 1200.0];
pub const TOKEN_TIME: Bounds = &[0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0];
pub const PICK_TIME: Bounds = &[2e-6, 5e-6, 1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 0.001, 0.005, 0.025, 0.1];
pub const TOKENS: Bounds =
    &[0.0, 16.0, 64.0, 256.0, 512.0, 1024.0, 2048.0, 4096.0, 8192.0, 16384.0, 32768.0, 65536.0, 131072.0, 1048576.0];
pub const BYTES: Bounds = &[256.0, 1024.0, 4096.0, 16384.0, 65536.0, 262144.0, 1048576.0, 4194304.0, 16777216.0];
pub const SHARE: Bounds = &[0.01, 0.05, 0.1, 0.25, 0.5, 0.75];
pub const ERROR: Bounds = &[0.05, 0.1, 0.15, 0.25, 0.4, 0.6, 1.0, 3.0];

#[derive(Clone, Debug)]
pub struct Histogram {
    bounds: Bounds,
    /// One for each bound, and one for what is above them all.
    counts: [u64; MOST_BOUNDS + 1],
    sum: f64,
}

impl Histogram {
    pub fn new(bounds: Bounds) -> Self {
        debug_assert!(bounds.len() <= MOST_BOUNDS && bounds.is_sorted());
        Self { bounds, counts: Default::default(), sum: 0.0 }
    }

    /// An unknown value is not observed.
    pub fn observe(&mut self, value: impl Into<Option<f64>>) {
        if let Some(value) = value.into() {
            self.counts[self.bounds.partition_point(|&bound| bound < value)] += 1;
            self.sum += value;
        }
    }

    /// `other` has the same bounds.
    pub fn merge(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        self.sum += other.sum;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn sum(&self) -> f64 {
        self.sum
    }

    /// Each bound, and how many values were no more than it.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        self.bounds.iter().zip(self.counts).scan(0, |below, (&bound, count)| {
            *below += count;
            Some((bound, *below))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_includes_its_bound() {
        let mut histogram = Histogram::new(&[1.0, 2.0]);
        [Some(1.0), Some(1.5), None, Some(9.0)].into_iter().for_each(|value| histogram.observe(value));
        assert_eq!(histogram.buckets().collect::<Vec<_>>(), [(1.0, 1), (2.0, 2)]);
        assert_eq!((histogram.count(), histogram.sum()), (3, 11.5));
    }
}
