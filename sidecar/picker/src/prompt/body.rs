//! Finds the prompt in the body of a request, and fingerprints it.
//!
//! Two bodies that a server would render alike get the same fingerprint, whatever their key order, white space and
//! escapes.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use super::{
    BLOCK_BYTES, Prompt,
    json::{Document, Kind, Piece, Value},
    mix,
};

/// What makes up a prompt, in the order that chat templates render it. These cover OpenAI's chat, completions,
/// responses and embeddings, Anthropic's messages, and the `/generate` of SGLang and TGI.
const PROMPT_FIELDS: [&str; 9] =
    ["tools", "functions", "system", "instructions", "messages", "input", "prompt", "inputs", "input_ids"];

const TEXT_PARTS: [&str; 3] = ["text", "input_text", "output_text"];
const MEDIA_PARTS: [&str; 9] =
    ["image", "image_url", "input_image", "input_audio", "audio_url", "video_url", "file", "input_file", "base64"];

/// An image costs about a thousand tokens, however many bytes encode it.
const MEDIA_BYTES: u32 = 4096;
/// A number in a prompt is a token id.
const LITERAL_BYTES: u32 = 4;
/// Past this many blocks none is cut short, or a list of tiny items would make a fingerprint larger than its body.
const MAX_SHORT_BLOCKS: usize = 4096;
/// No model has a longer name, and the picker keeps names.
const MAX_MODEL_BYTES: usize = 1024;

/// A request's body that is a JSON object.
#[derive(Debug)]
pub struct Body<'a>(Document<'a>);

impl<'a> Body<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        Document::parse(bytes).filter(|document| document.root().kind() == Kind::Object).map(Self)
    }

    /// The model's name, and where it stands in the body, quotes included.
    pub fn model(&self) -> Option<(String, Range<usize>)> {
        let model = self.0.root().get("model").filter(|model| model.source().len() <= MAX_MODEL_BYTES)?;
        Some((serde_json::from_slice(model.source()).ok()?, model.span()))
    }

    pub fn streams(&self) -> bool {
        is_true(self.0.root().get("stream"))
    }

    /// Whether the request asks for token counts at the end of a stream.
    pub fn includes_usage(&self) -> bool {
        is_true(self.0.root().get("stream_options").and_then(|options| options.get("include_usage")))
    }

    pub fn max_output_tokens(&self) -> Option<u32> {
        let names = ["max_completion_tokens", "max_tokens", "max_output_tokens"];
        str::from_utf8(names.into_iter().find_map(|name| self.0.root().get(name))?.source()).ok()?.parse().ok()
    }

    /// The fingerprint of the body's prompt, if `model` serves the request. Servers share no cache between models or
    /// salts.
    pub fn prompt(&self, model: Option<&str>) -> Prompt {
        let root = self.0.root();
        let seed = xxh3_64(model.unwrap_or_default().as_bytes());
        let seed = root.get("cache_salt").map_or(seed, |salt| mix(seed, digest(salt)));

        let mut blocks = Blocks { done: Vec::with_capacity(root.pieces().len()), open: (0, 0) };
        // SGLang's prompt is called `text`, which in the responses API is the format of the output.
        let text = root.get("text").filter(|text| text.kind() != Kind::Object);
        for field in PROMPT_FIELDS.into_iter().filter_map(|name| root.get(name)).chain(text) {
            if field.kind() == Kind::Array {
                for item in field.children() {
                    blocks.value(item);
                    // The next turn of a conversation repeats whole messages, so a block ends with each.
                    if item.kind() != Kind::Literal && blocks.done.len() < MAX_SHORT_BLOCKS {
                        blocks.close();
                    }
                }
            } else {
                blocks.value(field);
            }
            blocks.close();
        }
        Prompt::chain(seed, blocks.done)
    }
}

fn is_true(value: Option<Value<'_>>) -> bool {
    value.is_some_and(|value| value.source() == b"true")
}

/// One hash for a whole value.
fn digest(value: Value<'_>) -> u64 {
    let mut blocks = Blocks::default();
    blocks.members_or_value(value);
    blocks.done.iter().fold(blocks.open.0, |hash, &(piece, _)| mix(hash, piece))
}

/// Gathers pieces into blocks of at least [`BLOCK_BYTES`].
#[derive(Default)]
struct Blocks {
    done: Vec<Piece>,
    open: Piece,
}

impl Blocks {
    fn value(&mut self, value: Value<'_>) {
        match value.get("type") {
            // A text part is the same to the server as the bare string, and clients switch between the two.
            Some(kind)
                if TEXT_PARTS.iter().any(|name| kind.is(name))
                    && let Some(text) = value.get("text") =>
            {
                self.value(text);
            }
            Some(kind) if MEDIA_PARTS.iter().any(|name| kind.is(name)) => self.push((digest(value), MEDIA_BYTES)),
            _ => self.members_or_value(value),
        }
    }

    fn members_or_value(&mut self, value: Value<'_>) {
        match value.kind() {
            Kind::String => value.pieces().iter().for_each(|&piece| self.push(piece)),
            Kind::Literal => self.push((xxh3_64(value.source()), LITERAL_BYTES)),
            Kind::Array => value.children().for_each(|item| self.value(item)),
            Kind::Object => {
                // Clients move `cache_control` to the newest message at each turn, and add nulls to responses they
                // echo.
                let counts =
                    |(key, value): &(Value<'_>, Value<'_>)| !key.is("cache_control") && value.source() != b"null";
                let mut members: Vec<_> = value.members().filter(counts).collect();
                members.sort_by_key(|(key, _)| key.pieces());
                for (key, value) in members {
                    self.members_or_value(key);
                    self.value(value);
                }
            }
        }
    }

    fn push(&mut self, (hash, bytes): Piece) {
        self.open = (mix(self.open.0, hash), self.open.1 + bytes);
        if self.open.1 >= BLOCK_BYTES {
            self.close();
        }
    }

    fn close(&mut self) {
        if self.open.1 > 0 {
            self.done.push(std::mem::take(&mut self.open));
        }
    }
}

#[cfg(test)]
#[path = "body_tests.rs"]
mod tests;
