//! A request's stay on a rank, in three steps: `admit`, `first_token` and `release`.

use super::{
    estimates::{Estimates, Size},
    rank::Rank,
};
use crate::{
    base::{Bytes, Millis, Moment, Prompt, Request, Tokens},
    cache::{Hit, Match},
    capacity::{Load, Reservation},
    latency::{Expectation, Forecast, PromiseId, Start, Ticket, Work},
};

/// Past this share of the cache, a request may have waited for room.
const CROWDED_CACHE: f64 = 0.9;
/// An answer is late after so many times what it should take, and at least so long.
const LATE_AFTER_FACTOR: f64 = 1.5;
const MIN_LATE_AFTER: Millis = Millis(50.0);
/// The same for giving up on an answer. The least time spans a few scrapes, which may show that the engine works.
const LOST_AFTER_FACTOR: f64 = 4.0;
const MIN_LOST_AFTER: Millis = Millis(3_000.0);
/// The least time while no request of the same kind has been served.
const MIN_LOST_AT_FIRST: Millis = Millis(60_000.0);

/// The receipt for a request that a rank has admitted. Releasing it takes off exactly what admitting put on.
#[derive(Debug)]
pub(super) struct Placement {
    pub load: Load,
    pub hit: Hit,
    pub found: Match,
    pub predicted_cached_tokens: u32,
    /// The key under which the engine's events will name the request.
    pub session: Option<u64>,
    /// None if the engine is not expected to prefill the request.
    pub ticket: Option<Ticket>,
    promise: Option<PromiseId>,
    pub forecast: Forecast,
    pub start: Start,
    /// The tokens whose cache another server sends, and those that are ahead of them on the link.
    pub received: Option<Tokens>,
    /// Whether the engine had a slot, and room in its cache.
    pub had_room: bool,
    /// When the request came, and the rank's sums of steps and of prefill with it.
    pub sent: Moment,
    pub steps_seen: Work,
    pub prefill_given: Work,
    /// The prefill that the rank was given between this request and its first token.
    pub followers: Work,
}

/// What the engine has yet to do for a request that is being admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Prefill,
    /// To receive the cache that another server computes.
    Transfer,
    /// Nothing that holds up other prefills: that of the request is done, or the engine will do none.
    NoPrefill,
}

impl Rank {
    /// Counts a request as load.
    pub(super) fn admit(
        &mut self,
        (request, size): (&Request, Size),
        stage: Stage,
        found: Match,
        estimates: &mut Estimates,
        now: Moment,
    ) -> Placement {
        self.count_steps(estimates, now);
        let prompt = &request.prompt;
        let tokens_per_byte = size.tokens_per_byte();
        let hit =
            self.cache.pin(prompt, tokens_per_byte, found.overlap.cached, self.load.output, &mut estimates.reuse, now);
        let session = self.cache.feed.expect(request.session, prompt, now);
        let timing = *self.timing(estimates);
        let start = Start {
            tokens: (Bytes::from(prompt.bytes()) + prompt.unindexed.into()).to_tokens(tokens_per_byte),
            cached: hit.bytes.to_tokens(tokens_per_byte),
            computes: stage == Stage::Prefill,
            step: self.step(estimates),
            is_mid_step: self.load.requests > 0 && self.backlog.remaining(now) == Millis::ZERO,
        };
        self.prefill_given += start.prefill();
        let received = (stage == Stage::Transfer).then(|| start.uncached());
        let transfer = received.map_or(Millis::ZERO, |tokens| estimates.transfer.of(tokens, now));
        let wait = self.prefill_wait(&Reservation::default(), now);
        let forecast = Forecast { own_time: timing.of(start.work()) + transfer, wait };

        let unanswered_bytes = size.bytes.saturating_sub(hit.bytes);
        let is_doubtful = Bytes::from(prompt.bytes()) > estimates.largest_served;
        let load = Load {
            requests: 1,
            context: size.bytes,
            opaque: size.bytes - prompt.bytes().into(),
            output: size.output,
            unanswered: 1,
            unanswered_bytes,
            doubtful_bytes: if is_doubtful { unanswered_bytes } else { Bytes::ZERO },
        };
        let mut placement = Placement {
            load: if stage == Stage::NoPrefill {
                Load { doubtful_bytes: load.doubtful_bytes, ..load.answered() }
            } else {
                load
            },
            hit,
            found,
            predicted_cached_tokens: found.tokens(size.bytes, &estimates.reuse).0,
            session,
            ticket: None,
            promise: None,
            forecast,
            start,
            received,
            had_room: self.has_room(size, estimates, now),
            sent: now,
            steps_seen: self.steps_seen(estimates, now),
            prefill_given: self.prefill_given,
            followers: Work::default(),
        };
        if stage == Stage::Prefill {
            self.waits.note_request(forecast.is_test() && (request.streamed || size.output <= Tokens(1.0)));
            let work = if wait > Millis::ZERO { start.joining_work() } else { start.engine_work() };
            self.expect(request, &mut placement, self.occupancy(timing.of(work)), estimates, now);
        }
        self.promises.add_steps(start.steps());
        if let Some(slo) = request.open_slo().filter(|_| size.output > Tokens(1.0)) {
            let first_token = now + forecast.time_to_first_token();
            placement.promise = Some(self.promises.make(slo, request.max_output_tokens, first_token));
        }
        self.change_load(|load| *load += placement.load, estimates, now);
        self.gauges.note_requests(self.load.requests);
        placement
    }

    /// From now on the request's answer is this rank's to give. It takes this `time` of the backlog.
    pub(super) fn expect(
        &mut self,
        request: &Request,
        placement: &mut Placement,
        time: Millis,
        estimates: &Estimates,
        now: Moment,
    ) {
        let streamed = request.streamed;
        let usual = estimates.usual_time_to_answer(streamed);
        // An engine that counts its tokens shows that it is at work on a long response. Of another, nothing does.
        let is_unseen = !streamed && self.gauges.last.generated_tokens.is_none();
        let length_factor = estimates.length_factor(request.max_output_tokens.filter(|_| is_unseen));
        let expected = (usual.unwrap_or_default() * length_factor).max(placement.forecast.time_to_first_token());
        let late_after = (expected * LATE_AFTER_FACTOR).max(MIN_LATE_AFTER);
        let lost_after = (expected * LOST_AFTER_FACTOR).max(usual.map_or(MIN_LOST_AT_FIRST, |_| MIN_LOST_AFTER));
        placement.ticket = Some(self.backlog.push(Expectation { time, streamed, sent: now, late_after, lost_after }));
    }

    /// The mean step since a request came.
    pub(super) fn mean_step(&self, placement: &Placement, estimates: &Estimates, now: Moment) -> Work {
        match now.ms_since(placement.sent).0 {
            0.0 => self.step(estimates),
            time => (self.steps_seen(estimates, now) - placement.steps_seen) * time.recip(),
        }
    }

    fn has_room(&self, size: Size, estimates: &Estimates, now: Moment) -> bool {
        let lacks_slot = self.gauges.slots.likely().is_some_and(|slots| self.load.requests >= slots);
        let lacks_cache = self.in_flight_kv_tokens(estimates) + size.output > self.cache.capacity() * CROWDED_CACHE;
        self.load.requests == 0 || !((lacks_slot && self.gauges.are_live(now)) || lacks_cache)
    }

    /// The first token came by this `moment`, and exactly then if it is known to have `taken` so long. Returns how many
    /// requests this shows to have been given up on wrongly.
    pub(super) fn first_token(
        &mut self,
        placement: &mut Placement,
        moment: Moment,
        taken: Option<Millis>,
        estimates: &Estimates,
    ) -> usize {
        self.load -= placement.load;
        placement.load = placement.load.answered();
        self.load += placement.load;

        placement.promise.filter(|_| taken.is_some()).into_iter().for_each(|id| self.promises.begin(id, moment));
        let Some(ticket) = placement.ticket.take() else { return 0 };
        placement.followers = self.prefill_given - placement.prefill_given;
        let is_exact = taken.is_some() && self.gauges.last.engines <= 1;
        self.alive_at = self.alive_at.max(moment);
        // A transfer does not wait in line with prefills, so its end says nothing of them.
        if placement.received.is_some() {
            return self.backlog.cancel(ticket, moment).into();
        }
        taken.into_iter().for_each(|taken| self.waits.test(&placement.forecast, taken));
        let intake = self.timing(estimates).of(Work::intake(placement.start.tokens));
        self.backlog.confirm(ticket, moment - intake, is_exact)
    }

    /// Takes a request off. Its prompt stays in the index only if it was `computed`.
    pub(super) fn release(
        &mut self,
        prompt: &Prompt,
        placement: Placement,
        computed: bool,
        estimates: &Estimates,
        now: Moment,
    ) {
        self.count_steps(estimates, now);
        placement.promise.into_iter().for_each(|id| self.promises.end(id));
        self.cache.index.unpin(prompt, computed.then_some(now));
        let new = if computed { placement.start.uncached() } else { Tokens::ZERO };
        let is_bound = placement.session.is_some_and(|key| self.cache.feed.release(key, new, now));
        if computed && !is_bound {
            self.cache.drop_stale_anchors(prompt);
        }
        self.gauges.slots.note_end();
        self.change_load(|load| *load -= placement.load, estimates, now);
        if let Some(ticket) = placement.ticket {
            self.backlog.cancel(ticket, now);
        }
        if self.load.requests == 0 {
            self.backlog.clear();
            self.cache.index.check_unpinned();
        }
    }

    fn count_steps(&mut self, estimates: &Estimates, now: Moment) {
        self.promises.count_steps(self.decoding(estimates), now);
    }

    fn change_load(&mut self, change: impl FnOnce(&mut Load), estimates: &Estimates, now: Moment) {
        self.steps_seen = (self.steps_seen(estimates, now), now);
        change(&mut self.load);
        self.trim_cache(estimates);
    }
}
