//! A request that the scheduler knows of. However its stream ends, dropping this tells the scheduler.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use tokio::sync::oneshot;
use usher_picker::{Ending, RequestId};
use usher_wire::{End, Route, Tail, Verdict};

use super::args::BodyMode;
use crate::scheduler::{Arrival, Finish, Scheduler};

#[derive(Debug)]
pub struct RequestGuard {
    scheduler: Arc<Scheduler>,
    id: RequestId,
    /// How the gateway shows the response's body. Only one that is streamed says anything of the endpoint's pace.
    response_mode: BodyMode,
    sent: Instant,
    departed: bool,
    /// Kept only if the response is worth reading.
    tail: Option<Tail>,
    /// A body to give the client in place of the endpoint's.
    replacement: Option<String>,
    end: End,
}

impl RequestGuard {
    /// Tells the scheduler of a request. The verdict is there at once unless the request has to wait.
    pub fn arrive(
        scheduler: Arc<Scheduler>,
        id: RequestId,
        arrival: Arrival,
        response_mode: BodyMode,
    ) -> (Self, oneshot::Receiver<Verdict>) {
        let (now, (sender, verdict)) = (Instant::now(), oneshot::channel());
        // The state takes the sender only if the request has to wait.
        let mut sender = Some(sender);
        let deliver = |to: Option<oneshot::Sender<_>>, verdict| to.is_some_and(|to| to.send(verdict).is_ok());
        let at_once = scheduler.lock().arrive(id, arrival, now, || {
            let sender = sender.take();
            Box::new(move |verdict| _ = deliver(sender, verdict))
        });
        deliver(sender, at_once);
        let (tail, replacement, end) = Default::default();
        (Self { scheduler, id, response_mode, sent: now, departed: false, tail, replacement, end }, verdict)
    }

    pub fn depart(&mut self, route: &mut Route) {
        (self.sent, self.departed) = (Instant::now(), true);
        self.tail = route.read_usage.then(Tail::default);
        self.replacement = route.reply.take();
    }

    /// Gives the body that is to replace the endpoint's, if there is one.
    pub fn response_began(&mut self, status: u16, served: Option<SocketAddr>) -> Option<String> {
        if let Some(address) = served {
            self.scheduler.lock().locate(self.id, address, Instant::now());
        }
        self.end.status = status;
        if status == 404 {
            self.tail = Some(Tail::default());
        }
        self.replacement.take().filter(|_| status == 200)
    }

    pub fn response_chunk(&mut self, chunk: &[u8]) {
        self.end.reply_bytes += chunk.len() as u64;
        if let Some(tail) = &mut self.tail {
            tail.push(chunk);
        }
        if chunk.is_empty() || self.response_mode == BodyMode::Buffered {
            return;
        }
        self.end.chunks = self.end.chunks.saturating_add(1);
        if self.end.chunks == 1 {
            self.scheduler.lock().first_byte(self.id, self.sent.elapsed(), Instant::now());
        }
    }

    pub fn complete(mut self) {
        self.end.complete = true;
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        self.end.duration_us = self.sent.elapsed().as_micros() as u64;
        if let Some(tail) = &self.tail {
            self.end.usage = tail.usage();
            self.end.model_not_found = self.end.status == 404 && tail.mentions_model();
        }
        // A gateway that hides responses closes the stream early. To call that abandoned would forget every prefix.
        self.end.complete |= self.departed && self.response_mode == BodyMode::None;
        let mut finish = Finish::from(self.end);
        if self.end.complete && finish.status.is_none() {
            finish.outcome.ending = Ending::Served;
        }
        finish.outcome.duration.take_if(|_| self.response_mode == BodyMode::None);
        self.scheduler.lock().end(self.id, finish, Instant::now());
    }
}
