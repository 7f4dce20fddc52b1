//! Logs of requests, as gateways and LiteLLM write them. Each prompt is hashed as it is read, and its text is dropped.

mod entry;
mod opening;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, io::BufRead};

use serde_json::value::RawValue;

use self::{
    entry::{Entry, Object, Omission},
    opening::Opening,
};
use super::{
    Reading,
    arrivals::{Arrival, Arrivals},
    record::{Flaw, from_json},
    time::TimeUnit,
    uneven::Sizer,
};
use crate::Turn;

/// For a request whose counts are not logged.
const BYTES_PER_TOKEN: u32 = 4;
const USUAL_OUTPUT_TOKENS: u32 = 256;

/// A prompt until the whole log is read: its tokens, and an id and the bytes of each block of its text. An id need only
/// differ from those after the same prefix.
type Blocks = (u32, Box<[(u32, u32)]>);

#[derive(Default)]
pub(super) struct Log {
    requests: Vec<Arrival<Blocks>>,
    opening: Opening,
    omitted: BTreeMap<Omission, usize>,
    without_prompt: usize,
    without_counts: usize,
}

/// Whether this is a whole record of a log, so that the file has one on each line.
pub(super) fn is_line(line: &str) -> bool {
    serde_json::from_str::<Object>(line).is_ok_and(|object| object.is_logged() && object.records().is_none())
}

/// Whether the text begins with a list of records, or with a record that takes several lines.
pub(super) fn is_document(text: &str) -> bool {
    let first = serde_json::Deserializer::from_str(text).into_iter::<Object>().next();
    text.trim_start().starts_with('[') || matches!(first, Some(Ok(object)) if object.is_logged())
}

impl Log {
    pub fn of_lines(lines: impl BufRead) -> Result<Self, Flaw> {
        let mut log = Self::default();
        for (line, text) in (1..).zip(lines.lines()) {
            let text = text.map_err(|error| Flaw::at(line, error.to_string()))?;
            if !text.trim().is_empty() {
                log.add(&text, line)?;
            }
        }
        Ok(log)
    }

    pub fn of_document(text: &str) -> Result<Self, Flaw> {
        let (mut log, mut line, mut counted) = (Self::default(), 1, 0);
        for value in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
            let value = value.map_err(|error| Flaw::at(error.line(), error.to_string()))?;
            let page = || serde_json::from_str::<Object>(value.get()).ok()?.records();
            for record in serde_json::from_str(value.get()).ok().or_else(page).unwrap_or(vec![value]) {
                let start = record.get().as_ptr().addr() - text.as_ptr().addr();
                line += text[counted..start].matches('\n').count();
                counted = start;
                log.add(record.get(), line)?;
            }
        }
        Ok(log)
    }

    fn add(&mut self, text: &str, line: usize) -> Result<(), Flaw> {
        if !text.trim_start().starts_with('{') {
            return Err(Flaw::at(line, "it is not a JSON object".into()));
        }
        let entry = from_json::<Object>(text, line)?.entry(text).map_err(|problem| Flaw::at(line, problem))?;
        let Entry { timestamp, model, prompt, counts, max_output_tokens } = match entry {
            Ok(entry) => entry,
            Err(omission) => {
                *self.omitted.entry(omission).or_default() += 1;
                return Ok(());
            }
        };
        self.opening.add(&prompt, counts.cached_tokens.unwrap_or(0));
        self.without_prompt += usize::from(prompt.bytes() == 0);
        self.without_counts += usize::from(counts.prompt_tokens.is_none());
        let tokens = counts.prompt_tokens.filter(|&tokens| tokens > 0).unwrap_or(prompt.bytes() / BYTES_PER_TOKEN);
        // Embeddings have a count for their prompt alone.
        let usual = if counts.prompt_tokens.is_some() { 1 } else { USUAL_OUTPUT_TOKENS };
        let output_tokens = counts.output_tokens.unwrap_or(usual.min(max_output_tokens.unwrap_or(usual)));
        self.requests.push(Arrival {
            line,
            timestamp,
            model,
            prompt: (tokens, prompt.pieces().map(|(hash, bytes)| (hash as u32, bytes)).collect()),
            output_tokens,
        });
        Ok(())
    }

    pub fn into_turns(self, reading: &Reading) -> Result<(Vec<Turn>, Vec<String>), Flaw> {
        let omitted = self.omitted.iter().map(|(omission, &count)| match omission {
            Omission::NoRequest => (count, "records have neither a prompt nor its tokens, and are left out"),
            Omission::Failed => (count, "requests failed, and are left out"),
            Omission::Cached => (count, "requests were answered from the gateway's cache, and are left out"),
        });
        let guessed = [
            (self.without_prompt, "requests have no prompt in the log, so no cache can help them here"),
            (
                self.without_counts,
                "requests have no token counts, so they get a token for 4 bytes, and up to 256 of output",
            ),
        ];
        let notes =
            omitted.chain(guessed).filter(|&(count, _)| count > 0).map(|(count, what)| format!("{count} {what}"));
        let notes: Vec<_> = notes.collect();
        if self.requests.is_empty() && !notes.is_empty() {
            return Err(Flaw::overall(notes.join("; ")));
        }
        let (turns, notes) =
            Arrivals { requests: self.requests, usual_unit: TimeUnit::Seconds, notes }.into_turns(reading)?;

        let mut sizer = Sizer::new(turns.iter().map(|turn| u64::from(turn.prompt.0)).sum());
        let opening = self.opening.tokens().map(|tokens| sizer.piece_of(tokens));
        let sized = |(Turn { pause, prompt: (tokens, blocks), output_tokens }, unique): (Turn<Blocks>, u64)| {
            let pieces =
                Vec::from_iter(opening.into_iter().chain(blocks.iter().map(|&(id, bytes)| (id.into(), bytes))));
            Turn { pause, prompt: sizer.content(tokens, &pieces, unique), output_tokens }
        };
        Ok((turns.into_iter().zip(0..).map(sized).collect(), notes))
    }
}
