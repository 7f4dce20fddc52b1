//! Whether an endpoint serves: what speaks against it, its ejection, and the probes that bring it back.

use std::{fmt, time::Duration};

use super::episode::Episode;
use crate::{
    clock::Moment,
    estimates::{Outcomes, PoolEstimates},
};

/// So many failures in a row are enough if they are failures to connect, or if they have gone on for this long.
const IN_A_ROW: u32 = 3;
const LASTING: Duration = Duration::from_secs(5);
/// For each failure, the risk fades over so many rounds in which the endpoint gets nothing. Then it is tried again.
const FADE_ROUNDS: f64 = 4.0;
const MAX_FADE_ROUNDS: f64 = 16.0;

/// A probe is a user's request, so the pause between them doubles up to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// A probe that gets no answer costs its client the whole of a timeout, so it is followed by a longer pause.
const SILENCE_PAUSES: u32 = 4;
/// However slow the traffic, so many rounds go by between probes. However fast, so many make a second of the pause.
const MIN_PROBE_ROUNDS: f64 = 2.0;
const ROUNDS_PER_SECOND: f64 = 50.0;
/// An endpoint that is ejected again this soon had not recovered, so its pause goes on from where it was.
const PROBATION: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    Status(u16),
    /// The response broke off, or its status is unknown.
    Broken,
    /// No answer came in the time that peers take, or before the client gave up.
    Silence,
    /// The client gave up after longer than peers take, on an engine that was at work.
    Late,
    NoConnection,
}

impl Failure {
    /// Whether a client can bring it about on a sound endpoint: by a bad key, a bad request, or a long response.
    pub fn may_be_clients_own(self) -> bool {
        matches!(self, Self::Status(400..500 | 504) | Self::Silence | Self::Late)
    }
}

/// What speaks against an endpoint, gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Finding {
    /// It can serve nothing. Nothing is lost by ejecting it.
    Down,
    /// It fails requests that its peers serve.
    Outlier,
    /// It fails all its requests, but so may its peers.
    Failing,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Health {
    episode: Option<Episode>,
    /// The endpoint's part of the pool's count.
    outcomes: Outcomes,
    last_failure: Option<Failure>,
    /// Since the last success: the failures that were neither 4xx nor late with the time of the first, and the failed connections.
    streak: Option<(u32, Moment)>,
    unreached: u32,
    refusing: bool,
    asleep: bool,
    /// The round of the latest request or failure.
    last_round: f64,
    ejection: Option<Ejection>,
    /// When the endpoint was found failing while it could not be ejected, and why.
    failing: Option<(Moment, String)>,
    /// When the probation ends, and the pause between probes that had been reached.
    probation: Option<(Moment, Duration)>,
}

#[derive(Clone, Debug)]
struct Ejection {
    since: Moment,
    reason: String,
    last_probe: Moment,
    pause: Duration,
}

/// What is known.
impl Health {
    pub fn is_ejected(&self) -> bool {
        self.ejection.is_some()
    }

    pub fn is_sound(&self) -> bool {
        self.ejection.is_none() && self.failing.is_none()
    }

    pub fn is_asleep(&self) -> bool {
        self.asleep
    }

    pub fn is_down(&self) -> bool {
        self.refusing || self.asleep || self.unreached >= IN_A_ROW
    }

    /// Whether a finding may change with time, or with the requests of other endpoints.
    pub fn is_in_doubt(&self) -> bool {
        self.episode.is_some() || self.streak.is_some()
    }

    pub fn ejection_reason(&self) -> Option<&str> {
        self.ejection.as_ref().map(|ejection| ejection.reason.as_str())
    }

    pub fn failing_reason(&self) -> Option<&str> {
        self.failing.as_ref().map(|(_, reason)| reason.as_str())
    }

    pub fn finding(&self, estimates: &PoolEstimates, now: Moment) -> Option<Finding> {
        if self.is_down() {
            Some(Finding::Down)
        } else if self.episode.is_some_and(|episode| episode.is_outlier(estimates.outcomes, estimates.rounds)) {
            Some(Finding::Outlier)
        } else {
            let lasts = |(count, since): (u32, Moment)| count >= IN_A_ROW && now.since(since) >= LASTING;
            self.streak.is_some_and(lasts).then_some(Finding::Failing)
        }
    }

    /// The chance that the endpoint fails a request which a peer would serve.
    #[inline]
    pub fn risk(&self, estimates: &PoolEstimates) -> f64 {
        self.episode.map_or(0.0, |episode| {
            let fade_rounds = (FADE_ROUNDS * episode.own().failed).clamp(1.0, MAX_FADE_ROUNDS);
            episode.risk(estimates.outcomes) * (1.0 - (estimates.rounds - self.last_round) / fade_rounds).max(0.0)
        })
    }

    pub(super) fn wants_probe(&self, estimates: &PoolEstimates, now: Moment) -> bool {
        self.ejection.as_ref().filter(|_| !self.refusing && !self.asleep).is_some_and(|ejection| {
            let pause = ejection.pause
                * if matches!(self.last_failure, Some(Failure::Silence | Failure::Late)) { SILENCE_PAUSES } else { 1 };
            let rounds = estimates.rounds - self.last_round;
            rounds >= MIN_PROBE_ROUNDS
                && (now >= ejection.last_probe + pause || rounds >= pause.as_secs_f64() * ROUNDS_PER_SECOND)
        })
    }

    fn reason(&self) -> String {
        let own = self.episode.map(|episode| episode.own()).filter(|own| own.served >= 1.0);
        match (self.last_failure, own) {
            _ if self.refusing => "it refuses connections".into(),
            _ if self.asleep => "its engine is asleep".into(),
            (None, _) => "its requests fail".into(),
            (Some(failure), None) => format!("its requests fail {failure}"),
            (Some(failure), Some(own)) => {
                format!("{:.0}% of its requests fail, the last {failure}", 100.0 * own.failed / own.total())
            }
        }
    }
}

/// What happens.
impl Health {
    pub fn note_request(&mut self, estimates: &PoolEstimates, now: Moment) {
        self.last_round = estimates.rounds;
        if let Some(ejection) = &mut self.ejection {
            (ejection.last_probe, ejection.pause) = (now, (ejection.pause * 2).min(LONGEST_PAUSE));
        }
    }

    /// A request `was_drawn` to the endpoint by its cache, if others would not have been.
    pub fn fail(&mut self, failure: Failure, was_drawn: bool, estimates: &mut PoolEstimates, now: Moment) {
        let episode = self.episode.get_or_insert(Episode::new(estimates.outcomes, self.outcomes, estimates.rounds));
        episode.doubtful += f64::from(was_drawn && failure.may_be_clients_own());
        estimates.outcomes += Outcomes::FAILED;
        self.outcomes += Outcomes::FAILED;
        episode.add(Outcomes::FAILED, estimates.outcomes);
        self.last_round = estimates.rounds;
        self.note_excused(failure, now);
    }

    /// A failure that is not set against the peers, since one of them failed the same request.
    pub fn note_excused(&mut self, failure: Failure, now: Moment) {
        self.last_failure = Some(failure);
        self.unreached = match failure {
            Failure::NoConnection => self.unreached.saturating_add(1),
            // A host that has vanished is silent too.
            Failure::Silence => self.unreached,
            Failure::Status(_) | Failure::Broken | Failure::Late => 0,
        };
        if !matches!(failure, Failure::Status(400..500) | Failure::Late) {
            let (count, _) = self.streak.get_or_insert((0, now));
            *count = count.saturating_add(1);
        }
    }

    /// So many failures were not the endpoint's after all.
    pub fn forgive(&mut self, failures: usize, estimates: &mut PoolEstimates) {
        let outcomes = Outcomes::FAILED * failures as f64;
        (estimates.outcomes, self.outcomes) = (estimates.outcomes - outcomes, self.outcomes - outcomes);
        self.episode.iter_mut().for_each(|episode| episode.take_back(outcomes));
        self.episode.take_if(|episode| episode.is_over(estimates.outcomes));
        self.streak = self.streak.map(|(count, since)| (count.saturating_sub(failures as u32), since));
        self.streak.take_if(|(count, _)| *count == 0);
    }

    /// A request that was `sent` before the ejection says nothing of the endpoint as it is now.
    pub fn succeed(&mut self, sent: Moment, estimates: &mut PoolEstimates) {
        match &self.ejection {
            Some(ejection) if sent < ejection.since => return,
            Some(_) => self.episode = None,
            None => {}
        }
        estimates.outcomes += Outcomes::SERVED;
        self.outcomes += Outcomes::SERVED;
        self.episode.iter_mut().for_each(|episode| episode.add(Outcomes::SERVED, estimates.outcomes));
        self.episode.take_if(|episode| episode.is_over(estimates.outcomes));
        (self.streak, self.unreached, self.refusing) = (None, 0, false);
    }

    /// Another process, or an engine that has slept, is not held to account for the past.
    pub(super) fn start_afresh(&mut self) {
        (self.episode, self.streak, self.unreached) = (None, None, 0);
    }

    /// Like the next, returns the old value.
    pub(super) fn set_refusing(&mut self, refusing: bool) -> bool {
        std::mem::replace(&mut self.refusing, refusing)
    }

    pub(super) fn set_asleep(&mut self, asleep: bool) -> bool {
        std::mem::replace(&mut self.asleep, asleep)
    }
}

/// What the pool decides. Each returns a reason or a duration if the state has changed.
impl Health {
    pub fn eject(&mut self, now: Moment) -> Option<String> {
        let reason = self.reason();
        self.failing = None;
        if let Some(ejection) = &mut self.ejection {
            ejection.reason = reason;
            return None;
        }
        let pause = self.probation.filter(|&(until, _)| now < until).map_or(FIRST_PAUSE, |(_, pause)| pause);
        self.ejection = Some(Ejection { since: now, reason: reason.clone(), last_probe: now, pause });
        Some(reason)
    }

    pub fn restore(&mut self, now: Moment) -> Option<Duration> {
        let ejection = self.ejection.take()?;
        self.probation = Some((now + PROBATION, ejection.pause));
        Some(now.since(ejection.since))
    }

    pub fn mark_failing(&mut self, now: Moment) -> Option<String> {
        self.failing.is_none().then(|| self.failing.insert((now, self.reason())).1.clone())
    }

    pub fn mark_recovered(&mut self, now: Moment) -> Option<Duration> {
        self.failing.take().map(|(since, _)| now.since(since))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(status) => write!(out, "with status {status}"),
            Self::Broken => out.write_str("with an error or a reset"),
            Self::Silence | Self::Late => out.write_str("for lack of an answer"),
            Self::NoConnection => out.write_str("for lack of a connection"),
        }
    }
}
