//! What comes back from the sidecar, or fails to.

use std::time::Duration;

use usher_wire::{Answer, FrameError, Phase, Unpicked, Verdict};

use super::Worker;
use crate::{
    ContextId, Flow, Host,
    link::{Incoming, Purpose, Token},
    stream::Stream,
};

impl Worker {
    /// An HTTP call has ended, with this body or none.
    pub fn answered(&mut self, host: &mut impl Host, token: u32, frame: &[u8]) {
        match self.prefills.remove(&token) {
            Some(context) => self.prefilled(host, context, frame),
            None => self.conclude(host, Token::Http(token), Answer::decode(frame)),
        }
    }

    pub fn stream_message(&mut self, host: &mut impl Host, frame: &[u8]) {
        match Answer::decode(frame) {
            Ok(answer) => self.conclude(host, Token::Stream(answer.0.seq), Ok(answer)),
            Err(error) => {
                if let Stream::Open(stream) = self.link.stream {
                    self.link.stream = Stream::Broken(stream);
                }
                self.fail_calls_on_stream(host, error);
            }
        }
    }

    pub fn stream_closed(&mut self, host: &mut impl Host, stream: u32) {
        if self.link.stream == Stream::Open(stream) {
            self.link.stream = Stream::Broken(stream);
            self.fail_calls_on_stream(host, FrameError::Malformed);
        }
    }

    /// The stream answers in order, so if its oldest call is overdue none will come in time.
    pub(super) fn time_stream_out(&mut self, host: &mut impl Host, now_us: u64) {
        let overdue = |(_, made_us)| Duration::from_micros(now_us.abs_diff(made_us)) >= self.config.timeout();
        if self.link.on_stream().next().is_some_and(overdue) {
            self.link.stream.close(host);
            self.fail_calls_on_stream(host, FrameError::Malformed);
        }
    }

    fn fail_calls_on_stream(&mut self, host: &mut impl Host, error: FrameError) {
        for (token, _) in self.link.on_stream().collect::<Vec<_>>() {
            self.conclude(host, token, Err(error));
        }
    }

    fn conclude(&mut self, host: &mut impl Host, token: Token, answer: Incoming<'_>) {
        let Some((purpose, verdicts)) = self.link.close(token, answer, host) else { return };
        let failure = verdicts.map(|verdicts| self.follow(host, purpose, verdicts)).err();
        match (purpose, failure) {
            // Also if the answer had no verdict for the request, since nothing else would ever let the request go.
            (Purpose::Ask(context), why)
                if self.requests.get(&context).is_some_and(|request| request.asks_by(token)) =>
            {
                let why = why.unwrap_or(Unpicked::SidecarFailed);
                self.release(host, context, |worker, host| worker.fall_back(host, context, why));
            }
            // One hiccup of the sidecar must not drop its whole queue on a pool that is saturated.
            (Purpose::Poll, Some(why)) if self.link.is_bypassed() => self.release_waiters(host, why),
            (Purpose::Heartbeat, None) => {
                self.link.heard(host);
                self.link.stream.open(host, &self.config.cluster);
            }
            _ => {}
        }
        if purpose == Purpose::Poll {
            self.poll(host);
        }
        if self.link.has_finals_to_send() {
            self.clock.report_soon(host);
        }
    }

    fn follow(&mut self, host: &mut impl Host, purpose: Purpose, verdicts: Vec<(u64, Verdict)>) {
        for (id, verdict) in verdicts {
            if purpose == Purpose::Poll {
                self.outbox.verdicts_received.push(id);
            }
            if let Some(&context) = self.undecided.get(&id) {
                self.release(host, context, |worker, host| worker.obey(host, context, verdict));
            }
        }
    }

    fn obey(&mut self, host: &mut impl Host, context: ContextId, verdict: Verdict) {
        match verdict {
            Verdict::Route(route) => self.depart(host, context, Phase::Routed, *route),
            Verdict::Refuse(refusal) => self.refuse(host, context, &refusal),
            Verdict::Wait => {
                self.set_phase(host, context, Phase::Waiting);
                if !self.clock.polling {
                    self.clock.tick_within(host, Duration::from_millis(1));
                }
            }
            Verdict::Unknown if self.phase(context) == Some(Phase::Waiting) => self.ask(host, context),
            Verdict::Unknown => {}
        }
    }

    /// Takes a step for a held request from outside its own callbacks, and resumes it if the step lets it go.
    pub(super) fn release<H: Host>(&mut self, host: &mut H, context: ContextId, step: impl FnOnce(&mut Self, &mut H)) {
        if self.requests.get(&context).is_some_and(|request| request.is_held()) {
            step(self, host);
            if self.flow(context) == Flow::Continue {
                host.resume(context);
            }
        }
    }

    pub(super) fn release_waiters(&mut self, host: &mut impl Host, why: Unpicked) {
        let undecided = self.undecided.values().copied();
        let waiters: Vec<_> = undecided.filter(|&context| self.phase(context) == Some(Phase::Waiting)).collect();
        for context in waiters {
            self.release(host, context, |worker, host| worker.fall_back(host, context, why));
        }
    }
}
