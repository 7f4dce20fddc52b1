//! A request that the scheduler knows of. However its stream ends, dropping this tells the scheduler.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use tokio::sync::oneshot;
use usher_picker::{Ending, RequestId};
use usher_wire::{End, ResponseTracker, Route, Steps, Usage};

use super::args::BodyMode;
use crate::scheduler::{Arrival, Decision, Finish, Scheduler};

#[derive(Debug)]
pub struct RequestGuard {
    scheduler: Arc<Scheduler>,
    id: RequestId,
    /// How the gateway shows the response's body. Only a streamed body says anything of the endpoint's pace.
    response_mode: BodyMode,
    sent: Instant,
    departed: bool,
    /// A body to give the client in place of the endpoint's.
    replacement: Option<String>,
    response: ResponseTracker,
    reports_id: bool,
    ended: Option<End>,
}

impl RequestGuard {
    /// Tells the scheduler of a request. The verdict is there at once unless the request has to wait.
    pub fn arrive(
        scheduler: Arc<Scheduler>,
        id: RequestId,
        arrival: Arrival,
        response_mode: BodyMode,
    ) -> (Self, oneshot::Receiver<Decision>) {
        let (now, (sender, verdict)) = (Instant::now(), oneshot::channel());
        // The scheduler takes the sender only if the request has to wait.
        let mut sender = Some(sender);
        let deliver = |to: Option<oneshot::Sender<_>>, verdict| to.is_some_and(|to| to.send(verdict).is_ok());
        let at_once = scheduler.arrive(id, arrival, now, || {
            let sender = sender.take();
            Box::new(move |verdict| _ = deliver(sender, verdict))
        });
        deliver(sender, at_once);
        let (replacement, response) = Default::default();
        (
            Self {
                scheduler,
                id,
                response_mode,
                sent: now,
                departed: false,
                replacement,
                response,
                reports_id: false,
                ended: None,
            },
            verdict,
        )
    }

    pub fn depart(&mut self, route: &mut Route, steps: &Steps) {
        self.reports_id = steps.reports_id;
        (self.sent, self.departed) = (Instant::now(), true);
        self.response = ResponseTracker::new(route.read_usage);
        self.replacement = route.reply.take();
    }

    /// Gives the body that is to replace the endpoint's, if there is one.
    pub fn response_began(&mut self, status: u16, served: Option<SocketAddr>) -> Option<String> {
        if let Some(address) = served {
            self.scheduler.locate(self.id, address, Instant::now());
        }
        self.response.begin(status);
        self.replacement.take().filter(|_| status == 200)
    }

    pub fn response_chunk(&mut self, chunk: &[u8]) {
        let is_first = self.response.chunk(chunk.len(), |range| &chunk[range]);
        if let Some(response_id) = self.reports_id.then(|| self.response.response_id()).flatten() {
            self.scheduler.response_id(self.id, response_id);
            self.reports_id = false;
        }
        if is_first && self.response_mode != BodyMode::Buffered {
            self.scheduler.first_byte(self.id, self.sent.elapsed(), Instant::now());
        }
    }

    pub fn complete(mut self) -> Usage {
        self.response.complete();
        self.end().usage
    }

    fn end(&mut self) -> End {
        *self.ended.get_or_insert_with(|| self.response.end(self.sent.elapsed(), || 0))
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        let mut end = self.end();
        // A gateway that hides responses closes the stream early. To call that abandoned would forget every prefix.
        end.complete |= self.departed && self.response_mode == BodyMode::None;
        let mut finish = Finish::from(end);
        if end.complete && finish.status.is_none() {
            finish.outcome.ending = Ending::Served;
        }
        finish.outcome.duration.take_if(|_| self.response_mode == BodyMode::None);
        if self.response.calls_tool() {
            self.scheduler.called_tool(self.id, Instant::now());
        }
        self.scheduler.end(self.id, finish, Instant::now());
    }
}
