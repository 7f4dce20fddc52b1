//! The way to the sidecar: the calls in flight, and whether it is worth calling.

use std::{collections::BTreeMap, time::Duration};

use usher_wire::{
    Answer, ById, Call, CallKind, Extras, Fallback, FilterSettings, Finding, FrameError, POLL_PERIOD, Report, Steps,
    Verdict, pairing::Standby,
};

use crate::{Config, ContextId, Host, Level, stream::Stream};

/// After this many requests in a row without a verdict, requests stop waiting for one.
const FAILURES_BEFORE_BYPASS: u32 = 3;
/// An outage is over when calls have been answered for this long, so a sidecar that limps is still one line of log.
const MENDED_US: u64 = 1_000_000;

pub type Incoming = Result<(Answer, Extras), FrameError>;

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
    failures: u32,
    outage: Option<Outage>,
    pub stream: Stream,
    pub settings: FilterSettings,
    pub standby: Option<Standby>,
    /// These leave with the next call.
    pub findings: ById<Finding>,
}

#[derive(Debug)]
struct Outage {
    since_us: u64,
    requests: u64,
    /// When calls began to be answered again.
    mending_since_us: Option<u64>,
}

impl Link {
    pub fn new(vm: u64) -> Self {
        Self { vm, ..Self::default() }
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
        (kind, reports, body): (CallKind, Vec<Report>, Vec<u8>),
    ) -> Option<Token> {
        self.seq += 1;
        // A poll or a long list of models would hold up the stream, and a heartbeat shows that one can be opened.
        let suits_stream = match &kind {
            CallKind::Ask(ask) => !ask.head.lists_models(),
            CallKind::Report => true,
            CallKind::Poll { .. } | CallKind::Heartbeat(_) => false,
        };
        let frame = Call { vm: self.vm, seq: self.seq, directions: self.settings.version, reports, errand: kind }
            .encode_in_full(&std::mem::take(&mut self.findings), body);
        if suits_stream && self.stream.send(host, &frame) {
            if purpose != Purpose::Report {
                self.calls.insert(Token::Stream(self.seq), (purpose, Some(host.now_us())));
            }
            return Some(Token::Stream(self.seq));
        }
        let held = if purpose == Purpose::Poll { POLL_PERIOD } else { Duration::ZERO };
        let token = Token::Http(host.call(&config.cluster, &frame, config.timeout() + held)?);
        self.calls.insert(token, (purpose, None));
        Some(token)
    }

    /// Closes a call, and says what it was for.
    pub fn close(&mut self, token: Token) -> Option<Purpose> {
        self.calls.remove(&token).map(|(purpose, _)| purpose)
    }

    /// The unanswered calls on the stream, oldest first, and when each was made.
    pub fn on_stream(&self) -> impl Iterator<Item = (Token, u64)> {
        self.calls.range(Token::Stream(0)..).filter_map(|(&token, &(_, made_us))| Some((token, made_us?)))
    }

    /// Records how a call ended. A failed call brings nothing or an error page of Envoy's, and both count as malformed.
    pub fn read(&mut self, purpose: Purpose, answer: Incoming) -> Result<(ById<Verdict>, ById<Steps>), Fallback> {
        match answer {
            Ok((Answer { verdicts, directions, .. }, Extras { steps, standby, .. })) => {
                self.failures = 0;
                if let Some(settings) = directions {
                    (self.settings, self.standby) = (settings, standby);
                }
                Ok((verdicts, steps))
            }
            Err(error) => {
                // A failed heartbeat alone starts no bypass: Envoy may simply have started first.
                if matches!(purpose, Purpose::Ask(_) | Purpose::Poll) {
                    self.failures = self.failures.saturating_add(1);
                }
                if let Some(outage) = &mut self.outage {
                    outage.mending_since_us = None;
                }
                Err(if error == FrameError::Malformed { Fallback::SidecarFailed } else { Fallback::VersionMismatch })
            }
        }
    }

    /// Counts a request that got no verdict. The first of an outage is logged.
    pub fn missed(&mut self, host: &mut impl Host, config: &Config, why: Fallback) {
        let outage = self.outage.get_or_insert_with(|| {
            let cause = match why {
                Fallback::VersionMismatch => "is of another version than this module (run `usher init` again)",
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
        let Some(outage) = &mut self.outage else { return };
        let now = host.now_us();
        let mending = *outage.mending_since_us.get_or_insert(now);
        if now.abs_diff(mending) >= MENDED_US {
            let (seconds, requests) = (mending.saturating_sub(outage.since_us) as f64 / 1e6, outage.requests);
            let message = format!("usher: the sidecar is back after {seconds:.1} s; {requests} requests had no pick");
            host.log(Level::Info, &message);
            self.outage = None;
        }
    }
}
