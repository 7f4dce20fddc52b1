//! Takes the long strings out of a JSON body as it arrives, and keeps only their hashes.
//!
//! That costs less than to send a large body to the sidecar, and Envoy's worker serves others between the chunks.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{
    apis::{BILLING_LINE, DATA_URL, DATA_URL_HEAD_BYTES},
    json,
    text::{BLOCK_BYTES, Piece, Progress, TextHasher},
};

/// No field that is read for its text is longer.
pub const LONG_STRING_BYTES: usize = json::TEXT_BYTES;
/// In a list, such as that of the messages, only the names of members are read for their text.
const LONG_IN_LIST_BYTES: usize = 192;
/// A body is not worth abridging if more than so many bytes, and more than an eighth of it, are left.
const MAX_LEFT_BYTES: usize = 256 << 10;

/// What has been taken out of a body.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Omissions {
    strings: Vec<Omission>,
    /// Of the pieces of each string in turn, eight bytes each.
    #[serde(with = "serde_bytes")]
    hashes: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Omission {
    /// What stands in the string's place, and how many bytes shorter that is.
    stub: Range<usize>,
    bytes: usize,
    /// The size of its text, with its escapes resolved.
    text_bytes: u32,
}

/// The pieces of one string.
#[derive(Debug)]
pub struct Omitted<'a> {
    hashes: std::slice::Iter<'a, [u8; 8]>,
    bytes_left: u32,
}

impl Iterator for Omitted<'_> {
    type Item = Piece;

    fn next(&mut self) -> Option<Piece> {
        let bytes = self.bytes_left.min(BLOCK_BYTES);
        self.bytes_left -= bytes;
        Some((u64::from_le_bytes(*self.hashes.next()?), bytes))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.hashes.size_hint()
    }
}

impl Omissions {
    /// Each string's place in the abridged body, and its pieces.
    pub fn strings(&self) -> impl Iterator<Item = (Range<usize>, Omitted<'_>)> {
        let (mut hashes, _) = self.hashes.as_chunks();
        self.strings.iter().map_while(move |&Omission { ref stub, text_bytes, .. }| {
            let own = hashes.split_off(..text_bytes.div_ceil(BLOCK_BYTES) as usize)?;
            Some((stub.clone(), Omitted { hashes: own.iter(), bytes_left: text_bytes }))
        })
    }

    /// Where a place in the abridged body is in the whole one.
    pub(super) fn place_in_whole(&self, place: usize) -> usize {
        let before = self.strings.iter().take_while(|string| string.stub.end <= place);
        before.fold(place, |place, string| place.saturating_add(string.bytes))
    }
}

#[derive(Debug, Default)]
pub struct Abridger {
    /// How much of the body it has taken, and what it has left of that.
    taken: usize,
    left: Vec<u8>,
    omissions: Omissions,
    depth: usize,
    /// Whether the member of the outermost object that is being read is a list.
    in_list: bool,
    /// A long string whose end has not come, with its stub still open.
    open: Option<Omission>,
    hasher: TextHasher,
}

impl Abridger {
    /// Where in the body the bytes for [`Self::read`] must begin.
    pub fn position(&self) -> usize {
        self.taken
    }

    /// How much memory it holds.
    pub fn bytes(&self) -> usize {
        self.left.len() + self.omissions.hashes.len()
    }

    /// Takes as much of `rest` as it can be sure of. `None` if the body must be read as it is.
    pub fn read(&mut self, mut rest: &[u8], is_whole: bool) -> Option<()> {
        if self.taken == 0 && !rest.trim_ascii_start().starts_with(b"{") {
            return None;
        }
        loop {
            let taken = match rest.first() {
                _ if self.open.is_some() => self.read_on(rest, is_whole)?,
                Some(b'"') => self.read_string(rest, is_whole)?,
                _ => self.read_structure(rest),
            };
            if taken == 0 {
                return (self.left.len() <= MAX_LEFT_BYTES.max(self.taken / 8)).then_some(());
            }
            self.taken += taken;
            rest = rest.get(taken..)?;
        }
    }

    /// The abridged body, once all of the whole one has been read.
    pub fn finish(self) -> (Vec<u8>, Omissions) {
        (self.left, self.omissions)
    }

    /// Like the next steps, returns how many bytes it took.
    fn read_structure(&mut self, rest: &[u8]) -> usize {
        let structure = rest.split(|&byte| byte == b'"').next().unwrap_or_default();
        for &byte in structure {
            match byte {
                b'{' | b'[' => {
                    self.in_list |= self.depth == 1 && byte == b'[';
                    self.depth += 1;
                }
                b'}' | b']' => {
                    self.depth = self.depth.saturating_sub(1);
                    self.in_list &= self.depth > 1;
                }
                _ => {}
            }
        }
        self.left.extend_from_slice(structure);
        structure.len()
    }

    /// Only hashing finds the string's end quickly, so that is undone if the string turns out to be short.
    fn read_string(&mut self, rest: &[u8], is_whole: bool) -> Option<usize> {
        let long = if self.in_list { LONG_IN_LIST_BYTES } else { LONG_STRING_BYTES };
        let hashed = self.omissions.hashes.len();
        let mut string = Omission { stub: self.left.len()..0, bytes: 0, text_bytes: 0 };
        let progress = self.hash(rest.get(1..)?, is_whole, &mut string)?;
        if string.bytes <= long {
            self.hasher.discard();
            self.omissions.hashes.truncate(hashed);
            let taken = if let Progress::Closed(end) = progress { end + 2 } else { 0 };
            self.left.extend_from_slice(rest.get(..taken)?);
            return Some(taken);
        }
        if rest.starts_with(BILLING_LINE) {
            return None;
        }
        let mut head = rest.get(..if rest.starts_with(DATA_URL) { DATA_URL_HEAD_BYTES + 8 } else { 1 })?;
        // It must not escape the stub's closing quote.
        while let Some(shorter) = head.strip_suffix(b"\\") {
            head = shorter;
        }
        self.left.extend_from_slice(head);
        string.bytes -= head.len() - 1;
        Some(1 + self.settle(string, progress))
    }

    fn read_on(&mut self, rest: &[u8], is_whole: bool) -> Option<usize> {
        let mut string = self.open.take()?;
        let progress = self.hash(rest, is_whole, &mut string)?;
        Some(self.settle(string, progress))
    }

    fn hash(&mut self, text: &[u8], is_whole: bool, string: &mut Omission) -> Option<Progress> {
        let progress = self.hasher.read(text, is_whole, &mut |piece| string.add(piece, &mut self.omissions.hashes))?;
        let (Progress::Closed(bytes) | Progress::Open(bytes)) = progress;
        string.bytes += bytes;
        Some(progress)
    }

    fn settle(&mut self, mut string: Omission, progress: Progress) -> usize {
        match progress {
            Progress::Open(taken) => {
                self.open = Some(string);
                taken
            }
            Progress::Closed(end) => {
                string.add(self.hasher.finish(), &mut self.omissions.hashes);
                self.left.push(b'"');
                string.stub.end = self.left.len();
                self.omissions.strings.push(string);
                end + 1
            }
        }
    }
}

impl Omission {
    fn add(&mut self, (hash, bytes): Piece, hashes: &mut Vec<u8>) {
        if bytes > 0 {
            hashes.extend(hash.to_le_bytes());
            self.text_bytes += bytes;
        }
    }
}
