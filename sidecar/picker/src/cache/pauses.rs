//! How long conversations of one kind pause, as a life table: of those that were idle for so long, how many came back.

use crate::base::Millis;

/// Each bucket ends this many times later than the last.
const GROWTH: f64 = 1.25;
const SHORTEST: Millis = Millis(100.0);
const BUCKETS: usize = 40;
/// About so many pauses are remembered.
const MEMORY: f64 = 1024.0;
/// As if so many more conversations had stayed away, so that a few that return prove nothing.
const DOUBT: f64 = 1.0;
const FEWEST_RETURNS: f64 = 8.0;
/// The chance of a return from which a conversation is live.
const LIKELY: f64 = 0.4;

#[derive(Clone, Debug)]
pub(crate) struct Pauses {
    returned: [f64; BUCKETS],
    /// Those that were given up on, by how long they had been idle.
    forgotten: [f64; BUCKETS],
    /// The same for those that are idle now.
    idle: [u32; BUCKETS],
}

impl Default for Pauses {
    fn default() -> Self {
        Self { returned: [0.0; BUCKETS], forgotten: [0.0; BUCKETS], idle: [0; BUCKETS] }
    }
}

impl Pauses {
    pub fn note_return(&mut self, pause: Millis) {
        self.returned[bucket(pause)] += 1.0;
    }

    pub fn note_forgotten(&mut self, idle: Millis) {
        self.forgotten[bucket(idle)] += 1.0;
    }

    pub fn note_idle(&mut self, idle: Millis) {
        self.idle[bucket(idle)] += 1;
    }

    /// For how long a conversation stays likely to return within the `horizon`. Uses up the counts of the idle.
    pub fn settle(&mut self, horizon: Millis) -> Millis {
        let idle = std::mem::replace(&mut self.idle, [0; BUCKETS]);
        let mut stays = [1.0; BUCKETS];
        let mut at_risk = DOUBT;
        for bucket in (0..BUCKETS).rev() {
            at_risk += self.returned[bucket] + self.forgotten[bucket] + f64::from(idle[bucket]);
            stays[bucket] -= self.returned[bucket] / at_risk;
        }
        let remembered: f64 = self.returned.iter().chain(&self.forgotten).sum();
        if remembered > MEMORY {
            self.returned.iter_mut().chain(&mut self.forgotten).for_each(|count| *count *= MEMORY / remembered);
        }
        let is_likely = |&first: &usize| {
            let last = bucket(start_of(first) + horizon).max(first);
            1.0 - stays[first..=last].iter().product::<f64>() >= LIKELY
        };
        let has_evidence = self.returned.iter().sum::<f64>() >= FEWEST_RETURNS;
        start_of((0..BUCKETS).take_while(|first| has_evidence && is_likely(first)).count())
    }
}

/// The median of the pauses that have ended, if any has.
pub fn median(kinds: &[Pauses]) -> Option<Millis> {
    let counts = (0..BUCKETS).map(|bucket| kinds.iter().map(|pauses| pauses.returned[bucket]).sum::<f64>());
    let half = counts.clone().sum::<f64>() / 2.0;
    let mut totals = counts.scan(0.0, |total, count| {
        *total += count;
        Some(*total)
    });
    totals.position(|total| total > half).map(|bucket| start_of(bucket + 1))
}

fn bucket(time: Millis) -> usize {
    (((time / SHORTEST).log(GROWTH) + 1.0) as usize).min(BUCKETS - 1)
}

fn start_of(bucket: usize) -> Millis {
    if bucket == 0 { Millis::ZERO } else { SHORTEST * GROWTH.powi(bucket as i32 - 1) }
}
