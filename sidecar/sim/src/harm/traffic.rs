//! The traffic of a scenario.

use std::time::Duration;

use fastrand::Rng;

use crate::{Client, Content, Turn, Workload};

const BLOCK_TOKENS: u32 = 64;
/// A prompt that is over every context limit that a scenario sets.
const OVERSIZED_TOKENS: u32 = 300_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Traffic {
    pub requests: u32,
    /// Requests a second, on average.
    pub rate: f64,
    pub arrivals: Arrivals,
    /// The median prompt, and how many times larger or smaller one may be.
    pub prompt_tokens: u32,
    pub spread: f64,
    /// The median response. It varies as prompts do.
    pub output_tokens: u32,
    /// How many system prompts there are, and the length of each.
    pub system_prompts: u64,
    pub system_tokens: u32,
    /// The turns of a conversation. Each repeats all before it, and follows a pause of about `pause`.
    pub turns: u32,
    pub pause: Duration,
    /// The share of prompts that are too long for any server.
    pub oversized: f64,
    pub non_streamed: f64,
    pub usage: bool,
    /// The share of clients that have a high priority, and that ask for the second model.
    pub urgent: f64,
    pub second_model: f64,
    pub tenants: u64,
}

/// When conversations begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrivals {
    Poisson,
    /// So many at once.
    Bursts(u32),
    /// Five times as many in the last half as in the first.
    Surge,
}

impl Traffic {
    pub fn workload(&self, seed: u64) -> Workload {
        let mut rng = Rng::with_seed(seed);
        let mut start = 0.0;
        let conversations = self.requests.div_ceil(self.turns);
        let client = |index: u32| {
            let gaps = match self.arrivals {
                Arrivals::Poisson => 1.0,
                Arrivals::Bursts(size) => f64::from(if index.is_multiple_of(size) { size } else { 0 }),
                Arrivals::Surge if index < conversations / 6 => 3.0,
                Arrivals::Surge => 0.6,
            };
            start -= (1.0 - rng.f64()).ln() * gaps * f64::from(self.turns) / self.rate;
            Client {
                turns: self.conversation(Duration::from_secs_f64(start), &mut rng),
                model: (rng.f64() < self.second_model).into(),
                priority: (rng.f64() < self.urgent).into(),
                // The first tenants send the most.
                tenant: rng.u64(..self.tenants).min(rng.u64(..self.tenants)),
            }
        };
        Workload { clients: (0..conversations).map(client).collect() }
    }

    /// How long conversations keep beginning.
    pub fn span(&self) -> Duration {
        Duration::from_secs_f64(f64::from(self.requests) / self.rate)
    }

    fn conversation(&self, start: Duration, rng: &mut Rng) -> Vec<Turn> {
        let vary =
            |median: u32, rng: &mut Rng| (f64::from(median) * self.spread.powf(2.0 * rng.f64() - 1.0)).ceil() as u32;
        let system = rng.u64(..self.system_prompts);
        let name = rng.u64(..);
        let mut tokens = self.system_tokens + vary(self.prompt_tokens, rng);
        let turn = |turn| {
            let system = std::iter::repeat_n(system, (self.system_tokens / BLOCK_TOKENS) as usize);
            let length = if rng.f64() < self.oversized { OVERSIZED_TOKENS } else { tokens };
            let output_tokens = if self.output_tokens > 1 { vary(self.output_tokens, rng) } else { 1 };
            let pause = if turn == 0 { start } else { self.pause.mul_f64(2.0 * rng.f64()) };
            tokens += output_tokens + rng.u32(10..100);
            Turn { pause, prompt: Content::new(length, BLOCK_TOKENS, system, name), output_tokens }
        };
        (0..self.turns).map(turn).collect()
    }
}
