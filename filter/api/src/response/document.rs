//! Reads one JSON document of a response: all of a whole one, or one event of a stream.
//!
//! A member counts only in its proper place, since a response may repeat a client's own JSON elsewhere.

use std::ops::Range;

use super::usage::{Usage, sum};
use crate::{
    apis::{CountKind, ResponseField, TOOL_CALLS},
    json::{Member, Scanner},
};

/// A longer word is taken to be several tokens.
const TOKEN_BYTES: usize = 8;

#[derive(Clone, Debug, Default)]
pub(super) struct Document {
    scanner: Scanner<ResponseField>,
    /// Whether to keep the id and the model.
    pub reads_names: bool,
    pub facts: Facts,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Facts {
    /// By [`CountKind`]. A list of responses has their sums.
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

    /// The same, and the facts of an object that follows on a later line add to those of the first.
    pub fn read_lines(&mut self, chunk: &[u8]) {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', chunk).chain([chunk.len()]) {
            let line = &chunk[std::mem::replace(&mut start, end)..end];
            if self.scanner.braces().closing.is_some() && line.starts_with(b"\n") {
                self.scanner.restart();
            }
            self.read(line);
        }
    }

    /// Whether no further byte can add a fact.
    pub fn is_settled(&self) -> bool {
        self.scanner.is_done() && self.scanner.braces().closing.is_none()
    }

    /// Gives the facts, and gets ready for another document.
    pub fn finish(&mut self) -> Facts {
        self.scanner.restart();
        std::mem::take(&mut self.facts)
    }
}

impl Facts {
    fn add(&mut self, member: &Member<'_, ResponseField>, reads_names: bool) {
        let is_filled = member.text != b"null" && member.value.len() > "[]".len();
        match member.field {
            ResponseField::Count(kind) => self.counts[kind as usize] = sum(self.counts[kind as usize], member.number()),
            ResponseField::Usage => self.usage_member = Some(member.start..member.value.end),
            ResponseField::Id if reads_names => self.id = member.string(),
            ResponseField::Model if reads_names => self.model = member.string(),
            ResponseField::Index => self.choice = member.number(),
            ResponseField::Choices => {
                self.has_choices = true;
                self.choice = self.choice.or(is_filled.then_some(0));
            }
            ResponseField::Text | ResponseField::Delta | ResponseField::Envelope
                if is_filled && !member.text.is_empty() =>
            {
                self.has_output = true;
                self.tokens = self.tokens.saturating_add(estimate(member));
            }
            ResponseField::ToolCalls => self.has_output |= is_filled,
            ResponseField::StopReason | ResponseField::ItemType => {
                self.is_finished |= is_filled && member.field == ResponseField::StopReason;
                self.calls_tool |= TOOL_CALLS.contains(&member.text);
            }
            _ => {}
        }
    }

    pub fn usage(&self) -> Usage {
        let count = |kind: CountKind| self.counts[kind as usize];
        let apart = sum(count(CountKind::CacheRead), count(CountKind::CacheWritten));
        let input = count(CountKind::Input).and(sum(count(CountKind::Input), apart));
        let output_tokens = count(CountKind::Output);
        let rest_of_total = count(CountKind::Total).map(|total| total.saturating_sub(output_tokens.unwrap_or(0)));
        Usage {
            prompt_tokens: count(CountKind::Prompt).or(input).or(rest_of_total),
            cached_tokens: count(CountKind::Cached)
                .or(count(CountKind::CacheRead))
                .or(count(CountKind::CachedInTimings)),
            output_tokens,
        }
    }
}

/// About how many tokens a string has: one for each word, or more for a long one. Most deltas are one token.
fn estimate(string: &Member<'_, ResponseField>) -> u32 {
    let Some(text) = string.text.strip_prefix(b"\"") else { return 0 };
    let words = text.strip_suffix(b"\"").unwrap_or(text).split(|&byte| byte == b' ');
    let tokens: usize = words.map(|word| word.len().div_ceil(TOKEN_BYTES)).sum();
    // Only the start of a long string is at hand.
    (tokens.max(1) as u64 * string.value.len() as u64 / string.text.len() as u64).try_into().unwrap_or(u32::MAX)
}
