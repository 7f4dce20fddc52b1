//! What the sidecar knows of one filter VM. It turns calls that may be lost, repeated or reordered into each request's
//! events, once and in order.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use usher_picker::RequestId;
use usher_scheduler::{Arrival, Decision};
use usher_wire::{Call, CallKind, Heartbeat, Phase, Report, Verdict};

use crate::scheduler::Scheduler;

#[derive(Debug)]
pub struct Session {
    vm: u64,
    pub last_heard: Instant,
    pub heartbeat: Option<Heartbeat>,
    pub is_silent: bool,
    /// The sequence numbers of the last heartbeat but one, and of the last. A request that neither lists has ended.
    /// One heartbeat is not enough, since it may overtake the report that says how the request ended.
    heartbeat_seqs: [u64; 2],
    requests: HashMap<u64, Tracked>,
    pub mailbox: Arc<Mailbox>,
}

#[derive(Clone, Copy, Debug)]
struct Tracked {
    /// The sequence number of the newest call that spoke of the request.
    seq: u64,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// The request's ask has not arrived.
    Expected,
    Asked,
    /// The request has left, and was not asked about.
    Followed,
    /// The request is kept for as long as its final report may come again.
    Ended,
}

/// Verdicts on requests that had to wait, until the VM says that it has them.
#[derive(Debug, Default)]
pub struct Mailbox {
    verdicts: Mutex<BTreeMap<u64, Decision>>,
    delivered: Notify,
}

impl Mailbox {
    /// All the verdicts, as soon as there are any or `patience` runs out.
    pub async fn collect(&self, patience: Duration) -> Vec<(u64, Decision)> {
        let delivered = self.delivered.notified();
        if self.verdicts.lock().is_empty() {
            let _ = tokio::time::timeout(patience, delivered).await;
        }
        self.verdicts.lock().iter().map(|(&id, verdict)| (id, verdict.clone())).collect()
    }

    fn forget(&self, id: u64) {
        self.verdicts.lock().remove(&id);
    }
}

impl Session {
    pub fn new(vm: u64, now: Instant) -> Self {
        Self {
            vm,
            last_heard: now,
            heartbeat: None,
            is_silent: false,
            heartbeat_seqs: [0; 2],
            requests: HashMap::default(),
            mailbox: Arc::default(),
        }
    }

    /// Applies all of a call but its ask, and answers for any waiting request that this session does not know.
    pub fn receive(&mut self, call: &Call, scheduler: &Scheduler, now: Instant) -> Vec<(u64, Decision)> {
        self.last_heard = now;
        self.is_silent = false;
        let mut unknown = Vec::new();
        for report in &call.reports {
            let stage = self.report(call.seq, report, scheduler, now);
            if stage == Some(Stage::Expected) && report.phase == Phase::Waiting {
                unknown.push((report.id, Verdict::Unknown.into()));
            }
        }
        match &call.kind {
            CallKind::Poll { received } => received.iter().for_each(|&id| self.mailbox.forget(id)),
            CallKind::Heartbeat(heartbeat) if call.seq > self.heartbeat_seqs[1] => {
                self.heartbeat = Some(*heartbeat);
                self.heartbeat_seqs = [self.heartbeat_seqs[1], call.seq];
                let oldest = self.heartbeat_seqs[0];
                self.forget_if(|tracked| tracked.seq < oldest, scheduler, now);
            }
            _ => {}
        }
        unknown
    }

    /// If the request is known already, its verdict is on its way or no longer wanted.
    pub fn ask(&mut self, seq: u64, id: u64, arrival: Arrival, scheduler: &Scheduler, now: Instant) -> Decision {
        match self.track(seq, id) {
            Some(tracked) if tracked.stage == Stage::Expected => tracked.stage = Stage::Asked,
            _ => return Verdict::Wait.into(),
        }
        scheduler.arrive(self.name(id), arrival, now, || {
            let mailbox = self.mailbox.clone();
            Box::new(move |verdict| {
                mailbox.verdicts.lock().insert(id, verdict);
                mailbox.delivered.notify_waiters();
            })
        })
    }

    /// The VM is gone, and its open requests with it. If it was only frozen, it will tell of them again.
    pub fn fall_silent(&mut self, scheduler: &Scheduler, now: Instant) {
        self.is_silent = true;
        self.forget_if(|tracked| tracked.stage != Stage::Ended, scheduler, now);
    }

    /// Applies a report unless it is out of date, and gives the request's stage if it was not.
    fn report(&mut self, seq: u64, report: &Report, scheduler: &Scheduler, now: Instant) -> Option<Stage> {
        let id = self.name(report.id);
        let tracked =
            self.track(seq, report.id).filter(|tracked| tracked.seq == seq && tracked.stage != Stage::Ended)?;
        match report.phase {
            _ if report.end.is_some() => tracked.stage = Stage::Ended,
            Phase::Routed | Phase::Unrouted(_) if tracked.stage == Stage::Expected => tracked.stage = Stage::Followed,
            _ => {}
        }
        scheduler.report(id, report, now);
        let stage = tracked.stage;
        if !matches!(report.phase, Phase::Asking | Phase::Waiting) {
            self.mailbox.forget(report.id);
        }
        Some(stage)
    }

    /// The record of a request that call `seq` speaks of, unless heartbeats since then have shown that it is over.
    fn track(&mut self, seq: u64, id: u64) -> Option<&mut Tracked> {
        if seq < self.heartbeat_seqs[0] && !self.requests.contains_key(&id) {
            return None;
        }
        let tracked = self.requests.entry(id).or_insert(Tracked { seq, stage: Stage::Expected });
        tracked.seq = tracked.seq.max(seq);
        Some(tracked)
    }

    fn forget_if(&mut self, is_over: impl Fn(&Tracked) -> bool, scheduler: &Scheduler, now: Instant) {
        for (serial, tracked) in self.requests.extract_if(|_, tracked| is_over(tracked)) {
            if tracked.stage != Stage::Ended {
                scheduler.forget(RequestId { origin: self.vm, serial }, now);
                self.mailbox.forget(serial);
            }
        }
    }

    fn name(&self, serial: u64) -> RequestId {
        RequestId { origin: self.vm, serial }
    }
}
