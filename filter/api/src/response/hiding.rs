//! Takes out of a stream the token counts that usher asked for and the client did not.

use std::{mem, ops::Range};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::document::Facts;

/// The end of an unfinished line is held back by this much, which is more than any `usage` takes.
const HELD_BYTES: usize = 4096;
pub(super) const DATA: &[u8] = b"data:";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hidden {
    #[default]
    Nothing,
    /// The client gets only the counts at the end.
    RunningCounts,
    AllCounts,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Hider {
    hidden: Hidden,
    /// Whole lines for the client, and then what is left of the line that is being read.
    out: Vec<u8>,
    line_start: usize,
    /// How much of that line has gone on already.
    passed: usize,
    /// An event was dropped, and the blank line that ends it goes too.
    drops_blank: bool,
    /// The last event of a choice, with its counts, until an event has given the client the total.
    last_choice: Option<Vec<u8>>,
}

impl Hider {
    pub fn new(hidden: Hidden) -> Option<Self> {
        (hidden != Hidden::Nothing).then(|| Self { hidden, ..Self::default() })
    }

    pub fn push(&mut self, piece: &[u8]) {
        self.out.extend_from_slice(piece);
    }

    /// The line that was being read has ended. `facts` are those of its JSON.
    pub fn end_line(&mut self, facts: &Facts) {
        let line = &self.out[self.line_start..];
        let is_whole = self.passed == 0;
        let was_dropped = mem::take(&mut self.drops_blank);
        let keeps_total = self.hidden == Hidden::RunningCounts;
        match facts.usage_member.clone() {
            Some(_) if facts.choice.is_none() && keeps_total => self.last_choice = None,
            Some(_) if facts.choice.is_none() && facts.has_choices && is_whole => {
                self.out.truncate(self.line_start);
                self.drops_blank = true;
            }
            Some(usage) => {
                if keeps_total && facts.is_finished && is_whole {
                    self.last_choice = Some(line.into());
                }
                self.cut(usage);
            }
            None if was_dropped && line.trim_ascii().is_empty() => self.out.truncate(self.line_start),
            None if self.last_choice.is_some() && line.trim_ascii_end().ends_with(b"[DONE]") => self.add_total(),
            None => {}
        }
        self.line_start = self.out.len();
        self.passed = 0;
    }

    /// What the client is to get now. `unfinished` are the facts of the line that is being read.
    pub fn take(&mut self, unfinished: &mut Facts) -> Vec<u8> {
        if self.out.len() - self.line_start > 2 * HELD_BYTES {
            unfinished.usage_member.take().into_iter().for_each(|usage| self.cut(usage));
            let released = (self.out.len() - self.line_start).saturating_sub(HELD_BYTES);
            self.line_start += released;
            self.passed += released;
        }
        let held = self.out.split_off(mem::take(&mut self.line_start));
        mem::replace(&mut self.out, held)
    }

    /// The stream has ended in the middle of a line.
    pub fn rest(&mut self) -> Vec<u8> {
        self.line_start = 0;
        mem::take(&mut self.out)
    }

    /// Removes a member of the line's JSON, and a comma beside it.
    fn cut(&mut self, member: Range<usize>) {
        let place = |offset: usize| Some(self.line_start + (DATA.len() + offset).checked_sub(self.passed)?);
        let Some((start, end)) = place(member.start).zip(place(member.end)) else { return };
        let (Some(before), Some(after)) = (self.out.get(..start), self.out.get(end..)) else { return };
        let span = match (before.trim_ascii_end().strip_suffix(b","), after.trim_ascii_start().strip_prefix(b",")) {
            (Some(before), _) => before.len().max(self.line_start)..end,
            (None, Some(after)) => start..self.out.len() - after.len(),
            (None, None) => start..end,
        };
        self.out.drain(span);
    }

    /// Some servers give their total with the last choice, and send no event for it.
    fn add_total(&mut self) {
        let line = self.last_choice.take().unwrap_or_default();
        if let Ok(Value::Object(mut event)) = serde_json::from_slice(line.get(DATA.len()..).unwrap_or_default()) {
            event.insert("choices".into(), Value::Array(Vec::new()));
            let text = format!("data: {}\n\n", Value::from(event));
            self.out.splice(self.line_start..self.line_start, text.into_bytes());
        }
    }
}
