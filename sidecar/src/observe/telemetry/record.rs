//! What is remembered of one request: nothing of its prompt, not even a hash, and of its text only the first bytes.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use usher_picker::{Candidate, Ending, RefusalReason, RequestId, Slo, Usage, WaitReason};
use usher_scheduler::{Finish, PredictionError, Prefill, RequestState};
use usher_wire::Unpicked;

use super::times::Times;

const LONGEST_TEXT: usize = 256;
const SLOW_START: Duration = Duration::from_secs(2);
/// A response that is not streamed shows nothing until it is whole.
const SLOW_WHOLE_RESPONSE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Served,
    /// The request was at fault: it got a 4xx.
    Rejected,
    Failed,
    Unreachable,
    /// usher turned the request away.
    Refused,
    Abandoned,
}

impl Outcome {
    pub const ALL: [Self; 6] =
        [Self::Served, Self::Rejected, Self::Failed, Self::Unreachable, Self::Refused, Self::Abandoned];

    pub fn code(self) -> &'static str {
        match self {
            Self::Served => "served",
            Self::Rejected => "rejected",
            Self::Failed => "failed",
            Self::Unreachable => "unreachable",
            Self::Refused => "refused",
            Self::Abandoned => "abandoned",
        }
    }

    /// Whether the gateway or the pool is to blame, and not the client.
    pub fn is_error(self) -> bool {
        matches!(self, Self::Failed | Self::Unreachable | Self::Refused)
    }

    fn of(finish: &Finish) -> Self {
        match finish.outcome.ending {
            _ if finish.refusal.is_some() => Self::Refused,
            Ending::Served => Self::Served,
            Ending::Rejected | Ending::ModelNotFound => Self::Rejected,
            Ending::Failed => Self::Failed,
            Ending::Unreachable => Self::Unreachable,
            // An error in which no endpoint had a part is the filter's own, under `--fail-closed`.
            Ending::Abandoned if finish.status >= Some(400) => Self::Refused,
            Ending::Abandoned => Self::Abandoned,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Record {
    pub id: RequestId,
    pub arrived: Instant,
    pub request_id: String,
    pub path: String,
    /// The model's name after any rewrite. Empty if the request names none.
    pub model: String,
    pub asked_model: String,
    pub tenant: Option<Arc<str>>,
    pub priority: i32,
    pub objective: Option<Arc<str>>,
    /// Known once a request with targets has been served.
    pub is_on_time: Option<bool>,
    pub has_overflowed: bool,
    pub retries_failures: bool,
    pub streamed: bool,
    pub body_bytes: u64,
    /// Best first. Empty unless the request followed a pick.
    pub candidates: Vec<Candidate>,
    pub other_rank: Option<Box<(u16, Candidate)>>,
    /// The picker's estimate.
    pub prompt_tokens: Option<u32>,
    pub unpicked: Option<Unpicked>,
    pub refusal: Option<RefusalReason>,
    pub endpoint: Option<SocketAddr>,
    pub rank: Option<u16>,
    pub prefill: Option<Box<Prefill>>,
    pub waited: Duration,
    pub wait_reason: Option<WaitReason>,
    /// Whether some of that was for a cache with room for its conversation.
    pub was_deferred: bool,
    /// From the request's arrival to the first byte of a streamed response that is not an error.
    pub first_token: Option<Duration>,
    /// From the request's arrival to its end, or until now.
    pub duration: Duration,
    /// `None` if it went without a pick.
    pub times: Option<Times>,
    /// `None` while the request is open.
    pub outcome: Option<Outcome>,
    pub status: Option<u16>,
    pub estimated_output_tokens: u32,
    pub usage: Usage,
    pub prediction_error: Option<PredictionError>,
    /// What the request's client could mend.
    pub note: Option<&'static str>,
}

impl Record {
    pub fn new(id: RequestId, tracked: &RequestState, finish: Option<&Finish>) -> Self {
        Self::reusing(Storage::default(), id, tracked, finish)
    }

    /// Takes over the memory of `self`, so that a full history allocates nothing.
    pub(super) fn recycle(self, id: RequestId, tracked: &RequestState, finish: &Finish) -> Self {
        let Self { request_id, path, model, asked_model, candidates, .. } = self;
        Self::reusing(Storage { request_id, path, model, asked_model, candidates }, id, tracked, Some(finish))
    }

    fn reusing(storage: Storage, id: RequestId, tracked: &RequestState, finish: Option<&Finish>) -> Self {
        let Finish { outcome, status, refusal, .. } = finish.copied().unwrap_or_default();
        let request = &tracked.request;
        let pick = tracked.pick.as_ref().filter(|_| tracked.unpicked.is_none());
        let waited = if is_unplaced(tracked) { tracked.arrived.elapsed() } else { tracked.waited() };
        let first_byte = tracked.first_byte.filter(|_| request.streamed && status < Some(400));
        let first_token = first_byte.map(|after| waited.saturating_add(after));
        let duration = outcome.duration.map_or_else(|| tracked.arrived.elapsed(), |after| waited.saturating_add(after));
        let this = Self {
            id,
            arrived: tracked.arrived,
            request_id: copy_text(storage.request_id, &tracked.request_id),
            path: copy_text(storage.path, &tracked.path),
            model: copy_text(storage.model, request.model.as_deref().unwrap_or_default()),
            asked_model: copy_text(storage.asked_model, tracked.asked_model.as_deref().unwrap_or_default()),
            tenant: tracked.tenant.clone(),
            priority: request.priority,
            objective: tracked.objective.clone(),
            is_on_time: None,
            has_overflowed: tracked.overflowed_after.is_some(),
            retries_failures: tracked.retries_failures,
            streamed: request.streamed,
            body_bytes: request.body_bytes,
            candidates: copy_candidates(storage.candidates, pick.map_or(&[], |pick| &pick.candidates)),
            other_rank: pick.and_then(|pick| pick.other_rank.clone()),
            prompt_tokens: pick.map(|pick| pick.prompt_tokens),
            unpicked: tracked.unpicked,
            refusal,
            endpoint: tracked.endpoint,
            rank: tracked.rank,
            prefill: tracked.prefill.clone().filter(|_| pick.is_some()),
            waited,
            wait_reason: tracked.wait_reason,
            was_deferred: tracked.was_deferred,
            first_token,
            duration,
            times: None,
            outcome: finish.map(Outcome::of),
            status,
            estimated_output_tokens: outcome.estimated_output_tokens,
            usage: outcome.usage,
            prediction_error: finish.and_then(|finish| tracked.prediction_error(finish)),
            note: None,
        };
        let (prompt, output) = this.tokens();
        let is_met = |slo: Slo| slo.is_met(prompt, output, first_token, duration);
        let only_waited =
            is_unplaced(tracked).then(|| Times { usher_wait_ms: milliseconds(waited), ..Times::default() });
        Self {
            is_on_time: request.slo.filter(|_| this.is_served()).map(is_met),
            times: pick.map(|pick| this.split_times(&pick.prediction)).or(only_waited),
            ..this
        }
    }

    /// Those of its prompt and of its response, by the server's count if there is one.
    pub fn tokens(&self) -> (u32, u32) {
        let prompt = self.usage.prompt_tokens.or(self.prompt_tokens).unwrap_or(0);
        (prompt, self.usage.output_tokens.unwrap_or(self.estimated_output_tokens))
    }

    /// Whether it came whole, with neither counts nor text, so that its time says nothing of its speed.
    pub fn is_uncounted(&self) -> bool {
        let has_counts = self.usage.output_tokens.or(self.usage.prompt_tokens).is_some();
        self.first_token.is_none() && !has_counts && self.estimated_output_tokens == 0
    }

    /// The candidate that the request went to.
    pub fn server(&self) -> Option<&Candidate> {
        self.candidates.iter().find(|candidate| Some(candidate.address) == self.endpoint)
    }

    /// The part of the prompt that was expected in the cache of the endpoint that computed it.
    pub fn predicted_cached_tokens(&self) -> Option<u32> {
        let prefill = self.prefill.as_ref().filter(|_| self.prefill_state() != Some("failed"));
        prefill.map(|prefill| &prefill.on).or(self.server()).map(|candidate| candidate.cached_tokens)
    }

    /// How far its prefill on another endpoint has come.
    pub fn prefill_state(&self) -> Option<&'static str> {
        Some(match self.prefill.as_ref()?.outcome.map(|outcome| outcome.ending) {
            None => "running",
            Some(Ending::Served) => "served",
            Some(Ending::Abandoned) => "abandoned",
            Some(_) => "failed",
        })
    }

    /// The outcome's code, or for an open request `waiting` or `running`.
    pub fn state(&self) -> &'static str {
        let open = if self.endpoint.is_none() && self.unpicked.is_none() && !self.has_overflowed {
            "waiting"
        } else {
            "running"
        };
        self.outcome.map_or(open, Outcome::code)
    }

    pub fn is_served(&self) -> bool {
        self.outcome == Some(Outcome::Served)
    }

    /// Whether the request or its prefill ended in an error, a pod had no room for it, or it went without a pick.
    pub fn is_failed(&self) -> bool {
        let is_throttled = self.status == Some(429) && self.endpoint.is_some();
        let has_error = self.outcome.is_some_and(Outcome::is_error) || self.prefill_state() == Some("failed");
        has_error || is_throttled || self.unpicked.is_some()
    }

    pub fn is_slow(&self) -> bool {
        let limit = if self.streamed { SLOW_START } else { SLOW_WHOLE_RESPONSE };
        self.waited >= SLOW_START || self.first_token.unwrap_or(self.duration) >= limit
    }

    /// The mean over a whole stream. If the server gave no count, each piece of the response stands for a token.
    pub fn time_per_token(&self) -> Option<Duration> {
        let later_tokens = self.tokens().1.checked_sub(1)?;
        self.duration.saturating_sub(self.first_token.filter(|_| self.is_served())?).checked_div(later_tokens)
    }
}

#[derive(Default)]
struct Storage {
    request_id: String,
    path: String,
    model: String,
    asked_model: String,
    candidates: Vec<Candidate>,
}

/// Whether the request has spent all its time in the picker.
pub(super) fn is_unplaced(tracked: &RequestState) -> bool {
    tracked.pick.is_none()
        && tracked.unpicked.is_none()
        && tracked.endpoint.is_none()
        && tracked.overflowed_after.is_none()
}

/// As much of a client's text as is kept.
pub fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_TEXT)]
}

/// To the microsecond.
pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}

fn copy_text(mut storage: String, text: &str) -> String {
    clip(text).clone_into(&mut storage);
    storage
}

/// A derived `clone_from` would allocate each candidate's terms anew.
fn copy_candidates(mut storage: Vec<Candidate>, candidates: &[Candidate]) -> Vec<Candidate> {
    storage.truncate(candidates.len());
    for (copy, candidate) in storage.iter_mut().zip(candidates) {
        copy.terms.clone_from(&candidate.terms);
        if copy.name != candidate.name {
            copy.name = candidate.name.clone();
        }
        copy.address = candidate.address;
        copy.cached_tokens = candidate.cached_tokens;
        copy.cost = candidate.cost;
    }
    storage.extend_from_slice(&candidates[storage.len()..]);
    storage
}

#[cfg(test)]
pub(super) mod tests {
    use usher_picker::{Pick, Request};

    use super::*;

    pub const ID: RequestId = RequestId { origin: 1, serial: 1 };

    pub fn candidate(port: u16, cached_tokens: u32, terms: &[(usher_picker::Term, f64)]) -> Candidate {
        let name = format!("pod-{port}").into();
        let address = SocketAddr::from(([10, 0, 0, 1], port));
        Candidate { name, address, cached_tokens, cost: terms.iter().map(|term| term.1).sum(), terms: terms.into() }
    }

    /// A stream with a prompt of 1,000 tokens, on its first candidate.
    pub fn tracked(candidates: Vec<Candidate>, waited_ms: u64) -> RequestState {
        RequestState {
            endpoint: Some(candidates[0].address),
            pick: Some(Pick {
                candidates,
                waited: Duration::from_millis(waited_ms),
                prompt_tokens: 1000,
                ..Pick::default()
            }),
            first_byte: Some(Duration::from_millis(100)),
            ..RequestState::new(Request { streamed: true, ..Request::default() }, Instant::now())
        }
    }

    pub fn finish(ending: Ending, status: u16) -> Finish {
        let duration = Some(Duration::from_millis(600));
        let outcome = usher_picker::Outcome { ending, duration, estimated_output_tokens: 11, ..Default::default() };
        Finish { outcome, status: Some(status), ..Finish::default() }
    }

    #[test]
    fn times_include_the_wait_and_an_error_has_no_first_token() {
        let tracked = tracked(vec![candidate(1, 0, &[])], 250);
        let mut end = finish(Ending::Served, 200);
        let record = Record::new(ID, &tracked, Some(&end));
        let times = [record.first_token, Some(record.duration), record.time_per_token()];
        assert_eq!(times, [350, 850, 50].map(|ms| Some(Duration::from_millis(ms))));

        end.outcome.usage.output_tokens = Some(101);
        assert_eq!(Record::new(ID, &tracked, Some(&end)).time_per_token(), Some(Duration::from_millis(5)));
        end.outcome.usage.output_tokens = Some(1);
        assert_eq!(Record::new(ID, &tracked, Some(&end)).time_per_token(), None);
        assert_eq!(Record::new(ID, &tracked, Some(&finish(Ending::Failed, 500))).first_token, None);
    }

    #[test]
    fn a_recycled_record_keeps_nothing_of_the_old_one() {
        let end = finish(Ending::Served, 200);
        let mut few = tracked(vec![candidate(1, 5, &[(usher_picker::Term::Queue, 1.0)])], 0);
        few.request_id = "é".repeat(1000);
        let many = tracked(
            vec![
                candidate(2, 0, &[(usher_picker::Term::Decode, 2.0), (usher_picker::Term::Surplus, 3.0)]),
                candidate(3, 0, &[]),
            ],
            0,
        );
        for (old, new) in [(&few, &many), (&many, &few)] {
            let recycled = Record::new(ID, old, Some(&end)).recycle(ID, new, &end);
            assert_eq!(format!("{recycled:?}"), format!("{:?}", Record::new(ID, new, Some(&end))));
            assert!(recycled.request_id.len() <= LONGEST_TEXT);
        }
    }
}
