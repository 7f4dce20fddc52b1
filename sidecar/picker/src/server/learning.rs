//! What a request that was served teaches of its rank.

use super::{estimates::Estimates, placement::Placement, rank::Rank};
use crate::{
    base::{Bytes, Millis, Moment, Prompt, Tokens, Usage},
    cache::{Hit, Match, Reuse},
    latency::engine,
};

/// A shorter response says little of the speed of decoding.
const MIN_TELLING_OUTPUT: Tokens = Tokens(4.0);
/// Nor does a response whose decoding had less than this share of its time.
const MIN_DECODE_SHARE: f64 = 0.3;
/// A first token takes at least this share of the mean time of the others.
const MIN_FIRST_TOKEN_SHARE: f64 = 0.25;
/// A predicted wait of up to this share of a request's own time can be taken off.
const MAX_KNOWN_WAIT: f64 = 0.5;
/// The prefills that followed a request may account for this share of its first token.
const MAX_FOLLOWERS: f64 = 0.25;
/// A request that restores more from a lower tier teaches the price of that, and not the speed of prefill.
const MIN_TELLING_RESTORE: Tokens = Tokens(512.0);
/// Predictions are this many times off by chance.
const TOLERANCE: f64 = 1.25;
/// A prompt of this size is a full sample of the tokens in a byte. A chat template's own tokens swamp an eighth of it.
const FULL_SAMPLE_BYTES: f64 = 8192.0;

/// How long a request that was served took.
#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    pub first_token: Option<Millis>,
    was_streamed: bool,
    whole: Millis,
    output: Tokens,
}

impl Timing {
    /// `first_byte` is known if the response was streamed.
    pub fn new(first_byte: Option<Millis>, whole: Millis, output: Tokens) -> Self {
        let first_token = match first_byte {
            // A response of one token, or of none as with embeddings, is its own first token.
            _ if output <= Tokens(1.0) => first_byte.or(Some(whole)),
            // What comes much sooner than each later token was no token.
            first => first.filter(|&first| first * output.0 > (whole - first) * MIN_FIRST_TOKEN_SHARE),
        };
        Self { first_token, was_streamed: first_byte.is_some(), whole, output }
    }
}

impl Rank {
    /// Learns from a request's token counts. Returns whether its cache hit was about as predicted.
    pub(super) fn learn_usage(
        &mut self,
        prompt: &Prompt,
        placement: &Placement,
        usage: Usage,
        reuse: &mut Reuse,
    ) -> bool {
        let Some(tokens @ 1..) = usage.prompt_tokens else { return true };
        let bytes = f64::from(prompt.bytes()) + f64::from(prompt.unindexed);
        if bytes >= FULL_SAMPLE_BYTES / 8.0 {
            let weight = (bytes / FULL_SAMPLE_BYTES).min(1.0);
            self.cache.learn_tokens_per_byte((f64::from(tokens) / bytes).clamp(0.1, 1.0), weight, reuse);
        }
        let Some(cached) = usage.cached_tokens else { return true };
        self.cache.error.add(placement.predicted_cached_tokens.min(tokens).abs_diff(cached).into(), tokens.into());
        if let Match { known: Some((_, before)), response: response @ 1.., .. } = placement.found
            && let Some(reused) = cached.checked_sub(before)
        {
            reuse.of_responses.add(reused.min(response).into(), response.into());
        }
        // The engine counts what it restores as cached.
        let in_any_tier = placement.found.known.map_or(Bytes::ZERO, |(bytes, _)| bytes.into());
        let hit = Hit { bytes: placement.hit.bytes.max(in_any_tier), ..placement.hit };
        self.cache.learn_hit(hit, placement.load.context, tokens, cached)
    }

    /// Learns from how long a request took. Its prefill teaches nothing unless its cache hit was `foreseen`.
    pub(super) fn learn_timing(
        &mut self,
        placement: &Placement,
        timing: Timing,
        foreseen: bool,
        estimates: &mut Estimates,
        now: Moment,
    ) {
        let Timing { first_token, was_streamed, whole, output } = timing;
        let Placement { forecast, work, received, .. } = *placement;
        let speed = self.speed(estimates);
        self.alive_at = now;
        if received.is_none() {
            self.work_per_token.add(work.0, placement.uncached.0);
            foreseen.then(|| self.learn_prefill(placement, timing, estimates));
        }
        first_token.filter(|_| !was_streamed).into_iter().for_each(|time| self.lanes.test(&forecast, time));

        // Until its last token, a request also waits for the prefills that come after it.
        let given = self.occupancy(self.prefill_given - placement.prefill_given, speed);
        let stalls = (given - self.backlog.remaining(now)).max(Millis::ZERO);
        let context_seen = self.average_load(estimates, now).context_seen - placement.context_seen;
        let context = Bytes((context_seen / now.ms_since(placement.sent).0.max(1e-3)) as u64);
        let steps = self.step(context, estimates) * (output.0 - 1.0).max(0.0);
        let to_first_token = forecast.time_to_first_token();
        if let Some(tokens) = received {
            let to_decoding = first_token.unwrap_or(whole - stalls - steps.at(speed.decode));
            estimates.transfer.add(tokens, to_decoding - forecast.wait - speed.time_to_first_token(work), now);
        }
        if output >= MIN_TELLING_OUTPUT && (first_token.is_some() || received.is_none()) {
            let decoding = whole - first_token.unwrap_or(to_first_token) - stalls;
            let slowness = if estimates.speed.prefill.is_none() && first_token.is_none() {
                Some(whole / (work + stalls.work_at(speed.prefill) + steps).at(1.0))
            } else {
                (decoding > whole * MIN_DECODE_SHARE).then(|| decoding / steps.at(1.0))
            };
            // Without a first token, a wait for other requests to end would pass for slow decoding.
            let is_exact = first_token.is_some() || placement.requests_before == 0;
            let known = self.speed.fit.decode;
            if let Some(slowness) = slowness.filter(|&it| is_exact || known.is_none_or(|known| it * TOLERANCE < known))
            {
                self.speed.fit.add_decode(slowness);
                estimates.speed.add_decode(slowness);
            }
        }
        self.speed.compare(&estimates.speed);

        if placement.requests_before > 0 && received.is_none() {
            let predicted = first_token.map_or(to_first_token + stalls + steps.at(speed.decode), |_| to_first_token);
            let excess = (first_token.unwrap_or(whole) - predicted * TOLERANCE).0;
            self.crowding.add(excess, placement.requests_before.into());
            estimates.crowding.add(excess, placement.requests_before.into());
        }
    }

    /// A first token that waited for nothing else is a sample. Any other time only bounds the prefill from above.
    fn learn_prefill(&mut self, placement: &Placement, timing: Timing, estimates: &mut Estimates) {
        let Placement { forecast, work, followers, .. } = *placement;
        let speed = self.speed(estimates);
        let wait_is_known = self.lanes.are_proven() && forecast.wait < forecast.own_time * MAX_KNOWN_WAIT;
        // An engine batches a prompt with those that follow it closely, and its first token then waits for theirs.
        let followers = self.occupancy(followers, speed).max(followers.at(speed.decode / self.engines()));
        let is_clean = (placement.was_alone || wait_is_known) && placement.had_room;
        let sample = timing.first_token.filter(|&time| is_clean && followers < time * MAX_FOLLOWERS);
        let bound = Some(timing.first_token.unwrap_or(timing.whole))
            .filter(|&it| it * TOLERANCE < speed.time_to_first_token(work));
        let [from_cpu, from_disk] = placement.found.restored;
        let restored = estimates.tokens(from_cpu + from_disk);
        if restored > MIN_TELLING_RESTORE {
            let Some(time) = sample else { return };
            let cached = estimates.tokens(placement.hit.bytes).max(restored);
            let excess =
                (time - forecast.time_to_first_token()) / engine::prefill(cached, cached - restored).at(speed.prefill);
            let price = &mut estimates.reuse.restore_prices[usize::from(from_disk > from_cpu)];
            price.add((price.get() + excess).clamp(0.0, 1.0), (restored / (restored + placement.uncached)).min(1.0));
        } else if let Some(time) = sample.map(|time| time - forecast.wait).or(bound) {
            self.speed.fit.add_prefill(work, time);
            estimates.speed.add_prefill(work, time);
        }
    }
}
