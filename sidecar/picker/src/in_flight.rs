//! A request that has left the gateway, from its pick to its end.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use usher_api::Pace;

use crate::{
    Ending, Outcome, Prompt, Usage,
    clock::Moment,
    disaggregation::Part,
    endpoint::{Admission, EndpointId, EndpointState, Failure, FirstToken, Placement, Stage, Timing},
    estimates::PoolEstimates,
    pool::{Lineage, Pool, Turn},
    queue::FlowId,
    size::{Size, length_factor},
    units::{Bytes, Millis},
};

/// A longer response counts as this long in the mean.
const MAX_OUTPUT_TOKENS: u32 = 1 << 15;
/// A client that leaves sooner than this did not leave because the endpoint was slow.
const MIN_PATIENCE: Millis = Millis(250.0);
/// A response without a limit is estimated at no more than so many usual ones.
const LIKELY_LENGTHS: f64 = 4.0;

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Picked { flow: FlowId, model: Option<Arc<str>>, streamed: bool, kind: Kind, tie: Tie, waited: Millis },
    Adopted,
    Remote,
}

/// What brought a request to its endpoint. One client's requests may all share a tie, and so fail on one endpoint alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tie {
    None,
    /// It has more of the prompt cached than some other endpoint.
    Cache,
    /// The request could go nowhere else.
    Pinned,
}

/// What the engine will do with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Inference,
    /// No endpoint's cache could hold the prompt.
    Oversized,
    /// See [`Request::is_auxiliary`](crate::Request::is_auxiliary).
    Auxiliary,
}

#[derive(Debug)]
pub(crate) struct InFlight {
    pub address: SocketAddr,
    /// None if the server chose it.
    pub rank: Option<u16>,
    /// See [`Request::session`](crate::Request::session).
    pub session: Option<u64>,
    pub lineage: Lineage,
    pub source: Source,
    pub prompt: Arc<Prompt>,
    pub size: Size,
    pub sent: Moment,
    /// See [`Request::is_background`](crate::Request::is_background).
    pub background: bool,
    pub part: Part,
    /// How much of its time went by before it was the turn of this endpoint.
    pub handed_over: Millis,
    answered: bool,
    /// How long the first token took, if the response is streamed.
    first_token: Option<Millis>,
    /// None while the address is not one of the pool's.
    placement: Option<Placement>,
    /// Where a prefill was placed. It may be judged after it was released.
    prefiller: Option<EndpointId>,
    turn: Option<Turn>,
}

impl InFlight {
    /// The request counts as load once it is placed.
    pub fn new(address: SocketAddr, source: Source, prompt: Arc<Prompt>, size: Size, now: Moment) -> Self {
        Self {
            address,
            rank: None,
            session: None,
            lineage: Lineage::default(),
            source,
            prompt,
            size,
            sent: now,
            background: false,
            part: Part::Whole,
            handed_over: Millis::ZERO,
            answered: false,
            first_token: None,
            placement: None,
            prefiller: None,
            turn: None,
        }
    }

    pub fn is_placed(&self) -> bool {
        self.placement.is_some()
    }

    /// Whether the request is known to need the engine. One that was not read may be for a list of models.
    pub fn is_inference(&self) -> bool {
        match self.source {
            Source::Picked { kind, .. } => kind != Kind::Auxiliary,
            Source::Adopted | Source::Remote => !self.prompt.blocks().is_empty(),
        }
    }

    fn is_streamed(&self) -> bool {
        matches!(self.source, Source::Picked { streamed: true, .. })
    }

    /// The request's endpoint, unless that has been replaced or forgotten.
    pub fn endpoint<'a>(&self, pool: &'a mut Pool) -> Option<(&'a mut EndpointState, &'a mut PoolEstimates)> {
        pool.by_id(self.placement.as_ref().map(Placement::endpoint).or(self.prefiller)?)
    }

    /// Adds the request to the endpoint at its address, if it is on none yet.
    pub fn place(&mut self, pool: &mut Pool, now: Moment) {
        let is_oversized = matches!(self.source, Source::Picked { kind: Kind::Oversized, .. });
        let needs_prefill = self.is_inference() && !is_oversized && !self.answered;
        let stage = match self.part {
            _ if !needs_prefill => Stage::NoPrefill,
            Part::Decode => Stage::Transfer,
            Part::Whole | Part::Prefill => Stage::Prefill { streamed: self.is_streamed() },
        };
        let Some(position) = pool.position_of(self.address, self.rank).filter(|_| self.placement.is_none()) else {
            return;
        };
        let found = pool.search(&self.prompt).on(position);
        let admission = Admission { prompt: self.prompt.clone(), size: self.size, stage, found, session: self.session };
        self.placement =
            pool.with_estimates(position).map(|(endpoint, estimates)| endpoint.admit(admission, estimates, now));
        self.prefiller = self.placement.as_ref().filter(|_| self.part == Part::Prefill).map(Placement::endpoint);
        if self.part == Part::Whole {
            self.turn = pool.begin_turn(position, &self.prompt, found.overlap.cached, self.lineage, now);
        }
    }

    /// Takes the request off its endpoint. Its prompt stays in the index only if it was `computed`.
    pub fn release(&mut self, pool: &mut Pool, computed: bool, now: Moment) {
        self.turn.take().into_iter().for_each(|turn| pool.end_turn(turn, computed, now));
        if let (Some((endpoint, estimates)), Some(placement)) = (self.endpoint(pool), self.placement.take()) {
            endpoint.release(placement, computed, estimates, now);
        }
    }

    pub fn note_tool_call(&self, pool: &mut Pool) {
        self.turn.into_iter().for_each(|turn| pool.note_tool_call(turn));
    }

    pub fn expected_time_to_first_token(&self) -> Millis {
        self.placement.as_ref().map_or(Millis::ZERO, Placement::time_to_first_token)
    }

    /// Puts the request's transfer in line on the links of its own endpoint and of that of its `prefill`.
    pub fn queue_transfer(&mut self, prefill: &Self, pool: &mut Pool, now: Moment) {
        let start = now + self.handed_over;
        let wait = prefill.endpoint(pool).map_or(Millis::ZERO, |(prefiller, _)| prefiller.link_wait(start));
        let (Some((decoder, estimates)), Some(placement)) = (self.endpoint(pool), &mut self.placement) else { return };
        let wait = wait.max(decoder.link_wait(start));
        let end = start + wait + placement.queue_transfer(wait, estimates.transfer.per_token(now));
        estimates.transfer.note_try(now);
        decoder.occupy_link(end);
        prefill.endpoint(pool).into_iter().for_each(|(prefiller, _)| prefiller.occupy_link(end));
    }

    /// The request's prefiller has done its part.
    pub fn expect_transfer(&mut self, pool: &mut Pool, now: Moment) {
        let streamed = self.is_streamed();
        if let (Some((endpoint, estimates)), Some(placement), false) =
            (self.endpoint(pool), &mut self.placement, self.answered)
        {
            endpoint.expect_transfer(placement, streamed, estimates, now);
        }
    }

    /// The response has brought its first token.
    pub fn answer(&mut self, pool: &mut Pool, after: Option<Duration>, now: Moment) {
        if std::mem::replace(&mut self.answered, true) {
            return;
        }
        self.first_token = after.filter(|_| self.is_streamed()).map(|after| self.own_time(after));
        let (Some((endpoint, estimates)), Some(placement)) = (self.endpoint(pool), &mut self.placement) else { return };
        let when = self
            .first_token
            .map_or(FirstToken::By(now), |after| FirstToken::At(now.min(self.sent + self.handed_over + after), after));
        endpoint.first_token(placement, when, estimates);
    }

    fn own_time(&self, since_sent: Duration) -> Millis {
        (Millis::from(since_sent) - self.handed_over).max(Millis::ZERO)
    }

    /// Whether the request already counts as a failure, for lack of an answer.
    pub fn is_lost(&self, pool: &mut Pool) -> bool {
        let ticket = self.placement.as_ref().and_then(Placement::ticket);
        self.endpoint(pool).zip(ticket).is_some_and(|((endpoint, _), ticket)| endpoint.backlog().is_lost(ticket))
    }

    pub fn tie(&self) -> Tie {
        if let Source::Picked { tie, .. } = self.source { tie } else { Tie::None }
    }

    /// The failure that this outcome is, if it is one. Whose fault that was, only the endpoint's peers can show.
    pub fn failure(&self, outcome: &Outcome, pool: &mut Pool, now: Moment) -> Option<Failure> {
        let (endpoint, estimates) = self.endpoint(pool)?;
        let failure = match outcome.ending {
            Ending::Unreachable => Failure::NoConnection,
            Ending::Failed => outcome.status.filter(|&status| status >= 500).map_or(Failure::Broken, Failure::Status),
            _ if !self.is_inference() => return None,
            Ending::Rejected => {
                let is_largest = (Bytes(1)..self.prompt.bytes().into()).contains(&estimates.largest_served);
                Failure::Status(outcome.status.filter(|status| !(is_largest && matches!(status, 400 | 413 | 422)))?)
            }
            Ending::Abandoned if now <= self.sent + self.handed_over + self.usual_time(outcome, estimates)? => {
                return None;
            }
            Ending::Abandoned if endpoint.was_alive_after(self.sent + self.handed_over) && !self.answered => {
                Failure::Late
            }
            Ending::Abandoned => Failure::Silence,
            Ending::Served | Ending::ModelNotFound => return None,
        };
        Some(failure).filter(|failure| !(self.tie() == Tie::Pinned && failure.may_be_clients_own()))
    }

    /// How long a sound endpoint would take over what the request's client was waiting for when it left.
    fn usual_time(&self, outcome: &Outcome, estimates: &PoolEstimates) -> Option<Millis> {
        let time = if self.answered || self.placement.is_none() {
            Millis(2.0 * estimates.duration.known()?) * length_factor(outcome.estimated_output_tokens, estimates)
        } else {
            let factor = if self.is_streamed() { 1.0 } else { self.size.length_factor(estimates) };
            let usual = estimates.usual_time_to_answer(self.is_streamed()).unwrap_or_default();
            (usual * factor).max(self.expected_time_to_first_token())
        };
        Some(time.max(MIN_PATIENCE))
    }

    /// `None` until the speed of decoding has been learnt.
    pub fn pace(&self, pool: &mut Pool) -> Option<Pace> {
        let (endpoint, estimates) = self.endpoint(pool)?;
        let likely_tokens = (estimates.output_tokens.get() * LIKELY_LENGTHS) as u32;
        Some(Pace {
            first_token: Duration::from_nanos((self.handed_over + self.expected_time_to_first_token()).nanos()),
            per_token: Duration::from_nanos(endpoint.time_per_token(estimates)?.nanos()),
            max_tokens: self.size.max_output_tokens.unwrap_or(likely_tokens),
        })
    }

    pub fn close(mut self, pool: &mut Pool, outcome: &Outcome, now: Moment) {
        if outcome.ending == Ending::Served {
            self.answer(pool, None, now);
            self.learn(pool, outcome, now);
        }
        let computed = self.answered && matches!(outcome.ending, Ending::Served | Ending::Abandoned);
        self.release(pool, computed, now);
    }

    fn learn(&self, pool: &mut Pool, outcome: &Outcome, now: Moment) {
        let (Some((endpoint, estimates)), Some(placement)) = (self.endpoint(pool), &self.placement) else { return };
        if !self.is_inference() {
            return;
        }
        estimates.largest_served = estimates.largest_served.max(self.prompt.bytes().into());
        // A decoder reports its prefiller's hit.
        let cached_tokens = outcome.usage.cached_tokens.filter(|_| self.part != Part::Decode);
        let hit_was_foreseen = endpoint.learn_usage(placement, Usage { cached_tokens, ..outcome.usage }, estimates);
        // A prefill alone is not like the other requests of a family that decodes.
        let is_typical = self.part != Part::Prefill || !endpoint.role().decodes();
        let output = self.output_tokens(outcome).map(|tokens| tokens.min(MAX_OUTPUT_TOKENS));
        if let (Source::Picked { kind: Kind::Inference, .. }, Some(whole)) =
            (&self.source, outcome.duration.map(|duration| self.own_time(duration)))
        {
            let timing = Timing { first_token: self.first_token, whole, output: output.map(Into::into) };
            endpoint.learn_timing(placement, timing, hit_was_foreseen, estimates, now);
            if is_typical {
                estimates.duration.add(whole.0, 1.0);
                estimates.time_to_answer[usize::from(self.is_streamed())].add(self.first_token.unwrap_or(whole).0, 1.0);
            }
        }
        if let Some(tokens) = output.filter(|_| is_typical) {
            estimates.output_tokens.add(tokens.into(), 1.0);
        }
    }

    /// Without a count from the server, a stream has about a token in each chunk.
    pub fn output_tokens(&self, outcome: &Outcome) -> Option<u32> {
        outcome.usage.output_tokens.or(self.first_token.map(|_| outcome.estimated_output_tokens))
    }
}
