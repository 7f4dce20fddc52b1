//! A rank's speed. It is the pool's unless the rank's own samples plainly say otherwise, since noise must not
//! make one of several equal ranks everybody's favourite.

use super::speed::{PoolSpeed, Speed, SpeedFit};

/// A rank differs from the pool if this share of its samples are this many times off, the same way.
const AGREEMENT: f64 = 0.85;
const SAME: f64 = 1.3;
/// The same, if more than this share of about so many scrapes showed other senders.
const SAME_IF_SHARED: f64 = 4.0;
const MAX_SHARED: f64 = 0.25;
const SHARED_MEMORY: f64 = 32.0;
/// A rank that has been passed over for so many rounds is given the pool's speed, so that it gets another try.
const STALE_ROUNDS: f64 = 32.0;

#[derive(Debug, Default)]
pub(crate) struct OwnSpeed {
    pub fit: SpeedFit<12>,
    prefill_differs: bool,
    decode_differs: bool,
    last_used: f64,
    /// The share of recent scrapes that showed requests of other senders, which pass for slowness.
    shared: f64,
}

impl OwnSpeed {
    #[inline]
    pub fn within(&self, pool: &PoolSpeed, round: f64) -> Speed {
        self.choose(pool, round, pool.speed(), SpeedFit::speed)
    }

    /// The same for [`SpeedFit::fitted_speed`].
    pub fn fitted_within(&self, pool: &PoolSpeed, round: f64) -> Speed {
        self.choose(pool, round, pool.fitted_speed(), SpeedFit::fitted_speed)
    }

    /// The pool's `speed`, with the parts in which the rank's `own` differs.
    #[inline]
    fn choose(&self, pool: &PoolSpeed, round: f64, mut speed: Speed, own: impl Fn(&SpeedFit<12>) -> Speed) -> Speed {
        if (self.prefill_differs || self.decode_differs) && round - self.last_used <= STALE_ROUNDS {
            let own = own(&self.fit);
            if self.prefill_differs || pool.prefill.is_none() {
                speed.prefill = own.prefill;
                speed.delay = own.delay;
            }
            if self.decode_differs || pool.decode.is_none() {
                speed.decode = own.decode;
            }
        }
        speed
    }

    /// The rank gets a request.
    pub fn note_use(&mut self, round: f64) {
        if round - std::mem::replace(&mut self.last_used, round) > STALE_ROUNDS {
            self.fit.loosen();
        }
    }

    pub fn note_scrape(&mut self, has_other_senders: bool) {
        self.shared += (f64::from(has_other_senders) - self.shared) / SHARED_MEMORY;
    }

    /// Call this from time to time, since the pool's speed moves too.
    pub fn compare(&mut self, pool: &PoolSpeed) {
        let pool = pool.speed();
        let same = if self.shared > MAX_SHARED { SAME_IF_SHARED } else { SAME };
        self.prefill_differs = self.fit.prefill.is_some() && are_off(self.fit.prefills_against(pool), same);
        self.decode_differs = self.fit.decode.is_some() && are_off(self.fit.decodes_against(pool), same);
    }
}

fn are_off(ratios: impl Iterator<Item = f64>, same: f64) -> bool {
    let mut slower = 0.0_f64;
    let mut faster = 0.0;
    let mut all = 0.0;
    for ratio in ratios {
        slower += f64::from(ratio > same);
        faster += f64::from(ratio * same < 1.0);
        all += 1.0;
    }
    slower.max(faster) >= AGREEMENT * all
}
