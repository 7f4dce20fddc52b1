//! Answers the filter's calls, however they came.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;
use usher_api::Refusal;
use usher_scheduler::{Decision, Incoming};
use usher_wire::{Answer, Ask, Call, CallKind, EncodedSettings, POLL_PERIOD};

use super::sessions::Sessions;
use crate::{
    base::{fault::Fault, offload},
    envoy::{Dir, filter_config},
    scheduler::Scheduler,
};

const SWEEP_PERIOD: Duration = Duration::from_millis(500);
/// Larger settings travel only in the answer to a heartbeat, which no request waits for.
const SMALL_SETTINGS_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct Frontend {
    pub(super) scheduler: Arc<Scheduler>,
    settings: watch::Receiver<Option<Arc<EncodedSettings>>>,
    sessions: Mutex<Sessions>,
    garbled: Mutex<Fault>,
    has_called: watch::Sender<bool>,
}

/// An answer, and the settings that are to go with it.
#[derive(Debug, Default)]
pub struct Outgoing {
    seq: u64,
    pub decisions: Vec<(u64, Decision)>,
    barred: Vec<(Option<String>, Refusal)>,
    /// Whether the filter waits for no answer.
    pub is_unwanted: bool,
    settings: Option<Arc<EncodedSettings>>,
}

impl Frontend {
    pub fn new(scheduler: Arc<Scheduler>) -> Arc<Self> {
        let garbled = Mutex::new(Fault::new("reading the filter's calls", "filter"));
        Arc::new(Self {
            settings: scheduler.settings(),
            scheduler,
            sessions: Mutex::default(),
            garbled,
            has_called: watch::Sender::new(false),
        })
    }

    /// Becomes true with the first heartbeat of a filter, or its first call that cannot be read.
    pub fn has_called(&self) -> watch::Receiver<bool> {
        self.has_called.subscribe()
    }

    /// Whether no filter has called in the last few seconds, or none that could be understood.
    pub fn is_unused(&self) -> bool {
        self.sessions.lock().are_silent()
    }

    /// Whether the last call could not be read.
    pub fn is_garbled(&self) -> bool {
        self.garbled.lock().is_active()
    }

    /// Even the answer to a call that cannot be read shows this sidecar's version.
    pub(super) async fn answer(&self, frame: Bytes, clock: impl Fn() -> Instant) -> Outgoing {
        let decoded = self.garbled.lock().observe(Call::decode(&frame));
        if decoded.as_ref().is_none_or(|(call, ..)| matches!(call.kind, CallKind::Heartbeat(_))) {
            self.has_called.send_if_modified(|has_called| !std::mem::replace(has_called, true));
        }
        let Some((call, body)) = decoded else { return Outgoing::default() };
        let (mut decisions, mailbox) = {
            let mut sessions = self.sessions.lock();
            let now = clock();
            let session = sessions.of(call.vm, now);
            (session.receive(&call, &self.scheduler, now), session.mailbox.clone())
        };
        let fits = |settings: &EncodedSettings| {
            settings.as_bytes().len() <= SMALL_SETTINGS_BYTES || matches!(call.kind, CallKind::Heartbeat(_))
        };
        let settings = self
            .settings
            .borrow()
            .as_ref()
            .filter(|ours| ours.version() != call.settings_version && fits(ours))
            .cloned();
        let is_unwanted = !call.is_answered();
        let mut barred = Vec::new();
        match call.kind {
            CallKind::Ask(Ask { id, head, body_bytes, omissions, annotate }) => {
                let incoming = Incoming {
                    head,
                    body: frame.slice_ref(body),
                    omissions,
                    body_bytes,
                    annotate,
                    hides_response: false,
                };
                if let Some(arrival) = self.scheduler.read(incoming).await {
                    let mut sessions = self.sessions.lock();
                    let now = clock();
                    decisions.push((id, sessions.of(call.vm, now).ask(call.seq, id, arrival, &self.scheduler, now)));
                }
            }
            CallKind::Poll { .. } => decisions.extend(mailbox.collect(POLL_PERIOD).await),
            CallKind::Heartbeat(_) => barred = self.scheduler.update(|state| state.budgets().barred(clock())),
            CallKind::Report => {}
        }
        Outgoing { seq: call.seq, decisions, barred, is_unwanted, settings }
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
            match self.sweep(Instant::now()).map(|generation| filter_config::reload(&dir, generation)) {
                None => fault.clear(),
                Some(Ok(true)) => fault.fail("it fell silent, so Envoy is loading the filter afresh"),
                Some(Ok(false)) => {}
                Some(Err(error)) => fault.fail(error),
            }
        }
    }
}

impl Outgoing {
    /// An inflated body or a pool's list of models may be megabytes long. Empty if the runtime is shutting down.
    pub async fn encode(self) -> Vec<u8> {
        let bytes = self.decisions.iter().map(|(_, decision)| decision.bytes()).sum::<usize>()
            + self.settings.as_ref().map_or(0, |settings| settings.as_bytes().len());
        let encode = move || {
            let verdicts = self.decisions.into_iter().map(|(id, decision)| (id, decision.into_verdict())).collect();
            Answer { seq: self.seq, verdicts, barred: self.barred }.encode(self.settings.as_deref())
        };
        offload::if_large(bytes, encode).await.unwrap_or_default()
    }
}
