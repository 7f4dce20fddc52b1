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
use usher_wire::{ById, Call, CallKind, Finding, Head, Heartbeat, Phase, Report, Verdict};

use crate::scheduler::{Arrival, Decision, Finish, Scheduler};

#[derive(Debug)]
pub struct Session {
    vm: u64,
    pub last_heard: Instant,
    pub heartbeat: Option<Heartbeat>,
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
    /// The request left without this sidecar's verdict.
    Followed,
    /// The request is kept until no call that is still on its way could bring it back.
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
    pub async fn collect(&self, patience: Duration) -> ById<Decision> {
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
        let (requests, mailbox) = Default::default();
        Self { vm, last_heard: now, heartbeat: None, heartbeat_seqs: [0; 2], requests, mailbox }
    }

    /// Applies all of a call but its ask, and answers for any waiting request that this session does not know.
    pub fn receive(
        &mut self,
        call: &Call,
        findings: &[(u64, Finding)],
        scheduler: &Scheduler,
        now: Instant,
    ) -> ById<Decision> {
        self.last_heard = now;
        // Before the reports, which may end their requests.
        for (id, finding) in findings {
            match finding {
                Finding::ResponseId(response_id) => scheduler.response_id(self.name(*id), response_id),
                Finding::Prefilled(end) => scheduler.prefilled(self.name(*id), Finish::from(*end), now),
                Finding::CalledTool => scheduler.called_tool(self.name(*id), now),
                _ => {}
            }
        }
        let mut unknown = Vec::new();
        for report in &call.reports {
            let head = findings.iter().find_map(|(id, finding)| match finding {
                Finding::Unread(head) if *id == report.id => Some(head),
                _ => None,
            });
            let stage = self.report(call.seq, report, head, scheduler, now);
            if stage == Some(Stage::Expected) && report.phase == Phase::Waiting {
                unknown.push((report.id, Verdict::Unknown.into()));
            }
        }
        match &call.errand {
            CallKind::Poll { received } => received.iter().for_each(|&id| self.mailbox.forget(id)),
            CallKind::Heartbeat(heartbeat) if call.seq > self.heartbeat_seqs[1] => {
                self.heartbeat = Some(*heartbeat);
                self.heartbeat_seqs = [self.heartbeat_seqs[1], call.seq];
                self.drop_older_than(self.heartbeat_seqs[0], scheduler, now);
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

    /// The VM is gone, and its requests with it.
    pub fn close(mut self, scheduler: &Scheduler, now: Instant) {
        self.drop_older_than(u64::MAX, scheduler, now);
    }

    /// Applies a report unless it is out of date, and gives the request's stage if it was not.
    fn report(
        &mut self,
        seq: u64,
        report: &Report,
        head: Option<&Head>,
        scheduler: &Scheduler,
        now: Instant,
    ) -> Option<Stage> {
        let id = self.name(report.id);
        let tracked =
            self.track(seq, report.id).filter(|tracked| tracked.seq == seq && tracked.stage != Stage::Ended)?;
        let follow = match (report.phase, tracked.stage) {
            (Phase::Unrouted(why), Stage::Expected | Stage::Asked) => Some(Some(why)),
            (Phase::Routed, Stage::Expected) => Some(None),
            _ => None,
        };
        if let Some(fallback) = follow {
            tracked.stage = Stage::Followed;
            scheduler.follow(id, report.body_bytes, head, fallback, now);
        }
        if let Some(address) = report.endpoint.as_ref().and_then(|address| address.parse().ok()) {
            scheduler.locate(id, address, now);
        }
        if let Some(us) = report.first_byte_us {
            scheduler.first_byte(id, Duration::from_micros(us), now);
        }
        if let Some(end) = report.end {
            tracked.stage = Stage::Ended;
            let mut finish = Finish::from(end);
            if report.phase == Phase::Refused {
                // Whatever the client was told, no endpoint had a part in it.
                finish.outcome = Default::default();
            }
            scheduler.end(id, finish, now);
        }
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

    fn drop_older_than(&mut self, seq: u64, scheduler: &Scheduler, now: Instant) {
        for (serial, tracked) in self.requests.extract_if(|_, tracked| tracked.seq < seq) {
            if tracked.stage != Stage::Ended {
                scheduler.end(RequestId { origin: self.vm, serial }, Finish::default(), now);
                self.mailbox.forget(serial);
            }
        }
    }

    fn name(&self, serial: u64) -> RequestId {
        RequestId { origin: self.vm, serial }
    }
}
