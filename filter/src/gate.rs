//! Lets Envoy retry a stream that fails before any output.
//!
//! Envoy decides on a retry when it sees a response's headers, and a model server sends its 200 before it has begun. As an
//! upstream filter, this holds those headers until the first token, and gives them the status of an error that comes first.

use std::time::Duration;

use usher_api::response::Tracker;

use crate::{ContextId, Flow, Host};

/// A stream that says this much without any output is let through.
const MAX_HELD_BYTES: usize = 256 << 10;

/// For one attempt.
#[derive(Debug, Default)]
pub struct Gate {
    /// While the gate is shut: the response so far, and its size.
    held: Option<(Tracker, usize)>,
}

impl Gate {
    pub fn response_headers(&mut self, host: &mut impl Host, context: ContextId, end_of_stream: bool) -> Flow {
        if end_of_stream || !is_event_stream(host, context) {
            return Flow::Continue;
        }
        self.held.insert(Default::default()).0.begin(200);
        Flow::Hold
    }

    /// `size` is that of all the body so far.
    pub fn response_body(
        &mut self,
        host: &mut impl Host,
        context: ContextId,
        size: usize,
        end_of_stream: bool,
    ) -> Flow {
        let Some((mut response, seen)) = self.held.take() else { return Flow::Continue };
        let read = || host.response_chunk(context, seen..size);
        if response.chunk(size.saturating_sub(seen), end_of_stream, read).has_first_token || size > MAX_HELD_BYTES {
            return Flow::Continue;
        }
        if !end_of_stream && !response.has_failed() {
            self.held = Some((response, size));
            return Flow::Hold;
        }
        response.complete();
        if let status @ 500.. = response.end(None, Duration::ZERO, || 0).status {
            host.set_response_header(context, ":status", Some(&status.to_string()));
        }
        Flow::Continue
    }
}

pub fn is_event_stream(host: &mut impl Host, context: ContextId) -> bool {
    has_type(host, context, "text/event-stream")
}

/// Whether the response is a 200 of this media type.
pub fn has_type(host: &mut impl Host, context: ContextId, media_type: &str) -> bool {
    host.status(context) == 200
        && host.response_header(context, "content-type").is_some_and(|it| it.starts_with(media_type))
}
