//! Reads a stream of server-sent events: whether it has carried output, what it has counted, and how it has ended.

use super::{
    document::{Document, Facts},
    errors,
    hiding::{DATA, Hidden, Hider},
    usage::Tally,
};
use crate::apis::EventKind;

/// So much of a line is kept. An error with a longer message gets the status 500.
const LINE_BYTES: usize = 4096;
const FIELDS: [&[u8]; 5] = [DATA, b"event:", b"error:", b"id:", b"retry:"];

#[derive(Clone, Debug, Default)]
pub(super) struct Events {
    /// The start of a line whose end has not come yet.
    partial: Vec<u8>,
    /// The JSON of the line that is being read.
    document: Document,
    /// What the `event:` line of the event that is being read says it is.
    named: Option<EventKind>,
    dialect: Dialect,
    hider: Option<Hider>,
    /// Whether the last choice that was seen is still being written.
    has_open_choice: bool,
    ending: Option<Ending>,
    pub has_output: bool,
    /// How many events there have been, but for those that only keep the connection alive.
    pub count: u64,
    pub tally: Tally,
    pub calls_tool: bool,
    pub id: Option<String>,
    pub model: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Dialect {
    /// The stream may simply stop when it is whole.
    #[default]
    Unknown,
    /// OpenAI's chat and completions, which end with `[DONE]`, or at least with a `finish_reason`.
    Choices,
    /// OpenAI's responses and Anthropic's messages, whose events have types.
    Typed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Whole,
    /// With the status that the error would have had as a response.
    Failed {
        status: u16,
        is_too_long: bool,
    },
}

impl Ending {
    fn of_error(json: &[u8]) -> Self {
        // SGLang's responses API calls even that a server's error.
        let is_too_long = errors::is_too_long(json);
        Self::Failed { status: if is_too_long { 400 } else { errors::status(json) }, is_too_long }
    }
}

impl Events {
    /// Whether a body that begins with these bytes may be a stream of events.
    pub fn may_begin(start: &[u8]) -> bool {
        let agrees = |field: &&[u8]| field.iter().zip(start).all(|(expected, byte)| expected == byte);
        matches!(start.first(), Some(b':' | b'\r' | b'\n')) || FIELDS.iter().any(agrees)
    }

    pub fn new(hidden: Hidden, reads_names: bool) -> Self {
        Self { hider: Hider::new(hidden), document: Document::new(reads_names), ..Self::default() }
    }

    /// Whether a whole error event has come.
    pub fn has_failed(&self) -> bool {
        matches!(self.ending, Some(Ending::Failed { .. }))
    }

    /// Gives what the client is to get in place of `chunk`, if counts are being hidden.
    pub fn push(&mut self, mut chunk: &[u8]) -> Option<Vec<u8>> {
        while !chunk.is_empty() {
            let line_end = memchr::memchr(b'\n', chunk);
            let (piece, rest) = chunk.split_at(line_end.map_or(chunk.len(), |at| at + 1));
            self.hider.iter_mut().for_each(|hider| hider.push(piece));
            self.document.read(piece.get(DATA.len().saturating_sub(self.partial.len())..).unwrap_or_default());
            let kept = &piece[..piece.len().min(LINE_BYTES - self.partial.len())];
            match line_end {
                Some(_) if self.partial.is_empty() => self.end_line(kept),
                Some(_) => {
                    self.partial.extend_from_slice(kept);
                    self.end_partial();
                }
                None => self.partial.extend_from_slice(kept),
            }
            chunk = rest;
        }
        self.hider.as_mut().map(|hider| hider.take(&mut self.document.facts))
    }

    /// Reads a last line that has no end, and gives what is still held of it.
    pub fn close(&mut self) -> Vec<u8> {
        if !self.partial.is_empty() {
            self.end_partial();
        }
        self.hider.as_mut().map(Hider::rest).unwrap_or_default()
    }

    /// How the stream has ended, if it has. Once the server has `closed` it, a missing last event is a failure.
    pub fn ending(&self, closed: bool) -> Option<Ending> {
        let is_whole = match self.dialect {
            Dialect::Unknown => self.has_output,
            Dialect::Choices => !self.has_open_choice,
            Dialect::Typed => false,
        };
        let cut_short = Ending::Failed { status: errors::CUT_SHORT, is_too_long: false };
        self.ending.or(closed.then_some(if is_whole { Ending::Whole } else { cut_short }))
    }

    fn end_partial(&mut self) {
        let line = std::mem::take(&mut self.partial);
        self.end_line(&line);
    }

    fn end_line(&mut self, line: &[u8]) {
        let facts = self.document.finish();
        self.hider.iter_mut().for_each(|hider| hider.end_line(&facts));
        if let Some(data) = line.strip_prefix(DATA) {
            self.read_data(data.trim_ascii(), facts);
        } else if line.trim_ascii().is_empty() {
            self.named = None;
        } else if let Some(name) = line.strip_prefix(b"event:").map(<[u8]>::trim_ascii) {
            self.named = (name != b"message").then(|| EventKind::of(name));
        } else if let Some(error) = line.strip_prefix(b"error:") {
            // Older versions of llama.cpp.
            self.ending = Some(Ending::of_error(error));
        } else if !line.starts_with(b":") && !FIELDS.iter().any(|field| line.starts_with(field)) {
            // The body is no stream of events after all, and so is output from its first byte.
            self.has_output = true;
            self.count += 1;
        }
    }

    fn read_data(&mut self, data: &[u8], facts: Facts) {
        let typed = || errors::first_member(data, b"type").and_then(errors::text).map(EventKind::of);
        let kind = match self.named.or_else(typed) {
            _ if data == b"[DONE]" => EventKind::Last,
            _ if errors::is_error(data) => EventKind::Error,
            Some(kind) => kind,
            None if data.is_empty() => EventKind::KeepAlive,
            None if facts.has_choices => {
                self.dialect = Dialect::Choices;
                self.has_open_choice = facts.choice.is_some() && !facts.is_finished;
                // The first chunk of a chat has only the role, and some servers send that before they read the prompt.
                if facts.has_output || facts.is_finished { EventKind::Output } else { EventKind::Other }
            }
            None => EventKind::Output,
        };
        match kind {
            EventKind::Start => self.dialect = Dialect::Typed,
            EventKind::Output => self.has_output = true,
            EventKind::Last => _ = self.ending.get_or_insert(Ending::Whole),
            EventKind::Error => self.ending = Some(Ending::of_error(data)),
            EventKind::KeepAlive | EventKind::ToolCall | EventKind::Other => {}
        }
        self.count += u64::from(kind != EventKind::KeepAlive);
        self.calls_tool |= kind == EventKind::ToolCall || facts.calls_tool;
        let is_token = kind == EventKind::Output && (facts.has_output || !facts.is_finished);
        let choice = facts.choice.filter(|_| self.dialect != Dialect::Typed);
        self.tally.add(choice, facts.usage(), if is_token { facts.tokens.max(1) } else { 0 });
        if facts.id.is_some() {
            self.document.reads_names = false;
            self.id = facts.id;
            self.model = facts.model;
        }
    }
}
