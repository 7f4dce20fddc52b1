//! A request that the scheduler knows of. However its stream ends, dropping this tells the scheduler.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use tokio::sync::oneshot;
use usher_api::{
    request::Plan,
    response::{End, Tracker, Usage},
    stored::ResponseKey,
};
use usher_picker::RequestId;
use usher_scheduler::{Arrival, Decision};
use usher_wire::{Phase, Report, Route};

use super::args::BodyMode;
use crate::scheduler::Scheduler;

#[derive(Debug)]
pub struct RequestGuard {
    scheduler: Arc<Scheduler>,
    id: RequestId,
    /// How the gateway shows the response's body. Only a streamed body says anything of the endpoint's pace.
    response_mode: BodyMode,
    sent: Instant,
    /// A body to give the client in place of the endpoint's.
    replacement: Option<String>,
    response: Tracker,
    report: Report,
}

impl RequestGuard {
    /// Tells the scheduler of a request. The verdict is there at once unless the request has to wait.
    pub fn arrive(
        scheduler: Arc<Scheduler>,
        id: RequestId,
        arrival: Arrival,
        response_mode: BodyMode,
    ) -> (Self, oneshot::Receiver<Decision>) {
        let now = Instant::now();
        let (sender, verdict) = oneshot::channel();
        // The scheduler takes the sender only if the request has to wait.
        let mut sender = Some(sender);
        let deliver = |to: Option<oneshot::Sender<_>>, verdict| to.is_some_and(|to| to.send(verdict).is_ok());
        let at_once = scheduler.arrive(id, arrival, now, || {
            let sender = sender.take();
            Box::new(move |verdict| _ = deliver(sender, verdict))
        });
        deliver(sender, at_once);
        let report = Report { phase: Phase::Waiting, ..Report::default() };
        let guard =
            Self { scheduler, id, response_mode, sent: now, replacement: None, response: Tracker::default(), report };
        (guard, verdict)
    }

    pub fn depart(&mut self, route: &mut Route) {
        self.sent = Instant::now();
        self.report.phase = Phase::Routed;
        self.report.account = Some(route.account.clone());
        self.response = Tracker::new(route.reading);
        self.replacement = route.reply.take();
    }

    /// All the fields of a body that went on unread have been seen.
    pub fn settle(&mut self, plan: &Plan) {
        self.report.account = Some(plan.account());
        if !self.response.has_begun() {
            self.response = Tracker::new(plan.reading());
        }
    }

    /// The rest of the body has shown that the request must not reach its endpoint.
    pub fn refuse(mut self, status: u16) {
        self.report.phase = Phase::Refused;
        self.response.begin(status);
    }

    /// Gives the body that is to replace the endpoint's, if there is one.
    pub fn response_began(&mut self, status: u16, served: Option<SocketAddr>) -> Option<String> {
        self.report.endpoint = served.map(|address| address.to_string());
        if served.is_some() {
            self.tell();
        }
        self.response.begin(status);
        self.replacement.take().filter(|_| status == 200)
    }

    pub fn may_edit_response(&self) -> bool {
        self.response.may_edit()
    }

    /// Gives what the client is to get in the chunk's place, if that differs.
    pub fn response_chunk(&mut self, bytes: &[u8], is_last: bool) -> Option<Vec<u8>> {
        let chunk = self.response.chunk(bytes.len(), is_last, || bytes);
        let is_first = chunk.has_first_token && self.response_mode != BodyMode::Buffered;
        if is_first {
            self.report.first_byte_us = Some(self.sent.elapsed().as_micros() as u64);
        }
        let tenant = self.report.account.as_ref().and_then(|account| account.tenant.as_deref());
        let stored_as = self.response.take_id().map(|id| ResponseKey::of(&id, tenant));
        self.report.stored_as = stored_as.or(self.report.stored_as);
        if is_first || stored_as.is_some() {
            self.tell();
        }
        chunk.edited
    }

    pub fn complete(mut self) -> Usage {
        self.response.complete();
        let end = self.end();
        self.report.account.as_ref().map_or(end.usage, |account| account.usage(&end, None))
    }

    fn end(&mut self) -> End {
        if let Some(end) = self.report.end {
            return end;
        }
        let model = self.report.account.as_mut().and_then(|account| account.name_model(self.response.model()));
        let mut end = self.response.end(model, self.sent.elapsed(), || 0);
        if self.response_mode == BodyMode::None && self.report.phase == Phase::Routed {
            // A gateway that hides responses closes the stream early. To call that abandoned would forget every prefix.
            end = End { complete: true, has_output: end.status < 400, duration: Default::default(), ..end };
        }
        *self.report.end.insert(end)
    }

    fn tell(&self) {
        self.scheduler.report(self.id, &self.report, Instant::now());
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        self.end();
        self.tell();
    }
}
