//! A server's timing. It is the pool's unless the server's own samples plainly say otherwise, since noise must not
//! make one of several equal servers everybody's favourite.

use super::{
    fit::{Fit, Sample},
    timing::Timing,
};

/// A server differs from the pool if this share of its first tokens, or of its responses, are this many times off the
/// same way.
const AGREEMENT: f64 = 0.85;
const SAME: f64 = 1.3;
/// A server that has been passed over for so many rounds is given the pool's timing, so that it gets another try.
const STALE_ROUNDS: f64 = 32.0;

#[derive(Debug, Default)]
pub(crate) struct OwnTiming {
    fit: Fit<24>,
    last_used: f64,
}

impl OwnTiming {
    /// The server gets a request. After a long time without, a few new samples can outvote the old.
    pub fn note_use(&mut self, round: f64) {
        if round - std::mem::replace(&mut self.last_used, round) > STALE_ROUNDS {
            self.fit.samples.keep_last(4);
        }
    }

    pub fn add(&mut self, sample: Sample) {
        self.fit.add(sample);
    }

    /// None if that of the `pool` will do in this `round`.
    pub fn unlike(&mut self, pool: &Timing, round: f64) -> Option<Timing> {
        let are_off = |first_tokens: bool| {
            let samples = self.fit.samples.iter().filter(|sample| sample.work.has_first_token() == first_tokens);
            let (mut slower, mut faster, mut all) = (0.0_f64, 0.0, 0.0);
            for ratio in samples.map(|sample| sample.against(pool)) {
                slower += f64::from(ratio > SAME);
                faster += f64::from(ratio * SAME < 1.0);
                all += 1.0;
            }
            slower.max(faster) >= (AGREEMENT * all).max(3.0)
        };
        (round - self.last_used <= STALE_ROUNDS && (are_off(true) || are_off(false))).then(|| {
            self.fit.refit(pool);
            self.fit.timing
        })
    }
}
