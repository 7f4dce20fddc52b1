//! Answers the filter's calls, however they came.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;
use usher_wire::{Answer, ById, Call, CallKind, EncodedSettings, POLL_PERIOD, Steps, Verdict};

use super::sessions::Sessions;
use crate::{
    base::{fault::Fault, offload},
    envoy::Dir,
    scheduler::{Decision, Scheduler},
};

const SWEEP_PERIOD: Duration = Duration::from_millis(500);
/// Larger settings travel only in the answer to a heartbeat, which no request waits for.
const SMALL_SETTINGS_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct Frontend {
    scheduler: Arc<Scheduler>,
    sessions: Mutex<Sessions>,
    garbled: Mutex<Fault>,
    has_called: watch::Sender<bool>,
}

/// An answer, and the settings that are to go with it.
#[derive(Debug, Default)]
pub struct Outgoing {
    pub answer: Answer,
    steps: ById<Steps>,
    settings: Option<Arc<EncodedSettings>>,
}

impl Frontend {
    pub fn new(scheduler: Arc<Scheduler>) -> Arc<Self> {
        let garbled = Mutex::new(Fault::new("reading the filter's calls", "filter"));
        Arc::new(Self { scheduler, sessions: Mutex::default(), garbled, has_called: watch::Sender::new(false) })
    }

    /// Becomes true with the first heartbeat of a filter, or its first call that cannot be read.
    pub fn has_called(&self) -> watch::Receiver<bool> {
        self.has_called.subscribe()
    }

    /// Whether no filter has called in the last few seconds, or none that could be understood.
    pub fn is_unused(&self) -> bool {
        self.sessions.lock().is_empty()
    }

    /// Whether the last call could not be read.
    pub fn is_garbled(&self) -> bool {
        self.garbled.lock().is_active()
    }

    /// Even the answer to a call that cannot be read shows this sidecar's version.
    pub(super) async fn answer(&self, frame: Bytes, clock: impl Fn() -> Instant) -> Outgoing {
        let decoded = self.garbled.lock().observe(Call::decode_in_full(&frame));
        if decoded.as_ref().is_none_or(|(call, ..)| matches!(call.errand, CallKind::Heartbeat(_))) {
            self.has_called.send_if_modified(|has_called| !std::mem::replace(has_called, true));
        }
        let Some((call, findings, body)) = decoded else { return Outgoing::default() };
        let (mut verdicts, mailbox) = {
            let (mut sessions, now) = (self.sessions.lock(), clock());
            let session = sessions.of(call.vm, now);
            (session.receive(&call, &findings, &self.scheduler, now), session.mailbox.clone())
        };
        let fits = |settings: &EncodedSettings| {
            settings.as_bytes().len() <= SMALL_SETTINGS_BYTES || matches!(call.errand, CallKind::Heartbeat(_))
        };
        let settings = Some(self.scheduler.settings()).filter(|ours| ours.version() != call.directions && fits(ours));
        match call.errand {
            CallKind::Ask(ask) => {
                let body = frame.slice_ref(body);
                if let Some(arrival) = self.scheduler.read(ask.head, body, ask.body_bytes, ask.annotate).await {
                    let (mut sessions, now) = (self.sessions.lock(), clock());
                    let verdict = sessions.of(call.vm, now).ask(call.seq, ask.id, arrival, &self.scheduler, now);
                    verdicts.push((ask.id, verdict));
                }
            }
            CallKind::Poll { .. } => verdicts.extend(mailbox.collect(POLL_PERIOD).await),
            CallKind::Heartbeat(_) | CallKind::Report => {}
        }
        let split = |(id, Decision { verdict, steps })| ((id, verdict), (id, steps));
        let (verdicts, mut steps): (_, ById<Steps>) = verdicts.into_iter().map(split).unzip();
        steps.retain(|(_, steps)| !steps.is_empty());
        Outgoing { answer: Answer { seq: call.seq, verdicts, directions: None }, steps, settings }
    }

    /// Releases the requests of VMs that are gone. Returns the generation of the filter if one of its VMs has trapped.
    pub(super) fn sweep(&self, now: Instant) -> Option<u64> {
        self.sessions.lock().sweep(&self.scheduler, now)
    }

    /// Sweeps, and has the filter loaded afresh when one of its VMs traps.
    pub async fn watch_over(self: Arc<Self>, dir: Dir) -> Infallible {
        let mut fault = Fault::new("filter VM", dir.filter.display());
        loop {
            tokio::time::sleep(SWEEP_PERIOD).await;
            match self.sweep(Instant::now()).map(|generation| dir.reload_filter(generation)) {
                None => fault.clear(),
                Some(Ok(true)) => fault.fail("it fell silent, so Envoy is loading the filter afresh"),
                Some(Ok(false)) => {}
                Some(Err(error)) => fault.fail(error),
            }
        }
    }
}

impl Outgoing {
    /// A pool's list of models may be megabytes long. Empty if the runtime is shutting down.
    pub async fn encode(self) -> Vec<u8> {
        let response_bytes = |(_, verdict): &(u64, Verdict)| match verdict {
            Verdict::Route(route) => route.reply.as_ref().map_or(0, String::len),
            _ => 0,
        };
        let bytes = self.answer.verdicts.iter().map(response_bytes).sum::<usize>()
            + self.settings.as_ref().map_or(0, |settings| settings.as_bytes().len());
        let encode = move || self.answer.encode_in_full(self.settings.as_deref(), &self.steps);
        offload::if_large(bytes, encode).await.unwrap_or_default()
    }
}
