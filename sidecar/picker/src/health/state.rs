//! Whether a server serves: what speaks against it, its ejection, and the probes that bring it back.

use std::{fmt, sync::Arc, time::Duration};

use super::{
    episode::{Episode, Outcomes, Peers},
    run::Run,
};
use crate::base::Moment;

/// So many failures in a row are enough if they are failures to connect, or if they have gone on for this long.
const IN_A_ROW: u32 = 3;
const LASTING: Duration = Duration::from_secs(5);
/// For each failure, the risk fades over so many rounds in which the server gets nothing. Then it is tried again.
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
/// A server that is ejected again this soon had not recovered, so its pause goes on from where it was.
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
    /// Whether a client can bring it about on a sound server: by a bad key, a bad request, or a long response.
    pub fn may_be_clients_own(self) -> bool {
        matches!(self, Self::Status(400..500 | 504) | Self::Silence | Self::Late)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ServerChange {
    /// For this reason the server gets only probes, until it is restored after so long.
    Ejected(String),
    Restored(Duration),
    /// The server fails its requests, but its peers do no better or too many are out already. It may recover.
    Failing(String),
    Recovered(Duration),
    /// The server does not have a model that it lists, and gets no requests for that model for a while.
    LacksModel(Arc<str>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Diagnosis {
    Sound,
    /// The server fails, but its peers do no better, or too many of them are out already.
    Failing,
    /// The server can serve nothing, or fails requests that its peers serve.
    Eject,
}

#[derive(Debug, Default)]
pub(crate) struct Health {
    episode: Option<Episode>,
    /// The server's part of the pool's count.
    outcomes: Outcomes,
    last_failure: Option<Failure>,
    /// The failures since the last success that were neither a 4xx nor late, and the time of the first.
    streak: Option<(u32, Moment)>,
    pub run: Run,
    /// The failed connections since the last answer.
    unreached: u32,
    pub is_refusing: bool,
    pub is_asleep: bool,
    /// The round of the latest request or failure.
    last_round: f64,
    last_request: Moment,
    ejection: Option<Ejection>,
    /// When the server was found failing while it could not be ejected, and why.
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

    pub fn is_down(&self) -> bool {
        self.is_refusing || self.is_asleep || self.unreached >= IN_A_ROW
    }

    /// Whether the diagnosis may change with time, or with the requests of other servers.
    pub fn is_in_doubt(&self) -> bool {
        self.episode.is_some() || self.streak.is_some()
    }

    pub fn ejection_reason(&self) -> Option<&str> {
        self.ejection.as_ref().map(|ejection| ejection.reason.as_str())
    }

    pub fn failing_reason(&self) -> Option<&str> {
        self.failing.as_ref().map(|(_, reason)| reason.as_str())
    }

    /// `can_spare` says whether the pool can do without one more outlier.
    pub fn diagnosis(&self, peers: &Peers, can_spare: impl FnOnce() -> bool, now: Moment) -> Diagnosis {
        let is_outlier = self.episode.is_some_and(|episode| episode.is_outlier(peers.outcomes, peers.rounds));
        let fails_lastingly =
            self.streak.is_some_and(|(count, since)| count >= IN_A_ROW && now.since(since) >= LASTING);
        if self.is_down() || (is_outlier && can_spare()) {
            Diagnosis::Eject
        } else if is_outlier || fails_lastingly {
            Diagnosis::Failing
        } else {
            Diagnosis::Sound
        }
    }

    /// The chance that the server fails a request which a peer would serve.
    #[inline]
    pub fn risk(&self, peers: &Peers) -> f64 {
        self.episode.map_or(0.0, |episode| {
            let fade_rounds = (FADE_ROUNDS * episode.own.failed).clamp(1.0, MAX_FADE_ROUNDS);
            episode.risk(peers.outcomes) * (1.0 - (peers.rounds - self.last_round) / fade_rounds).max(0.0)
        })
    }

    pub fn wants_probe(&self, peers: &Peers, now: Moment) -> bool {
        self.ejection.as_ref().filter(|_| !self.is_refusing && !self.is_asleep).is_some_and(|ejection| {
            let pause = ejection.pause
                * if matches!(self.last_failure, Some(Failure::Silence | Failure::Late)) { SILENCE_PAUSES } else { 1 };
            let rounds = peers.rounds - self.last_round;
            rounds >= MIN_PROBE_ROUNDS
                && (now >= ejection.last_probe + pause || rounds >= pause.as_secs_f64() * ROUNDS_PER_SECOND)
        })
    }

    /// For when requests have somewhere else to go than this pool.
    pub fn is_worth_trying(&self, now: Moment) -> bool {
        !self.is_refusing && !self.is_asleep && now >= self.last_request + LASTING
    }

    fn reason(&self) -> String {
        let own = self.episode.map(|episode| episode.own).filter(|own| own.served >= 1.0);
        match (self.last_failure, own) {
            _ if self.is_refusing => "it refuses connections".into(),
            _ if self.is_asleep => "its engine is asleep".into(),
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
    pub fn note_request(&mut self, peers: &mut Peers, now: Moment) {
        peers.rounds += (peers.ranks.max(1) as f64).recip();
        self.last_round = peers.rounds;
        self.last_request = now;
        self.run.note_request(now);
        if let Some(ejection) = &mut self.ejection {
            ejection.last_probe = now;
            ejection.pause = (ejection.pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// A request `was_drawn` to the server by its cache, if others would not have been.
    pub fn fail(&mut self, failure: Failure, was_drawn: bool, peers: &mut Peers, now: Moment) {
        let episode = self.episode.get_or_insert(Episode::new(peers.outcomes, self.outcomes, peers.rounds));
        episode.doubtful += f64::from(was_drawn && failure.may_be_clients_own());
        peers.outcomes += Outcomes::FAILED;
        self.outcomes += Outcomes::FAILED;
        episode.add(Outcomes::FAILED, peers.outcomes);
        self.last_round = peers.rounds;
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
            self.run.note_failure(now);
        }
    }

    /// So many failures were not the server's after all.
    pub fn forgive(&mut self, failures: usize, peers: &mut Peers) {
        let outcomes = Outcomes::FAILED * failures as f64;
        peers.outcomes = peers.outcomes - outcomes;
        self.outcomes = self.outcomes - outcomes;
        self.episode.iter_mut().for_each(|episode| episode.take_back(outcomes));
        self.episode.take_if(|episode| episode.is_over(peers.outcomes));
        self.streak = self.streak.map(|(count, since)| (count.saturating_sub(failures as u32), since));
        self.streak.take_if(|(count, _)| *count == 0);
    }

    /// A request that was `sent` before the ejection says nothing of the server as it is now.
    pub fn succeed(&mut self, sent: Moment, peers: &mut Peers) {
        match &self.ejection {
            Some(ejection) if sent < ejection.since => return,
            Some(_) => self.episode = None,
            None => {}
        }
        peers.outcomes += Outcomes::SERVED;
        self.outcomes += Outcomes::SERVED;
        self.episode.iter_mut().for_each(|episode| episode.add(Outcomes::SERVED, peers.outcomes));
        self.episode.take_if(|episode| episode.is_over(peers.outcomes));
        self.streak = None;
        self.run.note_success(sent);
        self.unreached = 0;
        self.is_refusing = false;
    }

    /// Another process, or an engine that has slept, is not held to account for the past.
    pub fn start_afresh(&mut self) {
        self.episode = None;
        self.streak = None;
        self.unreached = 0;
    }

    /// Returns what has changed.
    pub fn act_on(&mut self, diagnosis: Diagnosis, now: Moment) -> [Option<ServerChange>; 2] {
        if diagnosis == Diagnosis::Eject {
            let reason = self.reason();
            let pause = self.probation.filter(|&(until, _)| now < until).map_or(FIRST_PAUSE, |(_, pause)| pause);
            let news = self.ejection.is_none().then(|| ServerChange::Ejected(reason.clone()));
            self.failing = None;
            self.ejection
                .get_or_insert(Ejection { since: now, reason: String::new(), last_probe: now, pause })
                .reason = reason;
            return [news, None];
        }
        let restored =
            self.ejection.take().inspect(|ejection| self.probation = Some((now + PROBATION, ejection.pause)));
        let failing = match diagnosis {
            Diagnosis::Sound => self.failing.take().map(|(since, _)| ServerChange::Recovered(now.since(since))),
            _ => self
                .failing
                .is_none()
                .then(|| ServerChange::Failing(self.failing.insert((now, self.reason())).1.clone())),
        };
        [restored.map(|ejection| ServerChange::Restored(now.since(ejection.since))), failing]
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
