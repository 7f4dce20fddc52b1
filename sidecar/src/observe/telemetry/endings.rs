//! What became of the requests of the last minute, as their clients saw it.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use usher_picker::{Prediction, RefusalReason, Slo};
use usher_scheduler::RequestState;

use super::{
    record::{Outcome, Record, clip, milliseconds},
    times::{Times, Took},
};

const PERIOD: Duration = Duration::from_secs(60);
/// Endings are kept in chunks, so that a copy is quick to take. Under heavy traffic they span less than the period.
const CHUNK: usize = 256;
const MAX_CHUNKS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    OnTime,
    /// It would have been on time with a pod to itself.
    Delayed,
    /// Its targets were out of reach at any load.
    TooSlow,
    /// Its client left, after it had waited for too long.
    GaveUp,
    Failed,
    Refused(Option<RefusalReason>),
    /// A pod answered 429.
    Throttled,
    /// Its tenant was past a limit.
    Limited,
    /// A pod gave it another 4xx.
    Rejected,
}

impl Fate {
    /// `None` if the ending was the client's own doing.
    fn of(tracked: &RequestState, record: &Record) -> Option<Self> {
        let prediction = tracked.pick.as_ref().map(|pick| *pick.prediction).unwrap_or_default();
        let (prompt, output) = record.tokens();
        let times = record.times.unwrap_or_default();
        // Only a wait can make a request late whose proper time is not known.
        let patience = milliseconds(Slo::default().first_token(prompt));
        Some(match (record.outcome?, record.status, record.endpoint) {
            (Outcome::Failed | Outcome::Unreachable, ..) => Self::Failed,
            (Outcome::Refused, ..) => Self::Refused(record.refusal),
            (Outcome::Rejected, Some(429), Some(_)) => Self::Throttled,
            (Outcome::Rejected, Some(429), None) => Self::Limited,
            (Outcome::Rejected, _, pod) => pod.map(|_| Self::Rejected)?,
            (Outcome::Abandoned, ..) => {
                let due = slo(tracked, &prediction, prompt).unwrap_or_default().first_token(prompt);
                let waited =
                    if record.streamed && record.first_token.is_none() { record.duration } else { record.waited };
                (waited > due).then_some(Self::GaveUp)?
            }
            (Outcome::Served, ..) => match slo(tracked, &prediction, prompt).filter(|_| !record.is_uncounted()) {
                Some(slo) if !slo.is_met(prompt, output, record.first_token, record.duration) => {
                    let time = |ms: f64| Duration::try_from_secs_f64(ms / 1e3).unwrap_or_default();
                    let first_token = times.prefill_ms - times.cache_miss_ms;
                    let end = first_token + times.decode_ms - times.crowding_ms;
                    let is_in_reach = slo.is_met(prompt, output, Some(time(first_token)), time(end));
                    if is_in_reach || !prediction.is_timed { Self::Delayed } else { Self::TooSlow }
                }
                None if times.contention_ms() > patience && tracked.request.priority >= 0 => Self::Delayed,
                _ => Self::OnTime,
            },
        })
    }

    pub fn is_served(self) -> bool {
        matches!(self, Self::OnTime | Self::Delayed | Self::TooSlow)
    }
}

/// Its own targets, or else the usual ones. A request that is meant to yield has none.
fn slo(tracked: &RequestState, prediction: &Prediction, prompt_tokens: u32) -> Option<Slo> {
    let yields = tracked.request.priority < 0;
    tracked.request.slo.or_else(|| prediction.usual_slo(prompt_tokens.into()).filter(|_| !yields))
}

#[derive(Clone, Debug)]
pub struct Ending {
    at: Instant,
    pub model: Option<Arc<str>>,
    pub tenant: Option<Arc<str>>,
    pub endpoint: Option<SocketAddr>,
    pub status: Option<u16>,
    pub fate: Fate,
    pub has_targets: bool,
    /// Whether it differed from its conversation's last turn before its messages.
    pub has_diverged: bool,
    /// Of its prompt and its response.
    pub tokens: u32,
    pub times: Option<Times>,
    pub took: Option<Took>,
}

#[derive(Clone, Debug, Default)]
pub struct Endings(VecDeque<Arc<Vec<Ending>>>);

impl Endings {
    pub(super) fn add(&mut self, tracked: &RequestState, record: &Record) {
        let Some(fate) = Fate::of(tracked, record) else { return };
        let ending = Ending {
            at: record.arrived + record.duration,
            model: tracked.request.model.clone().filter(|model| clip(model).len() == model.len()),
            tenant: record.tenant.clone(),
            endpoint: record.endpoint,
            status: record.status,
            fate,
            has_targets: tracked.request.slo.is_some(),
            has_diverged: record.note.is_some(),
            tokens: record.tokens().0.saturating_add(record.tokens().1),
            times: record.times.filter(|_| fate.is_served()),
            took: tracked.pick.as_ref().filter(|_| fate.is_served()).and_then(|pick| record.took(&pick.prediction)),
        };
        match self.0.back_mut().filter(|chunk| chunk.len() < CHUNK) {
            Some(chunk) => Arc::make_mut(chunk).push(ending),
            None => {
                self.0.drain(..self.0.len().saturating_sub(MAX_CHUNKS - 1));
                self.0.push_back(Arc::new(vec![ending]));
            }
        }
    }

    /// Those of the last minute, and the seconds since the first of them.
    pub fn recent(&self, now: Instant) -> (Vec<&Ending>, f64) {
        let recent: Vec<_> = self.0.iter().flat_map(|chunk| &**chunk).filter(|it| now < it.at + PERIOD).collect();
        let first = recent.iter().map(|ending| ending.at).min().unwrap_or(now);
        (recent, now.saturating_duration_since(first).as_secs_f64().max(1.0))
    }
}

/// What some clients have lately got. The counts leave out requests that were at fault, and clients that left early.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcomes {
    pub requests: usize,
    pub on_time: usize,
    pub late: usize,
    pub refused: usize,
    pub failed: usize,
    /// Those past their tenant's limits, which are not among the `requests`.
    pub limited: usize,
    /// The mean over the slowest tenth of those that were served, and what would shorten it.
    pub slowest: Option<Times>,
    pub advice: Vec<String>,
}

impl Outcomes {
    pub fn of(endings: &[&Ending]) -> Self {
        let mut this = Self::default();
        for ending in endings {
            *match ending.fate {
                Fate::OnTime => &mut this.on_time,
                Fate::Delayed | Fate::TooSlow => &mut this.late,
                Fate::Refused(_) | Fate::Throttled => &mut this.refused,
                Fate::Failed | Fate::GaveUp => &mut this.failed,
                Fate::Limited => &mut this.limited,
                Fate::Rejected => continue,
            } += 1;
        }
        let mut times: Vec<_> = endings.iter().filter_map(|ending| ending.times.as_ref()).collect();
        let tenth = times.len().div_ceil(10);
        let slowest = tenth.checked_sub(1).map(|last| {
            times.select_nth_unstable_by(last, |a, b| b.total_ms().total_cmp(&a.total_ms()));
            times[..tenth].iter().map(|&&times| times).sum::<Times>() * (tenth as f64).recip()
        });
        Self { requests: this.on_time + this.late + this.lost(), slowest, ..this }
    }

    pub fn lost(&self) -> usize {
        self.refused + self.failed
    }
}
