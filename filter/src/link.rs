//! The way to the sidecar: the calls in flight, and whether it is worth calling.

use std::{collections::BTreeMap, time::Duration};

use usher_api::{Refusal, request::Compression};
use usher_wire::{Answer, Call, CallKind, FrameError, POLL_PERIOD, Report, Settings, Unpicked, Verdict};

use crate::{Config, ContextId, Host, Level, finals::Finals, stream::Stream};

/// After this many requests in a row without a verdict, requests stop waiting for one.
const FAILURES_BEFORE_BYPASS: u32 = 3;
/// An outage is over when calls have been answered for this long, so a sidecar that limps is still one line of log.
const MENDED_US: u64 = 1_000_000;

/// An answer, with the bytes of any settings.
pub type Incoming<'a> = Result<(Answer, &'a [u8]), FrameError>;
type Verdicts = Vec<(u64, Verdict)>;

/// Why a call was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Ask(ContextId),
    Poll,
    Heartbeat,
    Report,
}

/// Names a call that is in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Token {
    /// An HTTP call of its own, by Envoy's number.
    Http(u32),
    /// A message on the [`Stream`], by its sequence number.
    Stream(u64),
}

#[derive(Debug, Default)]
pub struct Link {
    pub vm: u64,
    seq: u64,
    /// Each call's purpose, and the time when the call was made unless Envoy times it out.
    calls: BTreeMap<Token, (Purpose, Option<u64>)>,
    /// How many calls for verdicts have failed in a row, and whether the last call of any kind did.
    failures: u32,
    is_failing: bool,
    outage: Option<Outage>,
    pub stream: Stream,
    pub settings: Settings,
    settings_version: u64,
    pub finals: Finals<Token>,
    /// The tenants that the sidecar last said were at a limit, and when it did.
    barred: (Vec<(Option<String>, Refusal)>, u64),
}

#[derive(Debug)]
struct Outage {
    since_us: u64,
    requests: u64,
    /// When calls began to be answered again.
    mending_since_us: Option<u64>,
}

impl Link {
    pub fn new(config: &Config) -> Self {
        let mut link = Self::default();
        link.take_settings(&hex::decode(&config.settings).unwrap_or_default());
        if config.needs_key && !link.settings.rules.classifier.needs_key {
            link.settings.rules.classifier.needs_key = true;
            link.settings_version = 0;
        }
        link
    }

    /// While the sidecar does not answer, they get no call of their own.
    pub fn has_finals_to_send(&self) -> bool {
        !self.is_failing && self.finals.unsent().next().is_some()
    }

    /// Whether the sidecar can do without the long strings of a body. That is not known until it has sent its settings.
    pub fn abridges(&self) -> bool {
        self.settings_version != 0 && !self.settings.needs_text
    }

    pub fn is_bypassed(&self) -> bool {
        self.failures >= FAILURES_BEFORE_BYPASS
    }

    pub fn awaits(&self, purpose: Purpose) -> bool {
        self.calls.values().any(|&(open, _)| open == purpose)
    }

    /// Makes a call, and returns its token if Envoy took it.
    pub fn call(
        &mut self,
        host: &mut impl Host,
        config: &Config,
        purpose: Purpose,
        (kind, mut reports, body): (CallKind, Vec<Report>, Vec<u8>),
    ) -> Option<Token> {
        self.seq += 1;
        // A poll, a long list of models or a body to inflate would hold up the stream, and a heartbeat shows that one
        // can be opened.
        let suits_stream = match &kind {
            CallKind::Ask(ask) => ask.head.listing().is_none() && Compression::of(&body).is_none(),
            CallKind::Report => true,
            CallKind::Poll { .. } | CallKind::Heartbeat(_) => false,
        };
        reports.extend(self.finals.unsent().cloned());
        let call = Call { vm: self.vm, seq: self.seq, settings_version: self.settings_version, reports, kind };
        let frame = call.encode(body);
        let (token, made_us) = if suits_stream && self.stream.send(host, &frame) {
            (Token::Stream(self.seq), Some(host.now_us()))
        } else {
            let held = if purpose == Purpose::Poll { POLL_PERIOD } else { Duration::ZERO };
            (Token::Http(host.call(&config.cluster, &frame, config.timeout() + held)?), None)
        };
        if call.is_answered() {
            self.calls.insert(token, (purpose, made_us));
            self.finals.sent(token);
        }
        Some(token)
    }

    /// The answer to this call is no longer wanted, or will never be shown.
    pub fn abandon(&mut self, token: Token) {
        self.calls.remove(&token);
        self.finals.failed(token);
    }

    /// The unanswered calls on the stream, oldest first, and when each was made.
    pub fn on_stream(&self) -> impl Iterator<Item = (Token, u64)> {
        self.calls.range(Token::Stream(0)..).filter_map(|(&token, &(_, made_us))| Some((token, made_us?)))
    }

    /// Closes a call, and says what it was for and what it brought. A failed call brings nothing or an error page of
    /// Envoy's, and both count as malformed.
    pub fn close(
        &mut self,
        token: Token,
        answer: Incoming<'_>,
        host: &impl Host,
    ) -> Option<(Purpose, Result<Verdicts, Unpicked>)> {
        let (purpose, _) = self.calls.remove(&token)?;
        self.is_failing = answer.is_err();
        let verdicts = match answer {
            Ok((Answer { verdicts, barred, .. }, settings)) => {
                if purpose == Purpose::Heartbeat {
                    self.barred = (barred, host.now_us());
                }
                self.failures = 0;
                self.finals.acknowledged(token);
                self.take_settings(settings);
                Ok(verdicts)
            }
            Err(error) => {
                self.finals.failed(token);
                // A failed heartbeat alone starts no bypass: Envoy may simply have started first.
                if matches!(purpose, Purpose::Ask(_) | Purpose::Poll) {
                    self.failures = self.failures.saturating_add(1);
                }
                if let Some(outage) = &mut self.outage {
                    outage.mending_since_us = None;
                }
                Err(if error == FrameError::Malformed { Unpicked::SidecarFailed } else { Unpicked::VersionMismatch })
            }
        };
        Some((purpose, verdicts))
    }

    /// The refusal for a request that the sidecar will not judge, if its tenant is known to be at a limit.
    pub fn bar(&self, tenant: Option<&str>, now_us: u64) -> Option<Refusal> {
        let (barred, said_us) = &self.barred;
        let (_, refusal) = barred.iter().find(|(name, _)| name.as_deref() == tenant)?;
        let passed_s = u32::try_from(now_us.abs_diff(*said_us) / 1_000_000).ok()?;
        let left_s = refusal.retry_after_s?.checked_sub(passed_s)?;
        Some(Refusal { retry_after_s: Some(left_s.max(1)), ..refusal.clone() })
    }

    fn take_settings(&mut self, bytes: &[u8]) {
        if let Ok(decoded) = Settings::decode(bytes) {
            (self.settings_version, self.settings) = decoded;
        }
    }

    /// Counts a request that got no verdict. The first of an outage is logged.
    pub fn missed(&mut self, host: &mut impl Host, config: &Config, why: Unpicked) {
        let outage = self.outage.get_or_insert_with(|| {
            let cause = match why {
                Unpicked::VersionMismatch => "is of another version than this module (run `usher init` again)",
                _ => "does not answer",
            };
            let effect = if config.fail_closed { "get 503" } else { "go on without a pick" };
            let cluster = &config.cluster;
            host.log(Level::Warn, &format!("usher: the sidecar (cluster {cluster}) {cause}; requests {effect}"));
            Outage { since_us: host.now_us(), requests: 0, mending_since_us: None }
        });
        outage.requests += 1;
        outage.mending_since_us = None;
    }

    /// Notes an answered heartbeat, and logs the end of an outage.
    pub fn heard(&mut self, host: &mut impl Host) {
        if let lost @ 1.. = std::mem::take(&mut self.finals.lost) {
            host.log(Level::Warn, &format!("usher: the sidecar was away too long; {lost} requests go uncounted"));
        }
        let Some(outage) = &mut self.outage else { return };
        let now = host.now_us();
        let mending = *outage.mending_since_us.get_or_insert(now);
        if now.abs_diff(mending) >= MENDED_US {
            let seconds = mending.saturating_sub(outage.since_us) as f64 / 1e6;
            let requests = outage.requests;
            let message = format!("usher: the sidecar is back after {seconds:.1} s; {requests} requests had no pick");
            host.log(Level::Info, &message);
            self.outage = None;
        }
    }
}
