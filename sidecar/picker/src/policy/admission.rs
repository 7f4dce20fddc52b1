//! Whether a request can be on time on a rank, and leaves those on time that are there already.
//!
//! While a pool meets its targets, every request gets the benefit of the doubt, and targets change next to nothing.
//! The more of them it misses, the less is left to chance.

use super::context::{Context, Prospect, share_of};
use crate::base::{Millis, Part, Slo, Tokens, WhenLate};

/// A predicted first token is taken to come after this share of its time, without caution and with all.
const HOPEFUL: f64 = 0.6;
const CAUTIOUS: f64 = 1.1;
/// A prefill that takes less than this share of the time allowed for a first token is in nobody's way.
const MODEST_SHARE: f64 = 0.15;
/// Replicas would all send to the same free rank at once. So each request waits about this long, times the square root
/// of its prefill's milliseconds, and sees where the shorter ones have gone.
const STAGGER: Millis = Millis(3.0);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Outlook {
    /// How long the request must wait once the rank's prefills are done.
    pub pause: Millis,
    /// By how much its first token would then be early. It is negative if the rank will not do.
    pub spare: Millis,
}

impl Outlook {
    pub const OPEN: Self = Self { pause: Millis::ZERO, spare: Millis(f64::INFINITY) };
    const CLOSED: Self = Self { pause: Millis::ZERO, spare: Millis(f64::NEG_INFINITY) };

    /// The request's own `prefill` has a `queue` ahead of it.
    #[inline]
    pub fn new(context: &Context, prospect: &Prospect, prefill: Millis, queue: Millis) -> Self {
        if prospect.rank.promises.is_empty() && context.slo().is_none() {
            return Self::OPEN;
        }
        Self::with_targets(context, prospect, prefill, queue)
    }

    fn with_targets(context: &Context, prospect: &Prospect, prefill: Millis, queue: Millis) -> Self {
        let Context { estimates, now, part, waited, .. } = *context;
        let rank = prospect.rank;
        let decoding = rank.decoding(estimates);
        let is_too_slow = part != Part::Prefill && context.slo().is_some_and(|slo| decoding.step > slo.tpot.into());
        if is_too_slow || (!rank.promises.is_empty() && must_yield(context, prefill)) {
            return Self::CLOSED;
        }

        let caution = if context.is_outranked { 1.0 } else { context.pressure.caution };
        let usual_output = Tokens(estimates.output_tokens.get());
        let pause = if part == Part::Decode {
            Millis::ZERO
        } else {
            let for_responses = rank.promises.wait_for(
                rank.occupancy(prefill) + rank.reserved.prefill,
                decoding,
                usual_output,
                caution,
                now,
            );
            for_responses.max(stagger(context, prefill) * caution - waited - rank.backlog.remaining(now))
        };
        let Some(slo) = context.slo() else { return Self { pause, ..Self::OPEN } };
        let queue = if rank.waits.are_refuted() { Millis::ZERO } else { queue };
        let needed =
            (queue + pause + context.time_to_first_token(prospect)) * (HOPEFUL + (CAUTIOUS - HOPEFUL) * caution);
        Self { pause, spare: allowance(context, slo) - waited - needed }
    }

    /// Of a request that waits for a server to come, or to wake.
    pub fn without_rank(context: &Context) -> Self {
        context.slo().map_or(Self::OPEN, |slo| Self { spare: allowance(context, slo) - context.waited, ..Self::OPEN })
    }

    pub fn is_closed(&self) -> bool {
        self.spare < Millis::ZERO
    }
}

/// Whether the request would have been on time if the rank had had nothing else to do.
pub(crate) fn is_attainable(context: &Context, prospect: &Prospect) -> bool {
    let step = prospect.rank.timing(context.estimates).step(1.0, context.size.tokens);
    context
        .slo()
        .is_some_and(|slo| context.time_to_first_token(prospect) <= allowance(context, slo) && step <= slo.tpot.into())
}

/// While requests are missing their targets, others may have to leave them the ranks that they run on.
fn must_yield(context: &Context, prefill: Millis) -> bool {
    let request = context.request;
    let can_go_elsewhere = request.is_late && request.when_late != WhenLate::Wait;
    let is_in_the_way = prefill > Millis::from(request.slo.unwrap_or_default().ttft) * MODEST_SHARE;
    context.pressure.is_acute && (can_go_elsewhere || (is_in_the_way && (context.is_outranked || context.deprives)))
}

fn allowance(context: &Context, slo: &Slo) -> Millis {
    slo.first_token(context.size.tokens.whole()).into()
}

fn stagger(context: &Context, prefill: Millis) -> Millis {
    let last_block = context.request.prompt.blocks().last().filter(|_| context.has_replicas);
    last_block.map_or(Millis::ZERO, |block| STAGGER * (prefill.0.sqrt() * (0.5 + share_of(block.hash))))
}
