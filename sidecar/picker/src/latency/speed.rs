//! Learning how fast engines are.
//!
//! Each figure is a quantile of the last few samples, so one wild sample moves nothing, and a lasting change is
//! followed. Accidents only add time, so the quantile is a low one.

use crate::base::{Millis, Recent, Work, quantile};

const FEWEST_SAMPLES: usize = 3;
const QUANTILE: f64 = 0.35;
/// In a prefill shorter than this, the network and the engine's step hide the speed.
const MIN_TELLING_WORK: Work = Work(20.0);
/// Fixed delay can be told from prefill once so many pairs of samples differ this many times in size.
const FEWEST_PAIRS: usize = 6;
const PAIR_SPREAD: f64 = 2.0;
/// A delay is within the error of the fit unless it is this long, and this share of the quicker first tokens.
const MIN_DELAY: Millis = Millis(30.0);
const MIN_DELAY_SHARE: f64 = 0.5;
const MAX_PREFILL_TO_DECODE: f64 = 4.0;

/// How an engine differs from the reference.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Speed {
    /// How many times longer it takes over a prefill, and over a decoding step.
    pub prefill: f64,
    pub decode: f64,
    /// What a first token takes whatever the prompt and the load.
    pub delay: Millis,
}

impl Speed {
    pub fn time_to_first_token(&self, work: Work) -> Millis {
        self.delay + work.at(self.prefill)
    }
}

pub(crate) type PoolSpeed = SpeedFit<32>;

/// A speed, as the last so many samples of each kind show it.
#[derive(Debug, Default)]
pub(crate) struct SpeedFit<const SAMPLES: usize> {
    /// Requests that had the engine's prefill to themselves: their work, and the time to their first token.
    prefills: Recent<(Work, Millis), SAMPLES>,
    decodes: Recent<f64, SAMPLES>,
    counts: Recent<f64, SAMPLES>,
    counted: Option<f64>,
    pub prefill: Option<f64>,
    pub decode: Option<f64>,
    pub delay: Millis,
    /// The slowness and the delay as they were fitted. The two above count a short delay as prefill.
    line: Option<(f64, Millis)>,
}

impl<const SAMPLES: usize> SpeedFit<SAMPLES> {
    /// Until one of the two slownesses is known, the other stands in for it.
    #[inline]
    pub fn speed(&self) -> Speed {
        let prefill = self.prefill.or(self.decode).unwrap_or(1.0);
        Speed { prefill, decode: self.decode.unwrap_or(prefill), delay: self.delay }
    }

    /// [`Self::speed`] for a model of the engine, in which even a short delay must not grow with the prompt.
    pub fn fitted_speed(&self) -> Speed {
        let speed = self.speed();
        self.line.map_or(speed, |(prefill, delay)| Speed { prefill, delay, ..speed })
    }

    pub fn add_prefill(&mut self, work: Work, taken: Millis) {
        self.prefills.push((work, taken));
        let Some(slope) = self.slope() else { return };
        let Some((delay, quick)) = self.quick_time(slope).zip(self.quick_time(0.0)) else { return };
        self.line = Some((slope, delay.max(Millis::ZERO)));
        (self.prefill, self.delay) = if delay >= (quick * MIN_DELAY_SHARE).max(MIN_DELAY) {
            (Some(slope), delay)
        } else {
            (self.slowness_after(Millis::ZERO).or(self.prefill), Millis::ZERO)
        };
    }

    /// How the time to a first token grows with the work: Theil and Sen's slope, over pairs a few places apart.
    fn slope(&self) -> Option<f64> {
        let pairs = (1..=FEWEST_PAIRS).flat_map(|apart| self.prefills.iter().zip(self.prefills.iter().skip(apart)));
        let slopes = pairs
            .filter(|(a, b)| a.0.max(b.0) >= a.0.min(b.0) * PAIR_SPREAD + MIN_TELLING_WORK)
            .map(|(a, b)| (a.1 - b.1).0 / (a.0 - b.0).0);
        let estimates = match quantile(slopes, 0.5, FEWEST_PAIRS) {
            Some(slope) => [Some(plausible(slope)), self.counted, None],
            None => [self.slowness_after(self.delay).or(self.prefill), self.counted, self.prefill_ceiling()],
        };
        estimates.into_iter().flatten().reduce(f64::min)
    }

    /// The median slowness, if each first token has this `delay` in it.
    fn slowness_after(&self, delay: Millis) -> Option<f64> {
        let telling = self.prefills.iter().filter(|&(work, _)| work >= MIN_TELLING_WORK);
        quantile(telling.map(|(work, taken)| plausible((taken - delay).0 / work.0)), 0.5, FEWEST_SAMPLES)
    }

    /// What the quicker first tokens take beyond their prefill at this `slowness`.
    fn quick_time(&self, slowness: f64) -> Option<Millis> {
        let times = self.prefills.iter().map(|(work, taken)| (taken - work.at(slowness)).0);
        quantile(times, QUANTILE, FEWEST_SAMPLES).map(Millis)
    }

    /// The engine's own count of its prefill time leaves out the fixed delay, but takes in the rest of each batch.
    pub fn add_counted(&mut self, slowness: f64) {
        self.counts.push(plausible(slowness));
        self.counted = quantile(self.counts.iter(), QUANTILE, FEWEST_SAMPLES);
        if self.prefills.iter().len() < FEWEST_SAMPLES {
            self.prefill =
                self.counted.map(|counted| counted.min(self.prefill_ceiling().unwrap_or(counted))).or(self.prefill);
        }
    }

    /// With prompts of one size, a long first token may be either prefill or delay. This much is the most for prefill.
    fn prefill_ceiling(&self) -> Option<f64> {
        self.decode.map(|decode| decode * MAX_PREFILL_TO_DECODE)
    }

    pub fn add_decode(&mut self, slowness: f64) {
        self.decodes.push(plausible(slowness));
        self.decode = quantile(self.decodes.iter(), QUANTILE, FEWEST_SAMPLES).or(self.decode);
    }

    /// How many times longer than at `speed` each of the prefills took, and each of the decodes.
    pub fn prefills_against(&self, speed: Speed) -> impl Iterator<Item = f64> {
        let counts = self.counts.iter().filter(|_| self.prefills.iter().len() < FEWEST_SAMPLES);
        let timed = self.prefills.iter().map(move |(work, taken)| taken / speed.time_to_first_token(work));
        timed.chain(counts.map(move |slowness| slowness / speed.prefill))
    }

    pub fn decodes_against(&self, speed: Speed) -> impl Iterator<Item = f64> {
        self.decodes.iter().map(move |slowness| slowness / speed.decode)
    }

    /// Lets the next few samples outvote the old ones.
    pub fn loosen(&mut self) {
        self.prefills.keep_last(FEWEST_SAMPLES - 1);
        self.decodes.keep_last(FEWEST_SAMPLES - 1);
    }
}

fn plausible(slowness: f64) -> f64 {
    slowness.clamp(1e-3, 1e4)
}
