//! Follows one response on its way to the client. Both front ends use this, so both read a response the same way.

use std::{ops::Range, time::Duration};

use crate::{End, Tail};

#[derive(Clone, Debug, Default)]
pub struct ResponseTracker {
    end: End,
    /// Kept only if the response is worth reading.
    tail: Option<Tail>,
}

impl ResponseTracker {
    /// To `read_usage` costs a copy of the end of each chunk.
    pub fn new(read_usage: bool) -> Self {
        Self { end: End::default(), tail: read_usage.then(Tail::default) }
    }

    /// The response's status, once it has begun.
    pub fn status(&self) -> Option<u16> {
        Some(self.end.status).filter(|&status| status > 0)
    }

    pub fn begin(&mut self, status: u16) {
        self.end.status = status;
        if status == 404 {
            self.tail = Some(Tail::default());
        }
    }

    /// Sees a chunk of `size` bytes go by, and says whether it is the first. `read` gives the part that is wanted.
    pub fn chunk<B: AsRef<[u8]>>(&mut self, size: usize, read: impl FnOnce(Range<usize>) -> B) -> bool {
        if size == 0 {
            return false;
        }
        if let Some(tail) = &mut self.tail {
            tail.push(read(size.saturating_sub(Tail::BYTES)..size).as_ref());
        }
        self.end.chunks = self.end.chunks.saturating_add(1);
        self.end.reply_bytes += size as u64;
        self.end.chunks == 1
    }

    /// The response has reached its end.
    pub fn complete(&mut self) {
        self.end.complete = true;
    }

    /// How the response ended. `flags` gives Envoy's `response.flags`, and is called only if they matter.
    pub fn end(&self, duration: Duration, flags: impl FnOnce() -> u64) -> End {
        let mut end = End { duration_us: duration.as_micros() as u64, ..self.end };
        if !end.complete || end.status >= 400 {
            end.flags = flags();
        }
        if let Some(tail) = &self.tail {
            end.usage = tail.usage();
            end.model_not_found = end.status == 404 && tail.mentions_model();
        }
        end
    }
}
