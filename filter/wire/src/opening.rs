//! What can be learnt from the first bytes of a model server's response.

use memchr::memmem;

use crate::{Tail, Usage, errors};

const BYTES: usize = 2048;
const MAX_ID_BYTES: usize = 256;

/// The start of a response, however it was cut into chunks.
#[derive(Clone, Debug, Default)]
pub struct Opening(Vec<u8>);

impl Opening {
    /// How many more bytes it keeps.
    pub fn room(&self) -> usize {
        BYTES - self.0.len()
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.0.extend_from_slice(chunk.get(..self.room()).unwrap_or(chunk));
    }

    /// The first `id`. A response names itself before its items.
    pub fn id(&self) -> Option<&str> {
        const KEY: &[u8] = br#""id""#;
        let value = self.0.get(memmem::find(&self.0, KEY)? + KEY.len()..)?;
        let value = value.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start();
        let is_whole = |id: &&[u8]| id.len() + 1 < value.len() && id.len() <= MAX_ID_BYTES;
        str::from_utf8(errors::text(value).filter(is_whole)?).ok()
    }

    /// Anthropic's `message_start` has the counts of the prompt, which its last event may lack.
    pub fn usage(&self) -> Usage {
        let Some(start) = memmem::find(&self.0, b"message_start").and_then(|at| self.0.get(at..)) else {
            return Usage::default();
        };
        let mut event = Tail::default();
        event.push(memmem::find(start, b"\n\n").and_then(|end| start.get(..end)).unwrap_or(start));
        event.usage()
    }
}
