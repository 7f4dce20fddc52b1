//! A request that has left the gateway, from its pick to its end.

use std::{net::SocketAddr, time::Duration};

use usher_api::Pace;

use super::{
    estimates::{Estimates, Lessons, Size},
    fleet::Fleet,
    learning::{Times, tokens_per_byte},
    placement::{Placement, Stage},
    rank::Rank,
};
use crate::{
    base::{Ending, Millis, Moment, Outcome, Part, RankId, Request, Tokens, Usage},
    cache::Turn,
    latency::{Prediction, Timing},
};

/// A longer response counts as this long in the mean.
const MAX_OUTPUT_TOKENS: u32 = 1 << 15;
/// A response without a limit is estimated at no more than so many usual ones.
const LIKELY_LENGTHS: f64 = 4.0;
/// A prompt that takes less than this share of a cache is not followed as a conversation.
const MIN_CACHE_SHARE: f64 = 1.0 / 256.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Picked(Kind),
    /// It came through this gateway, but without a pick.
    Adopted,
    /// It came through another replica.
    Remote,
}

/// What the engine will do with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Inference,
    /// No rank's cache could hold the prompt.
    Oversized,
    /// The server answers without its engine. Its success says nothing of that.
    Auxiliary,
}

/// What brought a request to its server. One client's requests may all share a tie, and so fail on one server alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tie {
    None,
    /// It has more of the prompt cached than some other server.
    Cache,
    /// The request could go nowhere else.
    Pinned,
}

#[derive(Debug)]
pub(crate) struct InFlight {
    /// Its `rank` is the one that it was sent to, or `None` if the server chose.
    pub request: Request,
    pub address: SocketAddr,
    pub source: Source,
    pub tie: Tie,
    /// Whether its model was on no list when it was sent, though its server had given one.
    pub was_unlisted: bool,
    pub part: Part,
    pub size: Size,
    /// How long it waited for its pick.
    pub waited: Millis,
    pub sent: Moment,
    /// How much of its time went by before it was the turn of this server.
    pub handed_over: Millis,
    pub(super) is_answered: bool,
    /// How long the first token took, if the response is streamed.
    first_token: Option<Millis>,
    /// Where it is placed. A prefill keeps this, since it may be judged after it was released.
    pub rank_id: Option<RankId>,
    placement: Option<Placement>,
    turn: Option<Turn>,
}

impl InFlight {
    /// The request counts as load once it is placed.
    pub fn new(request: Request, address: SocketAddr, source: Source, size: Size, now: Moment) -> Self {
        Self {
            request,
            address,
            source,
            tie: Tie::None,
            was_unlisted: false,
            part: Part::Whole,
            size,
            waited: Millis::ZERO,
            sent: now,
            handed_over: Millis::ZERO,
            is_answered: false,
            first_token: None,
            rank_id: None,
            placement: None,
            turn: None,
        }
    }

    pub fn is_placed(&self) -> bool {
        self.placement.is_some()
    }

    /// Whether the request is known to need the engine. One that was not read may be for a list of models.
    pub fn is_inference(&self) -> bool {
        match self.source {
            Source::Picked(kind) => kind != Kind::Auxiliary,
            Source::Adopted | Source::Remote => !self.request.prompt.blocks().is_empty(),
        }
    }

    /// The request's rank, unless that has been replaced or forgotten.
    pub fn rank<'a>(&self, fleet: &'a mut Fleet) -> Option<(&'a mut Rank, &'a mut Estimates)> {
        fleet.rank(self.rank_id?)
    }

    /// As it was expected when the request was placed.
    pub fn time_to_first_token(&self) -> Millis {
        self.placement.as_ref().map_or(Millis::ZERO, |placement| placement.forecast.time_to_first_token())
    }

    /// Adds the request to the server at its address, if it is on none yet.
    pub fn place(&mut self, fleet: &mut Fleet, now: Moment) {
        let Some(id) = fleet.rank_at(self.address, self.request.rank).filter(|_| !self.is_placed()) else { return };
        let needs_prefill = self.is_inference() && self.source != Source::Picked(Kind::Oversized) && !self.is_answered;
        let stage = match self.part {
            _ if !needs_prefill => Stage::NoPrefill,
            Part::Decode => Stage::Transfer,
            Part::Whole | Part::Prefill => Stage::Prefill,
        };
        let server = &fleet.servers[fleet.by_id[&id]];
        let found = fleet.search(&self.request.prompt)(server, &server.ranks[usize::from(id.index)]);
        fleet.holders.insert(&self.request.prompt, server.id());
        self.rank_id = Some(id);
        let Some((rank, estimates)) = fleet.rank(id) else { return };
        let tokens = estimates.tokens(self.request.prompt.bytes());
        if self.part == Part::Whole && rank.cache.known_capacity.is_some_and(|all| tokens >= all * MIN_CACHE_SHARE) {
            self.turn = fleet.conversations.begin(id, &self.request, found.overlap.cached, now);
        }
        let Some((rank, estimates)) = fleet.rank(id) else { return };
        let own = self.turn.and_then(|turn| turn.tokens_per_byte);
        let size = Size { tokens: own.map_or(self.size.tokens, |own| self.size.bytes.to_tokens(own)), ..self.size };
        self.placement = Some(rank.admit((&self.request, size), stage, found, estimates, now));
        fleet.note_load(id);
        fleet.adopt_marks(id, &self.request.prompt);
    }

    /// Takes the request off its rank. Its prompt stays in the index only if it was `computed`.
    pub fn release(&mut self, fleet: &mut Fleet, computed: bool, now: Moment) {
        self.turn.take().into_iter().for_each(|turn| fleet.conversations.end(turn, computed, now));
        if let Some(((rank, estimates), placement)) = self.rank(fleet).zip(self.placement.take()) {
            rank.release(&self.request.prompt, placement, computed, estimates, now);
        }
        self.rank_id.into_iter().for_each(|id| fleet.note_load(id));
        self.rank_id.take_if(|_| self.part != Part::Prefill);
    }

    /// Places the request, and gives its prefill to a `rank` at another `address`. Returns the prefill.
    pub fn split(&mut self, address: SocketAddr, rank: RankId, fleet: &mut Fleet, now: Moment) -> Self {
        let request = Request { rank: Some(rank.index), streamed: false, ..self.request.clone() };
        let size = Size { output: Tokens(1.0), ..self.size };
        let mut prefill =
            Self { part: Part::Prefill, tie: self.tie, ..Self::new(request, address, self.source, size, now) };
        prefill.place(fleet, now);
        fleet.note_request(rank, now);
        self.part = Part::Decode;
        self.handed_over = prefill.time_to_first_token();
        self.place(fleet, now);
        self.queue_transfer(&prefill, fleet, now);
        prefill
    }

    /// Puts the request's transfer in line on the links of its own rank and of that of its `prefill`.
    fn queue_transfer(&mut self, prefill: &Self, fleet: &mut Fleet, now: Moment) {
        let start = now + self.handed_over;
        let wait = prefill.rank(fleet).map_or(Millis::ZERO, |(prefiller, _)| prefiller.link_is_free.ms_since(start));
        let Some(((decoder, estimates), placement)) = self.rank(fleet).zip(self.placement.as_mut()) else { return };
        let wait = wait.max(decoder.link_is_free.ms_since(start));
        let per_token = estimates.transfer.per_token(now);
        let own = placement.received.unwrap_or_default();
        placement.received = Some(own + wait.tokens_at(per_token));
        placement.forecast.own_time += wait;
        estimates.transfer.tried = now;
        let end = start + wait + per_token * own.0;
        decoder.link_is_free = end;
        prefill.rank(fleet).into_iter().for_each(|(prefiller, _)| prefiller.link_is_free = end);
    }

    /// The request's prefiller has done its part.
    pub fn expect_transfer(&mut self, fleet: &mut Fleet, now: Moment) {
        if let Some(((rank, estimates), placement)) =
            self.rank(fleet).zip(self.placement.as_mut()).filter(|_| !self.is_answered)
        {
            rank.expect(&self.request, placement, Millis::ZERO, estimates, now);
        }
    }

    /// The response has brought its first token.
    pub fn answer(&mut self, fleet: &mut Fleet, after: Option<Duration>, now: Moment) {
        if std::mem::replace(&mut self.is_answered, true) {
            return;
        }
        self.first_token = after.filter(|_| self.request.streamed).map(|after| self.own_time(after));
        let moment = self.first_token.map_or(now, |after| now.min(self.sent + self.handed_over + after));
        let Some((id, placement)) = self.rank_id.zip(self.placement.as_mut()) else { return };
        let Some((server, estimates)) = fleet.server(id) else { return };
        if let found @ 1.. =
            server.ranks[usize::from(id.index)].first_token(placement, moment, self.first_token, estimates)
        {
            server.health.forgive(found, &mut estimates.peers);
        }
    }

    fn own_time(&self, since_sent: Duration) -> Millis {
        (Millis::from(since_sent) - self.handed_over).max(Millis::ZERO)
    }

    /// Whether the request already counts as a failure, for lack of an answer.
    pub(super) fn is_lost(&self, fleet: &mut Fleet) -> bool {
        let ticket = self.placement.as_ref().and_then(|placement| placement.ticket);
        self.rank(fleet).zip(ticket).is_some_and(|((rank, _), ticket)| rank.backlog.is_lost(ticket))
    }

    /// `None` until the pool has been timed.
    pub fn pace(&self, fleet: &mut Fleet) -> Option<Pace> {
        let (rank, estimates) = self.rank(fleet).filter(|(_, estimates)| estimates.fit.is_fitted())?;
        Some(Pace {
            first_token: (self.handed_over + self.time_to_first_token()).into(),
            per_token: (rank.timing(estimates).of(rank.step(estimates)) * estimates.stretch.known().unwrap_or(1.0))
                .into(),
            max_tokens: self
                .request
                .max_output_tokens
                .unwrap_or((estimates.output_tokens.get() * LIKELY_LENGTHS) as u32),
        })
    }

    /// `prefill` is the request's own, if another server computes its prompt.
    pub fn prediction(&self, prefill: Option<&Self>, seen_tokens: u32, fleet: &mut Fleet) -> Prediction {
        let reader = prefill.unwrap_or(self);
        let wait = reader.placement.as_ref().map_or(Millis::ZERO, |placement| placement.forecast.wait);
        let step =
            self.rank(fleet).map(|(rank, estimates)| rank.step(estimates) * estimates.stretch.known().unwrap_or(1.0));
        let fit = self.rank(fleet).map(|(_, estimates)| &estimates.fit);
        Prediction {
            wait: wait.into(),
            own_time: (self.handed_over + self.time_to_first_token() - wait).into(),
            usual_per_token: fit.zip(step).map(|(fit, step)| fit.timing.of(step).into()).unwrap_or_default(),
            seen_tokens,
            is_timed: fit.is_some_and(|fit| fit.is_fitted()),
            timing: fit.map(|fit| fit.timing).unwrap_or_default(),
        }
    }

    pub fn close(mut self, fleet: &mut Fleet, outcome: &Outcome, lessons: Lessons, now: Moment) {
        let outcome = &Outcome { usage: if lessons.usage { outcome.usage } else { Usage::default() }, ..*outcome };
        if outcome.ending == Ending::Served {
            self.answer(fleet, None, now);
            self.learn(fleet, outcome, lessons, now);
        }
        if let Some(turn) = &mut self.turn {
            turn.called_tool = outcome.called_tool;
            turn.tokens_per_byte = outcome.usage.prompt_tokens.map(|tokens| tokens_per_byte(tokens, self.size.bytes));
        }
        let computed = self.is_answered && matches!(outcome.ending, Ending::Served | Ending::Abandoned);
        self.release(fleet, computed, now);
    }

    fn learn(&self, fleet: &mut Fleet, outcome: &Outcome, lessons: Lessons, now: Moment) {
        let Some((id, placement)) = self.rank_id.zip(self.placement.as_ref()).filter(|_| self.is_inference()) else {
            return;
        };
        let Some((server, estimates)) = fleet.server(id) else { return };
        // A prefill alone is not like the other requests of servers that decode.
        let is_typical = self.part != Part::Prefill || !server.endpoint.role.decodes();
        let rank = &mut server.ranks[usize::from(id.index)];
        estimates.largest_served = estimates.largest_served.max(self.request.prompt.bytes().into());
        // A decoder reports its prefiller's hit.
        let usage =
            Usage { cached_tokens: outcome.usage.cached_tokens.filter(|_| self.part != Part::Decode), ..outcome.usage };
        rank.learn_usage(&self.request.prompt, placement, usage, &mut estimates.reuse);
        let output = self.output_tokens(outcome).map(|tokens| tokens.min(MAX_OUTPUT_TOKENS));
        if let Some(tokens) = output.filter(|_| is_typical) {
            estimates.output_tokens.add(tokens.into(), 1.0);
        }
        let Some(duration) = outcome.duration.filter(|_| self.source == Source::Picked(Kind::Inference)) else {
            return;
        };
        let whole = self.own_time(duration);
        let times = Times::new(self.first_token, whole, output.map_or(placement.load.output, Into::into));
        for sample in rank.samples(placement, times, usage, estimates, now).into_iter().flatten() {
            lessons.timing.then(|| estimates.fit.add(sample));
            (lessons.timing && lessons.own_timing).then(|| server.timing.add(sample));
        }
        estimates.fit.refit(&Timing::default());
        server.retime(estimates);
        if is_typical {
            estimates.duration.add(whole.0, 1.0);
            estimates.time_to_answer[usize::from(self.request.streamed)].add(self.first_token.unwrap_or(whole).0, 1.0);
        }
    }

    /// Whether the request was sent to be on time, and was served late.
    pub fn has_missed(&self, outcome: &Outcome) -> bool {
        let served = self.request.open_slo().zip(outcome.duration).filter(|_| outcome.ending == Ending::Served);
        served.is_some_and(|(slo, duration)| {
            let first_token = self.first_token.map(|own| (self.waited + self.handed_over + own).into());
            let prompt = outcome.usage.prompt_tokens.unwrap_or(self.size.tokens.whole());
            let output = self.output_tokens(outcome).unwrap_or(MAX_OUTPUT_TOKENS);
            !slo.is_met(prompt, output, first_token, Duration::from(self.waited) + duration)
        })
    }

    /// Without a count from the server, the estimate is believed only of a stream.
    pub fn output_tokens(&self, outcome: &Outcome) -> Option<u32> {
        outcome.usage.output_tokens.or(self.first_token.map(|_| outcome.estimated_output_tokens))
    }
}
