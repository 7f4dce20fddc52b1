//! Where a request's time went.
//!
//! The wait in usher, the first token and the end are measured. How the time to the first token splits into waiting and
//! prefill is an estimate, from the timing that the picker has learnt.

use std::time::Duration;

use usher_picker::Prediction;

use super::{
    record::{Record, milliseconds},
    times::{Times, Took},
};

impl Record {
    pub(super) fn split_times(&self, prediction: &Prediction) -> Times {
        let tokens = f64::from(self.tokens().0);
        let in_real_tokens =
            |estimate| f64::from(estimate) * tokens / f64::from(self.prompt_tokens.unwrap_or(0).max(1));
        let expected = in_real_tokens(self.predicted_cached_tokens().unwrap_or(0)).min(tokens);
        let cached = self.usage.cached_tokens.map_or(expected, f64::from).min(tokens);
        let longest = in_real_tokens(self.candidates.iter().map(|it| it.cached_tokens).max().unwrap_or(0));
        let prefill_after = |found: f64| milliseconds(prediction.prefill(tokens, found.clamp(cached, tokens)));
        let foreseen = milliseconds(prediction.prefill(tokens, expected));
        let own = (milliseconds(prediction.own_time) - foreseen).max(0.0) + prefill_after(cached);
        let wait = milliseconds(prediction.wait);

        let on_pod = |time: Duration| milliseconds(time.saturating_sub(self.waited));
        let to_first_token = self.first_token.map_or(on_pod(self.duration), on_pod);
        let is_whole = self.first_token.is_none() && self.is_served() && (self.tokens().1 > 1 || self.is_uncounted());
        let to_first_token = if is_whole { to_first_token.min(wait + own) } else { to_first_token };
        let prefill_ms =
            if prediction.is_timed { own.min(to_first_token) } else { to_first_token * own / (own + wait) };
        let between = |less, more| prefill_ms * (prefill_after(less) - prefill_after(more)).max(0.0) / own;
        let seen = in_real_tokens(prediction.seen_tokens).max(expected);
        let decode_ms = on_pod(self.duration) - to_first_token;
        let alone = milliseconds(prediction.decode_alone(tokens, self.tokens().1.into()));
        Times {
            usher_wait_ms: milliseconds(self.waited),
            engine_wait_ms: to_first_token - prefill_ms,
            prefill_ms,
            cache_miss_ms: between(cached, seen),
            decode_ms,
            deferred_ms: if self.was_deferred { milliseconds(self.waited) } else { 0.0 },
            evicted_ms: between(longest.max(expected), seen),
            unforeseen_ms: between(cached, expected),
            crowding_ms: if prediction.is_timed && !self.is_uncounted() { (decode_ms - alone).max(0.0) } else { 0.0 },
        }
    }

    /// A stream is judged by its later tokens, which no queue delays.
    pub(super) fn took(&self, prediction: &Prediction) -> Option<Took> {
        let (tokens, output) = self.tokens();
        let cached = self.usage.cached_tokens.or(self.predicted_cached_tokens()).unwrap_or(0).min(tokens);
        let (start, lead) = match self.first_token {
            Some(first_token) => (first_token, Duration::ZERO),
            None => (self.waited, prediction.wait + prediction.prefill(tokens.into(), cached.into())),
        };
        let usual = lead.saturating_add(prediction.usual_per_token.saturating_mul(output));
        let real = self.duration.saturating_sub(start);
        (prediction.is_timed && !self.is_uncounted() && !usual.is_zero()).then_some(Took { real, usual })
    }
}
