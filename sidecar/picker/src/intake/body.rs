//! Finds the prompt in the body of a request, and fingerprints it.
//!
//! Two bodies that a server would render alike get the same fingerprint, whatever their key order, white space and
//! escapes.

use std::ops::Range;

use usher_api::{
    apis::{MAX_TOKENS_FIELDS, MEDIA_FIELDS, PROMPT_FIELDS, SEED_FIELDS, SYSTEM_FIELDS, TOOL_FIELDS},
    request::{LONG_STRING_BYTES, Omissions},
};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    blocks::{Billing, Blocks, digest},
    json::{Document, Kind, Value},
    outline::Outline,
};
use crate::base::{Prompt, chain_hash};

/// No model has a longer name, and the picker keeps names.
const MAX_MODEL_BYTES: usize = 1024;

/// A request's body that is a JSON object.
#[derive(Debug)]
pub struct Body<'a>(Document<'a>);

impl<'a> Body<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        Self::abridged(bytes, &Omissions::default())
    }

    pub fn abridged(bytes: &'a [u8], omissions: &Omissions) -> Option<Self> {
        Document::parse(bytes, omissions).filter(|document| document.root().kind() == Kind::Object).map(Self)
    }

    /// Where the long strings and lists of the outermost object stand.
    pub(crate) fn long_values(&self) -> impl Iterator<Item = Range<usize>> {
        let is_long = |value: &Value<'_>| match value.kind() {
            Kind::Array => true,
            Kind::String => value.source().len() > LONG_STRING_BYTES,
            Kind::Object | Kind::Literal => false,
        };
        self.0.root().members().map(|(_, value)| value).filter(is_long).map(Value::span)
    }

    pub fn max_output_tokens(&self) -> Option<u32> {
        let mut objects = [self.0.root()].into_iter().chain(self.0.root().get("sampling_params"));
        let limit = objects.find_map(|object| MAX_TOKENS_FIELDS.into_iter().find_map(|name| object.get(name)))?;
        str::from_utf8(limit.source()).ok()?.parse().ok()
    }

    /// The prompt, if `model` serves the request. Unless the engine `keeps_billing_line`, that is left out as vLLM leaves it out.
    pub fn fingerprint(&self, model: Option<&str>, keeps_billing_line: bool) -> (Prompt, Outline) {
        let root = self.0.root();
        let fields = |names: &'static [&str]| names.iter().filter_map(move |name| root.get(name));
        let seed = fields(&SEED_FIELDS).map(digest).fold(xxh3_64(model.unwrap_or_default().as_bytes()), chain_hash);
        let blocks = Blocks::with_capacity(root.pieces().len());
        let mut reader = Reader { blocks, outline: Outline::default(), unindexed: 0, keeps_billing_line };

        // The stored response has the tools and the instructions already.
        if self.name("previous_response_id").is_none() {
            fields(&TOOL_FIELDS).for_each(|field| reader.field(field, Part::Tools));
            fields(&SYSTEM_FIELDS).for_each(|field| reader.field(field, Part::System));
        }
        fields(&MEDIA_FIELDS).for_each(|field| reader.blocks.media(field));
        // SGLang's prompt is called `text`, which in the responses API is the format of the output.
        let format = root.get("text").filter(|text| text.kind() == Kind::Object).map(Value::span);
        fields(&PROMPT_FIELDS).filter(|field| Some(field.span()) != format).for_each(|field| reader.prompts(field));
        reader.blocks.close();
        let mut prompt = Prompt::chain(seed, reader.blocks.done);
        prompt.unindexed = reader.unindexed;
        (prompt, reader.outline)
    }

    /// The adapter that SGLang's `lora_path` names.
    pub(crate) fn adapter(&self) -> Option<String> {
        self.name("lora_path")
    }

    /// The data-parallel rank that SGLang's fields choose.
    pub(crate) fn rank(&self) -> Option<&str> {
        let fields = ["routed_dp_rank", "data_parallel_rank"].into_iter().filter_map(|name| self.0.root().get(name));
        fields.map(Value::source).find(|&rank| rank != b"null").and_then(|rank| str::from_utf8(rank).ok())
    }

    /// Empty if the body has the field with no use for it, or has SGLang's older kind of session.
    pub(crate) fn session(&self) -> Option<String> {
        let is_taken = ["session_id", "session_params"].into_iter().any(|name| self.0.root().get(name).is_some());
        is_taken.then(|| self.name("session_id").unwrap_or_default())
    }

    fn name(&self, field: &str) -> Option<String> {
        let value = self.0.root().get(field).filter(|value| value.source().len() <= MAX_MODEL_BYTES)?;
        serde_json::from_slice(value.source()).ok().filter(|name: &String| !name.is_empty())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Tools,
    System,
    Conversation,
}

struct Reader {
    blocks: Blocks,
    outline: Outline,
    unindexed: u32,
    keeps_billing_line: bool,
}

impl Reader {
    /// An engine runs each prompt of a list by itself. The first stands for them all, and the rest are only load.
    fn prompts(&mut self, field: Value<'_>) {
        let is_prompt = |item: Value<'_>| matches!(item.kind(), Kind::String | Kind::Array);
        let mut items = field.children();
        match items.next().filter(|_| field.kind() == Kind::Array && field.children().all(is_prompt)) {
            Some(first) => {
                self.field(first, Part::Conversation);
                let mut rest = Blocks::default();
                items.for_each(|item| rest.value(item));
                rest.close();
                self.unindexed = rest.done.iter().fold(self.unindexed, |sum, piece| sum.saturating_add(piece.1));
            }
            None => self.field(field, Part::Conversation),
        }
    }

    fn field(&mut self, field: Value<'_>, part: Part) {
        if field.kind() == Kind::Array && field.children().next().is_some_and(|item| item.kind() != Kind::Literal) {
            for item in field.children() {
                let is_system = part == Part::Conversation && item.get("role").is_some_and(|role| role.is("system"));
                match part {
                    _ if is_system => self.item(item, Part::System, Billing::Line),
                    Part::System => self.item(item, part, Billing::Text),
                    _ => self.item(item, part, Billing::Nothing),
                }
            }
        } else {
            self.item(field, part, if part == Part::System { Billing::Line } else { Billing::Nothing });
        }
        self.blocks.close();
    }

    fn item(&mut self, item: Value<'_>, part: Part, drops: Billing) {
        let start = self.blocks.done.len();
        self.blocks.drops = if self.keeps_billing_line { Billing::Nothing } else { drops };
        self.blocks.value(item);
        self.blocks.end_item();
        let pieces = &self.blocks.done[start..];
        match part {
            Part::Tools => self.outline.add_tools(pieces),
            Part::System => self.outline.add_system(pieces),
            Part::Conversation => self.outline.add_message(pieces),
        }
    }
}

#[cfg(test)]
#[path = "body_tests.rs"]
mod tests;
