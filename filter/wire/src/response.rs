//! Follows one response on its way to the client. Both front ends use this, so both read a response the same way.

use std::{ops::Range, time::Duration};

use crate::{
    End, Tail, Usage, errors,
    events::{Ending, Events},
    opening::Opening,
};

const SWITCHING_PROTOCOLS: u16 = 101;

#[derive(Clone, Debug, Default)]
pub struct ResponseTracker {
    end: End,
    body: Body,
    /// Kept only if the response should carry token counts, or may say that its model does not exist.
    tail: Option<Tail>,
    /// Kept only if the response should carry token counts.
    opening: Option<Opening>,
}

#[derive(Clone, Debug, Default)]
enum Body {
    #[default]
    NotBegun,
    Events(Events),
    /// Anything else that is not an error. It is output from its first byte.
    Output,
    Error,
}

impl ResponseTracker {
    /// To `read_usage` costs a copy of the end of each chunk.
    pub fn new(read_usage: bool) -> Self {
        Self { tail: read_usage.then(Tail::default), opening: read_usage.then(Opening::default), ..Self::default() }
    }

    pub fn has_begun(&self) -> bool {
        self.end.status > 0
    }

    pub fn begin(&mut self, status: u16) {
        self.end.status = status;
        if status >= 400 {
            (self.body, self.tail) = (Body::Error, (status == 404).then(Tail::default));
            self.opening = None;
        } else if status == SWITCHING_PROTOCOLS {
            (self.body, self.tail) = (Body::Output, Some(Tail::default()));
        }
    }

    /// The id that the response gives itself, once that has come.
    pub fn response_id(&self) -> Option<&str> {
        self.opening.as_ref()?.id()
    }

    /// Sees a chunk of `size` bytes go by, and says whether it brings the first token. `read` gives a part of it.
    pub fn chunk<B: AsRef<[u8]>>(&mut self, size: usize, mut read: impl FnMut(Range<usize>) -> B) -> bool {
        if size == 0 {
            return false;
        }
        self.end.chunks = self.end.chunks.saturating_add(1);
        self.end.reply_bytes += size as u64;
        let had_output = self.has_output();
        // Each read is a call to Envoy and a copy, so bytes that are in hand are not read again.
        let mut whole = None;
        if matches!(self.body, Body::NotBegun) {
            let start = read(0..size.min(Tail::BYTES));
            self.recognise(start.as_ref());
            self.opening.iter_mut().for_each(|opening| opening.push(start.as_ref()));
            whole = (size <= Tail::BYTES).then_some(start);
        } else if let Some(opening) = self.opening.as_mut().filter(|opening| opening.room() > 0 && !had_output) {
            opening.push(whole.insert(read(0..size)).as_ref());
        }
        if let Body::Events(events) = &mut self.body {
            events.push(whole.get_or_insert_with(|| read(0..size)).as_ref());
        }
        if let Some(tail) = &mut self.tail {
            tail.push(whole.unwrap_or_else(|| read(size.saturating_sub(Tail::BYTES)..size)).as_ref());
        }
        self.has_output() && !had_output
    }

    /// Whether a stream has carried a whole error event.
    pub fn has_failed(&self) -> bool {
        matches!(&self.body, Body::Events(events) if events.has_failed())
    }

    /// Whether the response ends in the call of a tool, as far as its events and its last bytes show.
    pub fn calls_tool(&self) -> bool {
        matches!(&self.body, Body::Events(events) if events.calls_tool())
            || self.tail.as_ref().is_some_and(Tail::calls_tool)
    }

    /// The server has ended the response.
    pub fn complete(&mut self) {
        self.end.complete = true;
    }

    /// How the response ended. `flags` gives Envoy's `response.flags`, and is called only if they matter.
    pub fn end(&mut self, duration: Duration, flags: impl FnOnce() -> u64) -> End {
        let mut end = End { duration_us: duration.as_micros() as u64, ..self.end };
        let ending = if let Body::Events(events) = &mut self.body { events.ending(end.complete) } else { None };
        if let Body::Events(events) = &self.body {
            // A busy server sends several events in one chunk.
            end.chunks = end.chunks.max(events.outputs());
        }
        match ending {
            Some(Ending::Failed(status)) => end.status = status,
            // A client may leave as soon as it has the last event.
            Some(Ending::Whole) => end.complete = true,
            None if !end.complete || end.status >= 400 => end.flags = flags(),
            None => {}
        }
        if let Some(tail) = &self.tail {
            end.usage = tail.usage();
            end.complete |= end.status == SWITCHING_PROTOCOLS && tail.closes_websocket();
            end.model_not_found = end.status == 404 && tail.mentions_model();
        }
        if let (None, Some(opening)) = (end.usage.prompt_tokens, &self.opening) {
            end.usage = Usage { output_tokens: end.usage.output_tokens, ..opening.usage() };
        }
        if let Body::Events(events) = &self.body {
            // A count from the start of a stream that was cut short is out of date.
            end.usage.output_tokens.take_if(|tokens| !end.complete && *tokens < events.outputs());
        }
        end
    }

    fn recognise(&mut self, start: &[u8]) {
        self.body = if Events::may_begin(start) {
            Body::Events(Events::default())
        } else if errors::is_error(start) {
            self.end.status = errors::status(start);
            Body::Error
        } else {
            Body::Output
        };
    }

    fn has_output(&self) -> bool {
        match &self.body {
            Body::Events(events) => events.has_output(),
            Body::Output => true,
            Body::NotBegun | Body::Error => false,
        }
    }
}
