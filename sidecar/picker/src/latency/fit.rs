//! Learns a [`Timing`] from how long work took.
//!
//! This is a regression on logarithms, since engines differ and err by factors: Gauss-Newton steps towards the likeliest
//! prices. What the samples leave open follows a prior, and a sample that is far off counts for little.

use nalgebra::SMatrix;

use super::timing::{Kinds, Timing, Work};
use crate::base::{Millis, Recent, quantile};

type Covariance = SMatrix<f64, 8, 8>;

const FEWEST_SAMPLES: usize = 3;
/// The usual error of a sample's logarithm. At twice that, a sample has half of its weight.
const NOISE: f64 = 0.15;
/// A fit goes on from the last one, by so many steps.
const STEPS: usize = 3;
/// By how much the logarithms of an engine's prices may differ from those of the prior: all but intake's together,
/// those of prefill together, and each by itself.
const SPREADS: [[f64; 8]; 3] = [
    [0.0, 0.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0],
    [0.0, 0.0, 0.7, 0.7, 0.7, 0.0, 0.0, 0.0],
    [3.0, 1.5, 1.5, 0.3, 0.7, 0.3, 1.2, 0.7],
];

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sample {
    pub work: Work,
    pub taken: Millis,
}

impl Sample {
    /// How many times longer it took than a `timing` says.
    pub(super) fn against(&self, timing: &Timing) -> f64 {
        self.taken / timing.of(self.work)
    }
}

/// The timing that the last so many samples show.
#[derive(Debug, Default)]
pub(crate) struct Fit<const SAMPLES: usize> {
    pub(super) samples: Recent<Sample, SAMPLES>,
    unfitted: usize,
    pub timing: Timing,
    /// Of the logarithms of the prices. None until there has been a fit.
    doubt: Option<Box<Covariance>>,
}

impl<const SAMPLES: usize> Fit<SAMPLES> {
    pub fn is_fitted(&self) -> bool {
        self.doubt.is_some()
    }

    /// Whether the samples fix the time of some work about as well as one sample of it would.
    pub fn knows(&self, work: Work) -> bool {
        let shares = self.shares(work);
        self.doubt.as_ref().is_some_and(|doubt| shares.dot(&(**doubt * shares)).sqrt() < 2.0 * NOISE)
    }

    pub fn add(&mut self, sample: Sample) {
        if sample.taken > Millis::ZERO {
            self.samples.push(sample);
            self.unfitted += 1;
        }
    }

    /// Fits anew if enough of the samples are new to be worth the time.
    pub fn refit(&mut self, prior: &Timing) {
        let samples = self.samples.iter().len();
        if samples < FEWEST_SAMPLES || self.unfitted * 8 < samples {
            return;
        }
        self.unfitted = 0;
        if !self.is_fitted() {
            self.timing = *prior;
        }
        // A price that has next to no share of any sample would never be found, and a fixed delay may be any length.
        let first_tokens = self.samples.iter().filter(|sample| sample.work.has_first_token());
        let excess = quantile(first_tokens.map(|it| (it.taken - self.timing.of(it.work)).0), 0.2, FEWEST_SAMPLES);
        self.timing.0[0] += excess.unwrap_or(0.0).max(0.0);

        let [all, prefill, each] = SPREADS.map(Kinds::from);
        let spread = all * all.transpose()
            + prefill * prefill.transpose()
            + Covariance::from_diagonal(&each.component_mul(&each));
        let Some(firmness) = spread.try_inverse() else { return };
        for _ in 0..STEPS {
            let mut curvature = firmness;
            let mut pull = firmness * prior.0.component_div(&self.timing.0).map(f64::ln);
            for sample in self.samples.iter() {
                let shares = self.shares(sample.work);
                let error = sample.against(&self.timing).ln();
                let weight = (NOISE.powi(2) + (error / 2.0).powi(2)).recip();
                curvature.ger(weight, &shares, &shares, 1.0);
                pull += shares * (weight * error);
            }
            let Some(doubt) = curvature.try_inverse() else { return };
            // The logarithm of a sum is nearly linear only for a short way.
            let step = doubt * pull;
            self.timing.0.component_mul_assign(&(step / step.amax().max(1.0)).map(f64::exp));
            self.doubt = Some(doubt.into());
        }
    }

    /// The share of its time that each kind of some work takes.
    fn shares(&self, work: Work) -> Kinds {
        work.0.component_mul(&self.timing.0) / self.timing.of(work).0
    }
}
