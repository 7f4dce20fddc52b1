//! Reads a stream of server-sent events for three facts: whether it has carried output, whether it has reached its last
//! event, and whether it has failed. After the first output, only the first few bytes of each line are looked at.

use serde_json::Value;

use crate::{errors, tail::names_tool_call};

/// So much of a line is kept. An error with a longer message gets the status 500.
const LINE_BYTES: usize = 4096;
const FIELDS: [&[u8]; 5] = [b"data:", b"event:", b"error:", b"id:", b"retry:"];

#[derive(Clone, Debug, Default)]
pub struct Events {
    /// The start of a line whose end has not come yet.
    partial: Vec<u8>,
    /// Whether the event that is being read has an `event:` line, which then says what the event is.
    is_named: bool,
    last_data: Vec<u8>,
    dialect: Dialect,
    has_output: bool,
    has_tool_call: bool,
    /// The events from the first that carried output.
    outputs: u32,
    ending: Option<Ending>,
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
pub enum Ending {
    Whole,
    /// With the status that the error would have had as a response.
    Failed(u16),
}

impl Events {
    /// Whether a body that begins with these bytes may be a stream of events.
    pub fn may_begin(start: &[u8]) -> bool {
        let agrees = |field: &&[u8]| field.iter().zip(start).all(|(expected, byte)| expected == byte);
        matches!(start.first(), Some(b':' | b'\r' | b'\n')) || FIELDS.iter().any(agrees)
    }

    pub fn has_output(&self) -> bool {
        self.has_output
    }

    pub fn outputs(&self) -> u32 {
        self.outputs
    }

    pub fn calls_tool(&self) -> bool {
        self.has_tool_call || names_tool_call(&self.last_data)
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.ending, Some(Ending::Failed(_))) && !self.is_named
    }

    pub fn push(&mut self, mut chunk: &[u8]) {
        while let Some((line, rest)) = memchr::memchr(b'\n', chunk).and_then(|end| chunk.split_at_checked(end)) {
            if self.partial.is_empty() {
                self.read(start(line, LINE_BYTES));
            } else {
                self.keep(line);
                self.read_partial();
            }
            chunk = rest.get(1..).unwrap_or_default();
        }
        self.keep(chunk);
    }

    /// How the stream has ended, if it has. Once the server has `closed` it, a missing last event is a failure.
    pub fn ending(&mut self, closed: bool) -> Option<Ending> {
        self.read_partial();
        let is_whole = || match self.dialect {
            Dialect::Unknown => self.has_output,
            Dialect::Choices => parse(&self.last_data).is_none_or(|chunk| is_last_chunk(&chunk)),
            Dialect::Typed => false,
        };
        self.ending
            .or_else(|| closed.then(|| if is_whole() { Ending::Whole } else { Ending::Failed(errors::CUT_SHORT) }))
    }

    fn keep(&mut self, piece: &[u8]) {
        self.partial.extend_from_slice(start(piece, LINE_BYTES - self.partial.len()));
    }

    fn read_partial(&mut self) {
        let line = std::mem::take(&mut self.partial);
        self.read(&line);
    }

    fn read(&mut self, line: &[u8]) {
        if let Some(data) = line.strip_prefix(b"data:") {
            self.read_data(data.trim_ascii());
            self.outputs = self.outputs.saturating_add((self.has_output && self.ending.is_none()).into());
        } else if line.trim_ascii().is_empty() {
            self.is_named = false;
        } else if let Some(name) = line.strip_prefix(b"event:").map(<[u8]>::trim_ascii) {
            self.is_named = name != b"message";
            if self.is_named {
                self.read_type(name);
            }
        } else if let Some(error) = line.strip_prefix(b"error:") {
            // Older versions of llama.cpp.
            self.ending = Some(Ending::Failed(errors::status(error)));
        } else if !line.starts_with(b":") && !FIELDS.iter().any(|field| line.starts_with(field)) {
            // The body is no stream of events after all, and so is output from its first byte.
            self.has_output = true;
        }
    }

    fn read_data(&mut self, data: &[u8]) {
        if data == b"[DONE]" {
            self.ending.get_or_insert(Ending::Whole);
        } else if errors::is_error(data) || (self.is_named && matches!(self.ending, Some(Ending::Failed(_)))) {
            self.ending = Some(Ending::Failed(errors::status(data)));
        } else if self.is_named || data.is_empty() {
        } else if let Some(name) = errors::first_member(data, b"type").and_then(errors::text) {
            self.read_type(name);
        } else {
            if !self.has_output {
                self.read_early_data(data);
            }
            data.clone_into(&mut self.last_data);
        }
    }

    fn read_early_data(&mut self, data: &[u8]) {
        let event = parse(data).unwrap_or_default();
        if let Some(choices) = event.get("choices").and_then(Value::as_array) {
            self.dialect = Dialect::Choices;
            self.has_output = choices.iter().any(carries_output);
        } else {
            self.has_output = true;
        }
    }

    fn read_type(&mut self, name: &[u8]) {
        match name {
            b"error" | b"response.failed" => self.ending = Some(Ending::Failed(errors::UNKNOWN)),
            b"response.completed" | b"response.incomplete" | b"message_stop" => {
                self.ending.get_or_insert(Ending::Whole);
            }
            b"response.created" | b"message_start" => self.dialect = Dialect::Typed,
            b"response.function_call_arguments.done" | b"response.custom_tool_call_input.done" => {
                self.has_tool_call = true
            }
            b"ping" | b"keepalive" | b"content_block_start" => {}
            _ => self.has_output |= !name.starts_with(b"response.") || name.ends_with(b".delta"),
        }
    }
}

fn start(bytes: &[u8], length: usize) -> &[u8] {
    bytes.get(..length).unwrap_or(bytes)
}

fn parse(data: &[u8]) -> Option<Value> {
    serde_json::from_slice(data).ok()
}

/// The first chunk of a chat has only the role, and some servers send that before they have read the prompt.
fn carries_output(choice: &Value) -> bool {
    let delta = choice.get("delta").and_then(Value::as_object).into_iter().flatten();
    let mut fields = delta.filter(|(name, _)| *name != "role").map(|(_, value)| value).chain(choice.get("text"));
    fields.any(is_filled) || is_finished(choice)
}

fn is_last_chunk(chunk: &Value) -> bool {
    let choices = chunk.get("choices").and_then(Value::as_array);
    choices.is_none_or(|choices| choices.is_empty() || choices.iter().any(is_finished))
}

fn is_finished(choice: &Value) -> bool {
    choice.get("finish_reason").is_some_and(is_filled)
}

fn is_filled(value: &Value) -> bool {
    !(value.is_null() || value.as_str() == Some("") || value.as_array().is_some_and(Vec::is_empty))
}
