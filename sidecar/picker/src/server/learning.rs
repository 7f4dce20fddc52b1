//! What a request that was served teaches of its rank.

use super::{estimates::Estimates, placement::Placement, rank::Rank};
use crate::{
    base::{Bytes, Millis, Moment, Prompt, Tokens, Usage},
    cache::{Hit, Match, Reuse},
    latency::{Sample, Timing, Work},
};

/// A shorter response says little of the speed of decoding.
const MIN_TELLING_OUTPUT: Tokens = Tokens(4.0);
/// A time is a sample only if other requests' prefills had less than this share of it.
const MAX_OTHERS_SHARE: f64 = 0.3;
/// A first token that is this many times early may have been cached before the picker knew the rank.
const UNFORESEEN_HIT: f64 = 3.0;
/// A request that restores more from a lower tier teaches the price of that, and not the speed of prefill.
const MIN_TELLING_RESTORE: Tokens = Tokens(512.0);
/// A prompt of this size is a full sample of the tokens in a byte. A chat template's own tokens swamp an eighth of it.
const FULL_SAMPLE_BYTES: f64 = 8192.0;

/// How long a request that was served took.
#[derive(Clone, Copy, Debug)]
pub(super) struct Times {
    first_token: Option<Millis>,
    was_streamed: bool,
    whole: Millis,
    output: Tokens,
}

impl Times {
    /// `first_byte` is known if the response was streamed.
    pub fn new(first_byte: Option<Millis>, whole: Millis, output: Tokens) -> Self {
        let first_token = match first_byte {
            // A response of one token, or of none as with embeddings, is its own first token.
            _ if output <= Tokens(1.0) => first_byte.or(Some(whole)),
            // What comes in a quarter of the time of each later token was no token.
            first => first.filter(|&first| first * output.0 > (whole - first) * 0.25),
        };
        Self { first_token, was_streamed: first_byte.is_some(), whole, output }
    }
}

impl Rank {
    /// Learns from a request's token counts.
    pub(super) fn learn_usage(&mut self, prompt: &Prompt, placement: &Placement, usage: Usage, reuse: &mut Reuse) {
        let Some(tokens @ 1..) = usage.prompt_tokens else { return };
        placement.session.into_iter().for_each(|key| self.cache.learn_size(key, prompt, tokens, usage.cached_tokens));
        let bytes = f64::from(prompt.bytes()) + f64::from(prompt.unindexed);
        if bytes >= FULL_SAMPLE_BYTES / 8.0 {
            let weight = (bytes / FULL_SAMPLE_BYTES).min(1.0);
            reuse.tokens_per_byte.add(tokens_per_byte(tokens, placement.load.context), weight);
        }
        let Some(cached) = usage.cached_tokens else { return };
        self.cache.error.add(placement.predicted_cached_tokens.min(tokens).abs_diff(cached).into(), tokens.into());
        if let Match { known: Some((_, before)), response: response @ 1.., .. } = placement.found
            && let Some(reused) = cached.checked_sub(before)
        {
            reuse.of_responses.add(reused.min(response).into(), response.into());
        }
        // The engine counts what it restores as cached.
        let in_any_tier = placement.found.known.map_or(Bytes::ZERO, |(bytes, _)| bytes.into());
        let hit = Hit { bytes: placement.hit.bytes.max(in_any_tier), ..placement.hit };
        self.cache.learn_hit(hit, placement.load.context, tokens, cached);
    }

    /// A stream is two samples: its first token, and the rest. Any other response is one.
    pub(super) fn samples(
        &mut self,
        placement: &Placement,
        times: Times,
        usage: Usage,
        estimates: &mut Estimates,
        now: Moment,
    ) -> [Option<Sample>; 2] {
        let Times { first_token, was_streamed, whole, output } = times;
        let timing = *self.timing(estimates);
        self.alive_at = now;
        first_token.filter(|_| !was_streamed).into_iter().for_each(|time| self.waits.test(&placement.forecast, time));

        let steps = self.mean_step(placement, estimates, now) * (output.0 - 1.0).max(0.0);
        let decoding = steps + self.stalls(placement, &timing, now);
        let mut samples = [None, None];
        if let Some(first_token) = first_token.filter(|_| output >= MIN_TELLING_OUTPUT) {
            samples[0] = Some(Sample { work: decoding, taken: whole - first_token });
            estimates.fit.is_fitted().then(|| estimates.stretch.add((whole - first_token).0, timing.of(steps).0));
        }
        let (rest, taken) = first_token.map_or((decoding, whole), |time| (Work::default(), time));
        let work = self.first_token_work(placement, usage) + rest;
        let sample = Sample { work, taken: taken - placement.forecast.wait };
        let restored = estimates.tokens(placement.found.restored.into_iter().sum::<u32>());
        if let Some(tokens) = placement.received {
            estimates.transfer.add(tokens, sample.taken - timing.of(work), now);
        } else if self.is_clean(placement, &timing, sample) {
            if restored <= MIN_TELLING_RESTORE {
                samples[1] = Some(sample);
            } else if let Some(time) = first_token {
                learn_restore_price(placement, restored, time, &timing, estimates);
            }
        }
        samples
    }

    /// By the engine's own counts, where it gives them.
    fn first_token_work(&self, placement: &Placement, usage: Usage) -> Work {
        let mut start = placement.start;
        if let Some(tokens @ 1..) = usage.prompt_tokens.filter(|_| placement.received.is_none()) {
            let foreseen = Tokens::from(tokens) * (start.cached / start.tokens.max(Tokens(1.0)));
            start.tokens = tokens.into();
            start.cached = usage.cached_tokens.filter(|_| self.cache.reports_hits).map_or(foreseen, Tokens::from);
        }
        start.work()
    }

    /// The prefills that came after a request, as far as they are done.
    fn stalls(&self, placement: &Placement, timing: &Timing, now: Moment) -> Work {
        let given = (self.prefill_given - placement.prefill_given) * self.engines().recip();
        given * (1.0 - self.backlog.remaining(now) / timing.of(given).max(Millis(1e-3))).max(0.0)
    }

    /// Whether a sample's time went on the work that it names.
    fn is_clean(&self, placement: &Placement, timing: &Timing, Sample { work, taken }: Sample) -> bool {
        // An engine batches a prompt with those that follow it closely, and its first token then waits for theirs.
        let followers = self.occupancy(timing.of(placement.followers));
        let others = placement.forecast.wait + followers;
        let may_be_hit = taken * UNFORESEEN_HIT < timing.of(placement.start.work()) && !self.cache.is_known();
        placement.had_room && others < timing.of(work) * MAX_OTHERS_SHARE && !may_be_hit
    }
}

/// Within what text can have. Images and templates make some counts no guide to other prompts.
pub(super) fn tokens_per_byte(tokens: u32, bytes: Bytes) -> f64 {
    Bytes::from(tokens).share_of(bytes).clamp(0.1, 1.0)
}

/// A request whose first token took so long has `restored` so many tokens from a lower tier.
fn learn_restore_price(
    placement: &Placement,
    restored: Tokens,
    time: Millis,
    timing: &Timing,
    estimates: &mut Estimates,
) {
    let [from_cpu, from_disk] = placement.found.restored;
    let cached = placement.start.cached.max(restored);
    let excess = (time - placement.forecast.time_to_first_token()) / timing.prefill(cached, cached - restored);
    let price = &mut estimates.reuse.restore_prices[usize::from(from_disk > from_cpu)];
    price.add((price.get() + excess).clamp(0.0, 1.0), (restored / (restored + placement.start.uncached())).min(1.0));
}
