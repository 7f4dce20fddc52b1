//! A request's life on an endpoint, in three steps: `admit`, `first_token` and `release`.

use super::{
    backlog::{Expectation, Ticket},
    health::Failure,
    load::{Load, Reservation},
    placement::{Admission, FirstToken, Forecast, Placement, Stage},
    state::EndpointState,
};
use crate::{
    clock::Moment,
    engine,
    estimates::PoolEstimates,
    size::Size,
    units::{Bytes, Millis, Tokens, Work},
};

/// A wait can be measured if it is this long, and as long as the request's own prefill.
const MIN_TESTED_WAIT: Millis = Millis(40.0);
/// Past this share of the cache, a request may have waited for room.
const CROWDED_CACHE: f64 = 0.9;
/// An answer is late after so many times what it should take, and at least so long.
const LATE: (f64, Millis) = (1.5, Millis(50.0));
/// It is given up on after this. The least time spans a few scrapes, whose counters may show that the engine works.
const LOST: (f64, Millis) = (4.0, Millis(3_000.0));
/// The same, while no request of its kind has been served.
const LOST_AT_FIRST: Millis = Millis(60_000.0);

impl EndpointState {
    /// Counts a request as load.
    pub fn admit(&mut self, admission: Admission, estimates: &mut PoolEstimates, now: Moment) -> Placement {
        let Admission { prompt, size, stage, found, session } = admission;
        let hit = self.cache.pin(&prompt, found.overlap.cached, self.prompt_capacity(estimates), estimates, now);
        let session = self.cache.feed.tagging().and(session.or(prompt.blocks().last().map(|block| block.hash)));
        let session =
            session.filter(|_| prompt.unindexed_bytes() == 0).inspect(|&key| self.cache.feed.expect(key, &prompt, now));
        let (tokens, cached) = (estimates.tokens(prompt.bytes().into()), estimates.tokens(hit.bytes));
        estimates.hit_ratio.add(cached.0, tokens.0);
        if let Some(since) = hit.idle_since {
            estimates.reuse_gap.add(now.ms_since(since).0 * cached.0, cached.0);
        }

        self.speed.note_use(estimates);
        let (speed, lanes) = (self.speed(estimates), self.lanes.count());
        let unindexed = estimates.tokens(prompt.unindexed_bytes().into());
        let prefill = engine::prefill(tokens, cached) + engine::short_prefill(unindexed);
        let prefill = if matches!(stage, Stage::Prefill { .. }) { prefill } else { Work::ZERO };
        let received = (stage == Stage::Transfer).then_some(tokens - cached);
        self.prefill_given += prefill;
        // The request waits for half of the step under way, and its own step carries the decodes too.
        let work = prefill + engine::step(estimates.tokens(self.load.context) * self.engines().recip()) * 1.5;
        let (own_time, wait) = (speed.time_to_first_token(work), self.prefill_wait(&Reservation::default(), now));
        let own_time = own_time + received.map_or(Millis::ZERO, |tokens| estimates.transfer.of(tokens, now));
        let is_test = received.is_none() && wait >= work.at(speed.prefill).max(MIN_TESTED_WAIT);
        let forecast = Forecast {
            work,
            uncached: tokens - cached + unindexed,
            length_factor: size.length_factor(estimates),
            received,
            own_time,
            wait,
            lanes,
            alone: self.backlog.prefills(now) < lanes,
            crowded: self.is_crowded(size, estimates, now),
            is_test,
            requests_before: self.load.requests,
            sent: now,
            context_seen: self.average_load(estimates, now).context_seen,
            prefill_given: self.prefill_given,
        };
        let ticket = if let Stage::Prefill { streamed } = stage {
            self.lanes.note_request(is_test && (streamed || size.output <= Tokens(1.0)));
            Some(self.expect(self.occupancy(prefill, speed), &forecast, streamed, estimates, now))
        } else {
            None
        };

        let load = Load {
            requests: 1,
            context: size.bytes,
            opaque: size.bytes - prompt.bytes().into(),
            output: size.output,
            unanswered: 1,
            unanswered_bytes: size.bytes.saturating_sub(hit.bytes),
            doubtful_bytes: Bytes::ZERO,
        };
        let is_doubtful = Bytes::from(prompt.bytes()) > estimates.largest_served;
        let doubtful_bytes = if is_doubtful { load.unanswered_bytes } else { Bytes::ZERO };
        let load = Load { doubtful_bytes, ..if stage == Stage::NoPrefill { load.answered() } else { load } };
        self.average_load = self.average_load(estimates, now);
        self.load += load;
        self.trim_cache(estimates);
        self.gauges.note_requests(self.load.requests);
        let (predicted, _) = found.tokens(size.bytes, estimates);
        Placement {
            endpoint: self.id(),
            prompt,
            load,
            hit,
            found,
            predicted,
            session,
            ticket,
            forecast,
            followers: Work::ZERO,
        }
    }

    /// The prefiller has done its part, so from now on an answer is this endpoint's to give.
    pub fn expect_transfer(
        &mut self,
        placement: &mut Placement,
        streamed: bool,
        estimates: &PoolEstimates,
        now: Moment,
    ) {
        placement.ticket = Some(self.expect(Millis::ZERO, &placement.forecast, streamed, estimates, now));
    }

    /// Adds a request to the backlog, which it takes this `time` of.
    fn expect(
        &mut self,
        time: Millis,
        forecast: &Forecast,
        streamed: bool,
        estimates: &PoolEstimates,
        now: Moment,
    ) -> Ticket {
        let usual = estimates.usual_time_to_answer(streamed);
        // An engine that counts its tokens shows that it is at work on a long response. Of another, nothing does.
        let length_factor = if streamed || self.counters.counts_output() { 1.0 } else { forecast.length_factor };
        let expected = (usual.unwrap_or_default() * length_factor).max(forecast.wait + forecast.own_time);
        let after = |(factor, least): (f64, Millis)| (expected * factor).max(least);
        let lost_after = if usual.is_some() { after(LOST) } else { after(LOST).max(LOST_AT_FIRST) };
        self.backlog.push(Expectation { time, streamed, sent: now, late_after: after(LATE), lost_after })
    }

    fn is_crowded(&self, size: Size, estimates: &PoolEstimates, now: Moment) -> bool {
        let lacks_slot = self.gauges.slots.likely().is_some_and(|slots| self.load.requests >= slots);
        let lacks_cache = self.in_flight_kv_tokens(estimates) + size.output > self.cache.capacity() * CROWDED_CACHE;
        self.load.requests > 0 && ((lacks_slot && self.gauges.are_live(now)) || lacks_cache)
    }

    /// Whether the engine has shown that it works since that `moment`.
    pub fn was_alive_after(&self, moment: Moment) -> bool {
        self.alive_at > moment
    }

    /// How long each token of a response takes under the present load. `None` until that has been learnt.
    pub fn time_per_token(&self, estimates: &PoolEstimates) -> Option<Millis> {
        let step = engine::step(estimates.tokens(self.load.context) * self.engines().recip());
        estimates.speed.decode.map(|_| step.at(self.speed(estimates).decode))
    }

    /// Keeps priorities below `priority` off the endpoint until the latest request's prefill is done.
    pub fn shield_latest(&mut self, priority: i32, streamed: bool) {
        self.backlog.shield_last(priority, streamed);
    }

    pub fn first_token(&mut self, placement: &mut Placement, when: FirstToken, estimates: &mut PoolEstimates) {
        self.load -= placement.load;
        placement.load = placement.load.answered();
        self.load += placement.load;

        let Some(ticket) = placement.ticket.take() else { return };
        placement.followers = self.prefill_given - placement.forecast.prefill_given;
        let (FirstToken::At(moment, _) | FirstToken::By(moment)) = when;
        let exact = matches!(when, FirstToken::At(..)) && self.lanes.count() == 1;
        self.alive_at = self.alive_at.max(moment);
        // A transfer does not wait in line with prefills, so its end says nothing of them.
        let found = match placement.forecast.received {
            Some(_) => self.backlog.cancel(ticket, moment).into(),
            None => self.backlog.confirm(ticket, moment - self.speed(estimates).delay, exact),
        };
        if found > 0 {
            self.health.forgive(found, estimates);
        }
        if let FirstToken::At(_, taken) = when {
            self.lanes.test(&placement.forecast, taken);
        }
    }

    /// Takes a request off. Its prompt stays in the index only if it was `computed`.
    pub fn release(&mut self, placement: Placement, computed: bool, estimates: &PoolEstimates, now: Moment) {
        self.cache.unpin(&placement.prompt, computed.then_some(now));
        let new = if computed { placement.forecast.uncached } else { Tokens::ZERO };
        let is_bound = placement.session.is_some_and(|key| self.cache.feed.release(key, new, now));
        if computed && !is_bound {
            self.cache.drop_stale_anchors(&placement.prompt);
        }
        self.gauges.slots.note_end();
        self.average_load = self.average_load(estimates, now);
        self.load -= placement.load;
        self.trim_cache(estimates);
        if let Some(ticket) = placement.ticket {
            self.backlog.cancel(ticket, now);
        }
        if self.load.requests == 0 {
            self.backlog.clear();
            self.cache.check_unpinned();
        }
    }

    /// Counts as failed the requests that the engine has been silent on for too long. An answer takes that back.
    pub fn count_lost_requests(&mut self, estimates: &mut PoolEstimates, now: Moment) {
        self.speed.compare(estimates);
        while self.backlog.lose_one(self.alive_at, now) {
            self.health.fail(Failure::Silence, false, estimates, now);
        }
    }
}
