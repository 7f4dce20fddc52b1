//! Follows one response on its way to the client.

mod document;
mod errors;
mod events;
mod hiding;
mod usage;
mod websocket;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::{
    document::Document,
    events::{Ending, Events},
    websocket::WebSocket,
};
pub use self::{hiding::Hidden, usage::Usage};

const SWITCHING_PROTOCOLS: u16 = 101;
/// So much of an error is kept.
const ERROR_BYTES: usize = 4096;
/// The bits UH and UF of Envoy's `response.flags`.
pub const NO_CONNECTION: u64 = 0x2 | 0x20;
/// The bits UT, UR, UC and UPE of Envoy's `response.flags`.
const UPSTREAM_BROKE: u64 = 0x4 | 0x10 | 0x40 | 0x80_0000;

/// How to read the response to one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub hidden: Hidden,
    /// How many choices each prompt has.
    pub choices: u32,
    /// Whether the server stores the response, or has stored it, so that its id and its model matter.
    pub is_stored: bool,
}

/// How a response ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct End {
    /// 0 if no response began. If a 200 carried an error, this is the error's own status.
    pub status: u16,
    /// Envoy's `response.flags`. A response that is cut short keeps its status, and only these tell.
    pub flags: u64,
    /// Whether the response reached its end, or a stream its last event.
    pub complete: bool,
    pub cause: Option<Cause>,
    /// From when the request left the gateway.
    pub duration: Duration,
    pub reply_bytes: u64,
    pub has_output: bool,
    pub usage: Usage,
    /// From the server's last count, and the text that came after it.
    pub estimated_output_tokens: u32,
    pub called_tool: bool,
}

/// What an error means, where its status does not tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// The server lacks the model that the request is for.
    ModelNotFound,
    /// The prompt is longer than the model takes.
    TooLong,
    /// The server lacks the data-parallel rank that the request names.
    NoSuchRank,
    /// The gateway ended a request that may only have been long.
    RequestTimeout,
}

impl End {
    pub fn is_websocket(&self) -> bool {
        self.status == SWITCHING_PROTOCOLS
    }

    /// Whether no endpoint could be reached. A retry that succeeds may leave the flag of the attempt before it.
    pub fn is_unreachable(&self) -> bool {
        self.status == 503 && self.flags & NO_CONNECTION != 0 && !self.is_broken()
    }

    /// Whether the connection to the endpoint failed.
    pub fn is_broken(&self) -> bool {
        self.flags & UPSTREAM_BROKE != 0
    }

    /// Whether the engine was stopped in its work, by a client that left or by the limit on a request's time.
    pub fn was_cut_off(&self) -> bool {
        self.cause == Some(Cause::RequestTimeout) || (self.status < 400 && !self.complete && !self.is_broken())
    }
}

/// What one chunk brought.
#[derive(Debug, Default)]
pub struct Chunk {
    pub has_first_token: bool,
    /// Whether it has anything but what keeps a connection alive.
    pub is_progress: bool,
    /// What the client is to get in its place.
    pub edited: Option<Vec<u8>>,
}

#[derive(Clone, Debug, Default)]
pub struct Tracker {
    reading: Reading,
    end: End,
    body: Body,
}

#[derive(Clone, Debug, Default)]
enum Body {
    #[default]
    NotBegun,
    Events(Box<Events>),
    /// Anything else that is not an error, such as one JSON document or one on each line. It is output from its first byte.
    Whole(Box<Document>),
    WebSocket(Box<WebSocket>),
    /// With its start.
    Error(Vec<u8>),
}

impl Tracker {
    pub fn new(reading: Reading) -> Self {
        Self { reading, ..Self::default() }
    }

    pub fn has_begun(&self) -> bool {
        self.end.status > 0
    }

    pub fn begin(&mut self, status: u16) {
        self.end.status = status;
        match status {
            400.. => self.body = Body::Error(Vec::new()),
            SWITCHING_PROTOCOLS => self.body = Body::WebSocket(Box::default()),
            _ => {}
        }
    }

    /// Whether the body may change, so that its `content-length` must go.
    pub fn may_edit(&self) -> bool {
        self.reading.hidden != Hidden::Nothing && self.end.status < 400
    }

    /// Sees a chunk of `size` bytes go by. `read` gives its bytes, and is called only if they matter.
    pub fn chunk<B: AsRef<[u8]>>(&mut self, size: usize, is_last: bool, read: impl FnOnce() -> B) -> Chunk {
        self.end.reply_bytes += size as u64;
        self.end.complete |= is_last;
        let had_output = self.end.has_output;
        let is_settled = matches!(&self.body, Body::Whole(document) if document.is_settled());
        let bytes = (size > 0 && !is_settled).then(read);
        let bytes = bytes.as_ref().map_or(&[][..], AsRef::as_ref);
        if matches!(self.body, Body::NotBegun) && !bytes.is_empty() {
            self.recognise(bytes);
        }
        let mut chunk = Chunk { is_progress: size > 0, ..Chunk::default() };
        match &mut self.body {
            Body::NotBegun => {}
            Body::Events(events) => {
                let before = events.count;
                chunk.edited = events.push(bytes);
                if is_last {
                    let rest = events.close();
                    chunk.edited.iter_mut().for_each(|edited| edited.extend(&rest));
                }
                chunk.edited.take_if(|edited| edited == bytes);
                chunk.is_progress = events.count > before;
                self.end.has_output = events.has_output;
            }
            Body::Whole(document) => {
                document.read_lines(bytes);
                self.end.has_output = true;
            }
            Body::WebSocket(socket) => {
                socket.push(bytes);
                self.end.has_output |= size > 0;
            }
            Body::Error(start) => start.extend(bytes.iter().take(ERROR_BYTES - start.len())),
        }
        Chunk { has_first_token: self.end.has_output && !had_output, ..chunk }
    }

    /// The server has ended the response without a last chunk.
    pub fn complete(&mut self) {
        self.end.complete = true;
    }

    /// Whether a stream has carried a whole error event.
    pub fn has_failed(&self) -> bool {
        matches!(&self.body, Body::Events(events) if events.has_failed())
    }

    /// The id of a stored response, once, as soon as it has come.
    pub fn take_id(&mut self) -> Option<String> {
        match &mut self.body {
            Body::Events(events) => events.id.take(),
            Body::Whole(document) => document.facts.id.take(),
            _ => None,
        }
    }

    /// The model that a stored response names.
    pub fn model(&self) -> Option<&str> {
        match &self.body {
            Body::Events(events) => events.model.as_deref(),
            Body::Whole(document) => document.facts.model.as_deref(),
            _ => None,
        }
    }

    /// `model` is that of the request. `flags` gives Envoy's `response.flags`, and is called only if they matter.
    pub fn end(&mut self, model: Option<&str>, duration: Duration, flags: impl FnOnce() -> u64) -> End {
        let mut end = End { duration, ..self.end };
        let mut ending = None;
        match &mut self.body {
            Body::NotBegun => {}
            Body::Events(events) => {
                events.close();
                ending = events.ending(end.complete);
                (end.usage, end.estimated_output_tokens) = events.tally.counts(self.reading.choices);
                end.called_tool = events.calls_tool;
            }
            Body::Whole(document) => {
                end.usage = document.facts.usage();
                // An embedding or a rerank has no output.
                end.usage.output_tokens = end.usage.output_tokens.or(end.usage.prompt_tokens.and(Some(0)));
                end.estimated_output_tokens = document.facts.tokens;
                end.called_tool = document.facts.calls_tool;
            }
            Body::WebSocket(socket) => {
                end.usage = socket.usage;
                end.complete |= socket.is_closed;
            }
            Body::Error(text) if end.status == 404 => {
                let lacks_model = model.is_some_and(|model| errors::is_model_not_found(text, model));
                end.cause = lacks_model.then_some(Cause::ModelNotFound);
            }
            Body::Error(text) if errors::is_no_such_rank(text) => end.cause = Some(Cause::NoSuchRank),
            Body::Error(text) => end.cause = errors::is_too_long(text).then_some(Cause::TooLong),
        }
        match ending {
            Some(Ending::Failed { status, is_too_long }) => {
                end.status = status;
                end.cause = is_too_long.then_some(Cause::TooLong);
            }
            // A client may leave as soon as it has the last event.
            Some(Ending::Whole) => end.complete = true,
            None if !end.complete || end.status >= 400 => end.flags = flags(),
            None => {}
        }
        end
    }

    fn recognise(&mut self, start: &[u8]) {
        self.body = if Events::may_begin(start) {
            Body::Events(Events::new(self.reading.hidden, self.reading.is_stored).into())
        } else if errors::is_error(start) {
            self.end.status = errors::status(start);
            Body::Error(Vec::new())
        } else {
            Body::Whole(Document::new(self.reading.is_stored).into())
        };
    }
}
