//! The members of a request's body that bear on where it may go, and on what must be changed in it.

use std::ops::Range;

use serde::de::DeserializeOwned;

use super::{abridge::Omissions, compression::Compression, edit::Edit};
use crate::json::{self, Braces, Member, Scanner};

/// An engine connects to whatever host these name.
const TRANSFER: [&str; 6] = [
    "kv_transfer_params",
    "ec_transfer_params",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "disagg_prefill_dp_rank",
];
const OTHERS: [&str; 21] = [
    "model",
    "lora_path",
    "stream",
    "stream_options",
    "previous_response_id",
    "request_id",
    "store",
    "background",
    "session_id",
    "priority",
    "routed_dp_rank",
    "thinking",
    "n",
    "best_of",
    "use_beam_search",
    "echo",
    "logprobs",
    "prompt_logprobs",
    "prompt_embeds",
    "return_logprob",
    "logprob_start_len",
];
/// What the engines take for true, in quotes or not.
const TRUTHS: [&str; 7] = ["true", "1", "1.0", "t", "yes", "y", "on"];

/// No model has a longer name, and usher keeps names.
const MAX_NAME_BYTES: usize = 1024;
/// Enough to tell a body's encoding.
const START_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Field {
    Outermost(&'static str),
    SamplingParams,
    /// SGLang's `n` on its own route.
    SamplingChoices,
    /// The `prompt_logprobs` of vLLM's token API.
    SamplingScores,
    /// vLLM copies what is in here to where it looks for the fields of a transfer.
    ExtraArgs,
    NestedTransfer,
}

impl json::Field for Field {
    fn named(parent: Option<Self>, name: &[u8]) -> Option<Self> {
        let among = |names: &[&'static str]| names.iter().copied().find(|known| known.as_bytes() == name);
        match (parent, name) {
            (None, b"sampling_params") => Some(Self::SamplingParams),
            (None | Some(Self::SamplingParams), b"extra_args" | b"vllm_xargs") => Some(Self::ExtraArgs),
            (None, _) => among(&OTHERS).or_else(|| among(&TRANSFER)).map(Self::Outermost),
            (Some(Self::SamplingParams), b"n") => Some(Self::SamplingChoices),
            (Some(Self::SamplingParams), b"prompt_logprobs") => Some(Self::SamplingScores),
            (Some(Self::ExtraArgs), _) => among(&TRANSFER).and(Some(Self::NestedTransfer)),
            _ => None,
        }
    }

    fn is_container(self) -> bool {
        matches!(self, Self::SamplingParams | Self::ExtraArgs)
    }
}

/// Takes a body in chunks of any size.
#[derive(Clone, Debug, Default)]
pub struct Fields {
    scanner: Scanner<Field>,
    start: Vec<u8>,
    found: Found,
    /// How many bytes of the body the scanner was not shown.
    omitted_bytes: usize,
}

#[derive(Clone, Debug, Default)]
struct Found {
    /// Of two equal names the last counts, as it does for the engines.
    outermost: Vec<(&'static str, Value)>,
    samples_several: bool,
    scores_prompt: bool,
    has_nested_transfer: bool,
}

#[derive(Clone, Debug)]
struct Value {
    span: Range<usize>,
    /// Empty if it is long.
    text: Vec<u8>,
}

impl Found {
    fn add(&mut self, member: &Member<'_, Field>) {
        match member.field {
            Field::Outermost(name) => {
                let text = member.whole().unwrap_or_default().into();
                self.outermost.retain(|(earlier, _)| *earlier != name);
                self.outermost.push((name, Value { span: member.value.clone(), text }));
            }
            Field::SamplingChoices => self.samples_several |= !is_neutral(member.text),
            Field::SamplingScores => self.scores_prompt |= member.text != b"null",
            Field::NestedTransfer => self.has_nested_transfer = true,
            Field::SamplingParams | Field::ExtraArgs => {}
        }
    }
}

impl Fields {
    pub fn of(body: &[u8]) -> Self {
        Self::skipping(body, [])
    }

    /// The same, for a caller that knows where the long values of the outermost object are. They are not read again.
    pub fn skipping(body: &[u8], long_values: impl IntoIterator<Item = Range<usize>>) -> Self {
        let mut fields = Self::default();
        for value in long_values {
            fields.read(body.get(fields.scanner.offset()..=value.start).unwrap_or_default());
            fields.scanner.skip(value.len().saturating_sub(2));
        }
        fields.read(body.get(fields.scanner.offset()..).unwrap_or_default());
        fields
    }

    /// Turns the fields of an abridged body into those of the whole one.
    pub fn unabridged(mut self, omissions: &Omissions) -> Self {
        for (_, Value { span, text }) in &mut self.found.outermost {
            let whole = omissions.place_in_whole(span.start)..omissions.place_in_whole(span.end);
            if std::mem::replace(span, whole).len() != span.len() {
                text.clear();
            }
        }
        self.omitted_bytes = omissions.place_in_whole(self.scanner.offset()) - self.scanner.offset();
        self
    }

    pub(super) fn read(&mut self, chunk: &[u8]) {
        self.start.extend(chunk.iter().take(START_BYTES - self.start.len()));
        self.scanner.read(chunk, |member| self.found.add(&member));
    }

    pub(super) fn bytes_read(&self) -> usize {
        self.scanner.offset() + self.omitted_bytes
    }

    pub(super) fn braces(&self) -> Braces {
        self.scanner.braces()
    }

    /// Whether no further byte can change what has been found.
    pub(super) fn is_settled(&self) -> bool {
        self.scanner.is_done() && (self.braces().closing.is_some() || self.start.len() == START_BYTES)
    }

    /// A `null` is as good as absent.
    fn get(&self, name: &str) -> Option<&[u8]> {
        self.value(name).map(|value| value.text.as_slice()).filter(|&text| text != b"null")
    }

    fn value(&self, name: &str) -> Option<&Value> {
        self.found.outermost.iter().find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub(super) fn parse<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(self.get(name)?).ok()
    }

    pub(super) fn name(&self, name: &str) -> Option<String> {
        self.parse(name).filter(|text: &String| text.len() <= MAX_NAME_BYTES)
    }

    pub(super) fn is_true(&self, name: &str) -> bool {
        self.get(name).is_some_and(is_true)
    }

    /// The fields of a KV transfer that the outermost object sets.
    pub(super) fn transfer(&self) -> impl Iterator<Item = &'static str> {
        TRANSFER.into_iter().filter(|name| self.has(name))
    }

    /// Whether the body may set a field of a KV transfer where it cannot be overwritten. Python also reads UTF-16 and
    /// UTF-32.
    pub(super) fn may_hide_transfer(&self) -> bool {
        let is_blank = |byte: &&u8| byte.is_ascii_whitespace() || b"\0\xfe\xff".contains(byte);
        let may_be_object = self.start.iter().find(|byte| !is_blank(byte)).is_none_or(|&sign| sign == b'{');
        self.found.has_nested_transfer || (self.start.contains(&0) && may_be_object)
    }

    pub(super) fn is_compressed(&self) -> bool {
        Compression::of(&self.start).is_some()
    }

    pub(super) fn wants_several_choices(&self) -> bool {
        let is_set = |name| self.get(name).is_some_and(|text| !is_neutral(text));
        self.found.samples_several || ["n", "best_of", "use_beam_search"].into_iter().any(is_set)
    }

    /// Whether the response is to have the logprobs of its prompt, which only the pod that prefills it computes.
    pub(super) fn scores_prompt(&self) -> bool {
        let has_start = self.get("logprob_start_len").is_some_and(|start| start != b"-1");
        self.found.scores_prompt
            || self.has("prompt_logprobs")
            || (self.is_true("return_logprob") && has_start)
            || (self.is_true("echo") && self.get("logprobs").is_some_and(|logprobs| logprobs != b"false"))
    }

    /// The edits that give the outermost object these members. Each replaces the value of its name, or else comes first,
    /// where Envoy can add it without moving the rest. There are none until the object has ended.
    pub(super) fn edits(&self, members: Vec<(&str, String)>) -> Vec<Edit> {
        let Braces { opening: Some(opening), closing: Some(_), has_members } = self.braces() else { return Vec::new() };
        let mut edits = Vec::new();
        let mut added = Vec::new();
        for (name, text) in members {
            match self.value(name) {
                Some(Value { span, .. }) => edits.push(Edit { start: span.start, end: span.end, text }),
                None => added.push(format!(r#""{name}":{text}"#)),
            }
        }
        if !added.is_empty() {
            let text = format!("{{{}{}", added.join(","), if has_members { "," } else { "" });
            edits.push(Edit { start: opening, end: opening + 1, text });
        }
        edits.sort_by_key(|edit| edit.start);
        edits
    }
}

pub(super) fn is_true(text: &[u8]) -> bool {
    let bare = text.strip_prefix(b"\"").and_then(|text| text.strip_suffix(b"\"")).unwrap_or(text);
    TRUTHS.iter().any(|truth| bare.eq_ignore_ascii_case(truth.as_bytes()))
}

/// Whether a count or a flag asks for nothing special.
fn is_neutral(text: &[u8]) -> bool {
    matches!(text, b"null" | b"false" | b"1")
}
