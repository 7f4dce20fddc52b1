//! Reads one JSON document of a response: all of a whole one, or one event of a stream.
//!
//! A member counts only in its proper place, since a response may repeat a client's own JSON elsewhere.

use std::ops::Range;

use super::usage::{Usage, sum};
use crate::json::{self, Member, Scanner};

/// A longer word is taken to be several tokens.
const TOKEN_BYTES: usize = 8;
const TOOL_CALLS: [&[u8]; 3] = [br#""tool_calls""#, br#""tool_use""#, br#""function_call""#];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Field {
    /// A whole response inside an event.
    Envelope,
    Usage,
    /// Another object with counts.
    Counts,
    /// An object inside one of those two.
    Details,
    Count(Kind),
    Id,
    Model,
    Choices,
    Index,
    Delta,
    ToolCalls,
    Function,
    /// The items of a response in OpenAI's responses API.
    Items,
    ItemType,
    Text,
    StopReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Prompt,
    /// Anthropic's API leaves out of this what was read from the cache or written to it.
    Input,
    CacheRead,
    CacheWritten,
    Cached,
    /// llama.cpp's second word for the same.
    CachedInTimings,
    Output,
    Total,
}

impl json::Field for Field {
    fn named(parent: Option<Self>, name: &[u8]) -> Option<Self> {
        use Field::*;
        Some(match (parent, name) {
            (None, b"choices") => Choices,
            (None | Some(Choices), b"index") => Index,
            (None | Some(Choices), b"delta") | (Some(Choices), b"message") => Delta,
            (None | Some(Choices | Delta), b"finish_reason" | b"stop_reason") => StopReason,
            (None | Some(Choices), b"text" | b"content" | b"generated_text" | b"text_output") => Text,
            (Some(Delta), b"tool_calls") => ToolCalls,
            (Some(Delta), b"role" | b"type" | b"signature" | b"stop_sequence") => return None,
            (Some(Delta), _) | (Some(Function), b"arguments") => Text,
            (Some(ToolCalls), b"function") => Function,
            (None, b"response" | b"message") => Envelope,
            (None | Some(Envelope), b"id") => Id,
            (None | Some(Envelope), b"model") => Model,
            (None | Some(Envelope), b"output") => Items,
            (Some(Items), b"type") => ItemType,
            (None, b"usage") => Usage,
            (None, b"meta_info" | b"timings" | b"details" | b"meta") | (Some(Envelope), b"usage") => Counts,
            (Some(Usage | Counts), b"prompt_tokens_details" | b"input_tokens_details" | b"billed_units") => Details,
            (None | Some(Usage | Counts | Details), _) => Count(Kind::named(name)?),
            _ => return None,
        })
    }

    fn is_container(self) -> bool {
        use Field::*;
        matches!(self, Envelope | Usage | Counts | Details | Choices | Delta | ToolCalls | Function | Items)
    }
}

impl Kind {
    fn named(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"prompt_tokens" | b"tokens_evaluated" | b"prompt_eval_count" | b"input_length" => Self::Prompt,
            b"input_tokens" => Self::Input,
            b"cache_read_input_tokens" => Self::CacheRead,
            b"cache_creation_input_tokens" => Self::CacheWritten,
            b"cached_tokens" => Self::Cached,
            b"cache_n" => Self::CachedInTimings,
            b"completion_tokens" | b"output_tokens" | b"tokens_predicted" | b"eval_count" | b"generated_tokens" => {
                Self::Output
            }
            b"total_tokens" => Self::Total,
            _ => return None,
        })
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Document {
    scanner: Scanner<Field>,
    /// Whether to keep the id and the model.
    pub reads_names: bool,
    pub facts: Facts,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Facts {
    /// By [`Kind`]. A list of responses has their sums.
    counts: [Option<u32>; 8],
    /// Where the outermost `usage` stands, with its name.
    pub usage_member: Option<Range<usize>>,
    pub id: Option<String>,
    pub model: Option<String>,
    /// Whether it has a list of choices, and the index of the last.
    pub has_choices: bool,
    pub choice: Option<u32>,
    /// Whether it has output of any kind, and about how many tokens.
    pub has_output: bool,
    pub tokens: u32,
    pub is_finished: bool,
    pub calls_tool: bool,
}

impl Document {
    pub fn new(reads_names: bool) -> Self {
        Self { reads_names, ..Self::default() }
    }

    pub fn read(&mut self, chunk: &[u8]) {
        self.scanner.read(chunk, |member| self.facts.add(&member, self.reads_names));
    }

    pub fn is_done(&self) -> bool {
        self.scanner.is_done()
    }

    /// Gives the facts, and gets ready for another document.
    pub fn finish(&mut self) -> Facts {
        self.scanner.restart();
        std::mem::take(&mut self.facts)
    }
}

impl Facts {
    fn add(&mut self, member: &Member<'_, Field>, reads_names: bool) {
        let is_filled = member.text != b"null" && member.value.len() > "[]".len();
        match member.field {
            Field::Count(kind) => self.counts[kind as usize] = sum(self.counts[kind as usize], member.number()),
            Field::Usage => self.usage_member = Some(member.start..member.value.end),
            Field::Id if reads_names => self.id = member.string(),
            Field::Model if reads_names => self.model = member.string(),
            Field::Index => self.choice = member.number(),
            Field::Choices => {
                self.has_choices = true;
                self.choice = self.choice.or(is_filled.then_some(0));
            }
            Field::Text | Field::Delta if is_filled && !member.text.is_empty() => {
                self.has_output = true;
                self.tokens = self.tokens.saturating_add(estimate(member));
            }
            Field::ToolCalls => self.has_output |= is_filled,
            Field::StopReason | Field::ItemType => {
                self.is_finished |= is_filled && member.field == Field::StopReason;
                self.calls_tool |= TOOL_CALLS.contains(&member.text);
            }
            _ => {}
        }
    }

    pub fn usage(&self) -> Usage {
        let count = |kind: Kind| self.counts[kind as usize];
        let apart = sum(count(Kind::CacheRead), count(Kind::CacheWritten));
        let input = count(Kind::Input).and(sum(count(Kind::Input), apart));
        let output_tokens = count(Kind::Output);
        let rest_of_total = count(Kind::Total).map(|total| total.saturating_sub(output_tokens.unwrap_or(0)));
        Usage {
            prompt_tokens: count(Kind::Prompt).or(input).or(rest_of_total),
            cached_tokens: count(Kind::Cached).or(count(Kind::CacheRead)).or(count(Kind::CachedInTimings)),
            output_tokens,
        }
    }
}

/// About how many tokens a string has: one for each word, or more for a long one. Most deltas are one token.
fn estimate(string: &Member<'_, Field>) -> u32 {
    let Some(text) = string.text.strip_prefix(b"\"") else { return 0 };
    let words = text.strip_suffix(b"\"").unwrap_or(text).split(|&byte| byte == b' ');
    let tokens: usize = words.map(|word| word.len().div_ceil(TOKEN_BYTES)).sum();
    // Only the start of a long string is at hand.
    (tokens.max(1) as u64 * string.value.len() as u64 / string.text.len() as u64).try_into().unwrap_or(u32::MAX)
}
