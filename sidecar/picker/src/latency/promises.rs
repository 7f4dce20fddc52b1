//! The responses on a rank that must keep a pace, and how long they can bear to stand still for a prefill.
//!
//! Nothing reports a response's progress. But each step gives every response a token, so one count of the rank's steps
//! tells how far each has come.

use crate::base::{Millis, Moment, Slo, Tokens};

#[derive(Debug, Default)]
pub(crate) struct Promises {
    /// Oldest first.
    open: Vec<Promise>,
    last_serial: u64,
    /// The steps that the rank had taken by a moment, with those that its queued prefills will take.
    steps: f64,
    counted: Moment,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct PromiseId(u64);

#[derive(Clone, Copy, Debug)]
struct Promise {
    serial: u64,
    tpot: Millis,
    /// When its first token came or is expected, and the rank's steps by then.
    began: Moment,
    steps_before: f64,
    max_tokens: f64,
}

/// How a rank gets on with its responses: it takes a `step` in so long, once prefills leave it `free`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Decoding {
    pub step: Millis,
    pub free: Moment,
}

impl Promises {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Call this before the rank's load or its backlog changes.
    pub fn count_steps(&mut self, decoding: Decoding, now: Moment) {
        self.steps = self.steps_by(decoding, now);
        self.counted = now;
    }

    /// A prefill that is spread over so many steps has been queued.
    pub fn add_steps(&mut self, steps: f64) {
        self.steps += steps;
    }

    pub fn make(&mut self, slo: &Slo, max_tokens: Option<u32>, first_token: Moment) -> PromiseId {
        self.last_serial += 1;
        self.open.push(Promise {
            serial: self.last_serial,
            tpot: slo.tpot.into(),
            began: first_token,
            steps_before: self.steps,
            max_tokens: max_tokens.map_or(f64::INFINITY, f64::from),
        });
        PromiseId(self.last_serial)
    }

    pub fn begin(&mut self, id: PromiseId, first_token: Moment) {
        self.position(id).into_iter().for_each(|at| self.open[at].began = first_token);
    }

    pub fn end(&mut self, id: PromiseId) {
        self.position(id).map(|at| self.open.remove(at));
    }

    /// For how much longer the rank must decode, once it is free, before every response can bear a `stall`. Without
    /// `caution`, each is trusted to have a `usual` response's tokens to come, in which to catch up. One that is too
    /// far behind for that has no say.
    pub fn wait_for(&self, stall: Millis, decoding: Decoding, usual: Tokens, caution: f64, now: Moment) -> Millis {
        let start = now.max(decoding.free);
        let steps = self.steps_by(decoding, now);
        let wait = |promise: &Promise| {
            let made = steps - promise.steps_before;
            let gain = promise.tpot - decoding.step;
            let lead = Millis::from(Slo::STALL_ALLOWANCE) + promise.tpot * made - start.ms_since(promise.began);
            if lead >= stall {
                return Millis::ZERO;
            }
            let left = (promise.max_tokens - made).max(0.0);
            let to_catch_up = (stall - lead) / gain;
            let steps = match to_catch_up > left {
                _ if lead + gain * usual.0.min(left) < Millis::ZERO => 0.0,
                true => left,
                false => to_catch_up - usual.0 * (1.0 - caution),
            };
            decoding.step * steps
        };
        self.open.iter().filter(|promise| promise.tpot > decoding.step).map(wait).fold(Millis::ZERO, Millis::max)
    }

    fn steps_by(&self, Decoding { step, free }: Decoding, now: Moment) -> f64 {
        self.steps + now.ms_since(self.counted.max(free)) / step
    }

    fn position(&self, id: PromiseId) -> Option<usize> {
        self.open.binary_search_by_key(&id.0, |promise| promise.serial).ok()
    }
}
