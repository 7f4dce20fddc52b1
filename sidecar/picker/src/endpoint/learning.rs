//! What a request that was served teaches of its endpoint.

use super::{
    exact::Match,
    placement::{Placement, Timing},
    state::EndpointState,
};
use crate::{
    Usage,
    clock::Moment,
    engine,
    estimates::PoolEstimates,
    index::Hit,
    units::{Bytes, Millis, Tokens},
};

/// A shorter response says little of the speed of decoding.
const MIN_TELLING_OUTPUT: Tokens = Tokens(4.0);
/// Nor does one whose decoding had less than this share of its time.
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

impl EndpointState {
    /// Learns from a request's token counts. Returns whether its cache hit was about as predicted.
    pub fn learn_usage(&mut self, placement: &Placement, usage: Usage, estimates: &mut PoolEstimates) -> bool {
        if let Some(sample) = placement.tokens_per_byte(usage) {
            self.cache.learn_tokens_per_byte(sample.value, sample.weight, estimates);
            estimates.tokens_per_byte.add(sample.value, sample.weight);
        }
        if let (Some(tokens @ 1..), Some(cached)) = (usage.prompt_tokens, usage.cached_tokens) {
            self.cache.error.add(placement.predicted.min(tokens).abs_diff(cached).into(), tokens.into());
            if let Match { known: Some((_, before)), response: response @ 1.., .. } = placement.found
                && let Some(reused) = cached.checked_sub(before)
            {
                estimates.response_reuse.add(reused.min(response).into(), response.into());
            }
        }
        // The engine counts what it restores as cached.
        let in_any_tier = placement.found.known.map_or(Bytes::ZERO, |(bytes, _)| bytes.into());
        let hit = Hit { bytes: placement.hit.bytes.max(in_any_tier), ..placement.hit };
        self.cache.learn_hit(hit, placement.load.context, usage)
    }

    /// Learns from how long a request took. Its prefill teaches nothing unless its cache hit was `foreseen`.
    pub fn learn_timing(
        &mut self,
        placement: &Placement,
        timing: Timing,
        foreseen: bool,
        estimates: &mut PoolEstimates,
        now: Moment,
    ) {
        let (forecast, speed) = (&placement.forecast, self.speed(estimates));
        let output = timing.output.unwrap_or(placement.load.output);
        let first_token = match timing.first_token {
            // A response of one token, or of none as with embeddings, is its own first token.
            _ if output <= Tokens(1.0) => timing.first_token.or(Some(timing.whole)),
            // What comes much sooner than each later token was no token.
            first => first.filter(|&first| first * output.0 > (timing.whole - first) * MIN_FIRST_TOKEN_SHARE),
        };
        self.alive_at = now;
        if forecast.received.is_none() {
            let (size, taken) = (placement.load.context, first_token.unwrap_or(timing.whole));
            let whole_prefill = engine::prefill(estimates.tokens(size), Tokens::ZERO);
            estimates.habits.note_answer(whole_prefill, taken, placement.hit.bytes.share_of(size));
        }
        if foreseen && forecast.received.is_none() {
            self.learn_prefill(placement, first_token, timing.whole, estimates);
        }
        if let (None, Some(time)) = (timing.first_token, first_token) {
            self.lanes.test(forecast, time);
        }
        if forecast.received.is_none() {
            self.counters.note_prefill(forecast.work, forecast.uncached);
        }

        // Until its last token, a request also waits for the prefills that come after it.
        let given = self.occupancy(self.prefill_given - forecast.prefill_given, speed);
        let stalls = (given - self.backlog.remaining(now)).max(Millis::ZERO);
        let context_seen = self.average_load(estimates, now).context_seen - forecast.context_seen;
        let context = Bytes((context_seen / now.ms_since(forecast.sent).0.max(1e-3)) as u64);
        let steps = engine::step(estimates.tokens(context) * self.engines().recip()) * (output.0 - 1.0).max(0.0);
        let to_first_token = placement.time_to_first_token();
        if let Some(tokens) = forecast.received {
            let to_decoding = first_token.unwrap_or(timing.whole - stalls - steps.at(speed.decode));
            estimates.transfer.add(tokens, to_decoding - forecast.wait - speed.time_to_first_token(forecast.work), now);
        }
        if output >= MIN_TELLING_OUTPUT && (first_token.is_some() || forecast.received.is_none()) {
            let (rest, known) = (timing.whole - first_token.unwrap_or(to_first_token), self.speed.fit().decode);
            let slowness = if estimates.speed.prefill.is_none() && first_token.is_none() {
                Some(timing.whole / (forecast.work + stalls.work_at(speed.prefill) + steps).at(1.0))
            } else {
                (rest - stalls > timing.whole * MIN_DECODE_SHARE).then(|| (rest - stalls) / steps.at(1.0))
            };
            // Without a first token, a wait for other requests to end would pass for slow decoding.
            let exact = first_token.is_some() || forecast.requests_before == 0;
            if let Some(slowness) =
                slowness.filter(|&slowness| exact || known.is_none_or(|known| slowness * TOLERANCE < known))
            {
                self.speed.add_decode(slowness, estimates);
            }
        }
        self.speed.compare(estimates);

        let (taken, predicted) = match first_token {
            Some(first_token) => (first_token, to_first_token),
            None => (timing.whole, to_first_token + stalls + steps.at(speed.decode)),
        };
        let (excess, requests) = ((taken - predicted * TOLERANCE).0, f64::from(forecast.requests_before));
        if requests > 0.0 && forecast.received.is_none() {
            self.crowding.add(excess, requests);
            estimates.crowding.add(excess, requests);
        }
    }

    /// A first token that waited for nothing else is a sample. Any other time only bounds the prefill from above.
    fn learn_prefill(
        &mut self,
        placement: &Placement,
        first_token: Option<Millis>,
        whole: Millis,
        estimates: &mut PoolEstimates,
    ) {
        let (forecast, speed) = (&placement.forecast, self.speed(estimates));
        let wait_is_known = self.lanes.are_proven() && forecast.wait < forecast.own_time * MAX_KNOWN_WAIT;
        // An engine batches a prompt with those that follow it closely, and its first token then waits for theirs.
        let followers =
            self.occupancy(placement.followers, speed).max(placement.followers.at(speed.decode / self.engines()));
        let is_sample =
            |time: &Millis| (forecast.alone || wait_is_known) && !forecast.crowded && followers < *time * MAX_FOLLOWERS;
        let bound = first_token.unwrap_or(whole);
        let [from_cpu, from_disk] = placement.found.restored;
        let restored = estimates.tokens((from_cpu + from_disk).into());
        if restored > MIN_TELLING_RESTORE {
            if let Some(time) = first_token.filter(is_sample) {
                let cached = estimates.tokens(placement.hit.bytes);
                let in_full = engine::prefill(cached.max(restored), cached.max(restored) - restored).at(speed.prefill);
                let price = &mut estimates.restore_prices[usize::from(from_disk > from_cpu)];
                let excess = (time - placement.time_to_first_token()) / in_full;
                price.add((price.get() + excess).clamp(0.0, 1.0), (restored / (restored + forecast.uncached)).min(1.0));
            }
        } else if let Some(time) = first_token.filter(is_sample) {
            self.speed.add_prefill(forecast.work, time - forecast.wait, estimates);
        } else if bound * TOLERANCE < speed.time_to_first_token(forecast.work) {
            self.speed.add_prefill(forecast.work, bound, estimates);
        }
    }
}
