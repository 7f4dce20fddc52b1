//! Hashes the text of a JSON string a block at a time, with its escapes resolved. Nothing is allocated.

use wide::u8x32;
use xxhash_rust::xxh3::xxh3_64;

pub const BLOCK_BYTES: u32 = 512;
const BLOCK: usize = BLOCK_BYTES as usize;
/// So many bytes are searched for quotes and escapes at once.
const WINDOW: usize = 64;
/// Each stretch of plain text is copied as a whole window, so the work on one window reads this far.
const REACH: usize = 2 * WINDOW;

/// The hash and length of up to [`BLOCK_BYTES`] of a string.
pub type Piece = (u64, u32);

/// How far into its source a string was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Its closing quote is here.
    Closed(usize),
    /// The rest must come again, with what follows it.
    Open(usize),
}

#[derive(Debug)]
pub struct TextHasher {
    /// The part of the string that has not been hashed, with room to write past a block.
    text: [u8; BLOCK + REACH],
    length: usize,
}

impl Default for TextHasher {
    fn default() -> Self {
        Self { text: [0; BLOCK + REACH], length: 0 }
    }
}

impl TextHasher {
    /// Reads on from inside a string, and gives each full block to `found`. `None` if an escape is invalid, or if
    /// the source `is_whole` and the string has no end.
    #[inline]
    pub fn read(&mut self, source: &[u8], is_whole: bool, found: &mut impl FnMut(Piece)) -> Option<Progress> {
        match self.read_windows(source, found)? {
            Progress::Open(at) if is_whole => {
                let rest = source.get(at..)?;
                let mut padded = [b'"'; 2 * REACH];
                padded[..rest.len()].copy_from_slice(rest);
                match self.read_windows(&padded, found)? {
                    Progress::Closed(end) if end < rest.len() => Some(Progress::Closed(at + end)),
                    _ => None,
                }
            }
            progress => Some(progress),
        }
    }

    /// What is left of a string that has closed, which may be nothing. The next string can then be read.
    #[inline]
    pub fn finish(&mut self) -> Piece {
        let length = std::mem::take(&mut self.length);
        (xxh3_64(&self.text[..length]), length as u32)
    }

    /// Forgets the string that is being read.
    pub fn discard(&mut self) {
        self.length = 0;
    }

    fn read_windows(&mut self, source: &[u8], found: &mut impl FnMut(Piece)) -> Option<Progress> {
        let text = &mut self.text;
        let mut length = self.length;
        let mut start = 0;
        let mut end = None;
        while let Some(reach) = source.get(start..).and_then(<[u8]>::first_chunk::<REACH>).filter(|_| end.is_none()) {
            let mut signs = signs(reach);
            let mut from = 0;
            while from < WINDOW {
                let at = signs.trailing_zeros() as usize;
                text[length..length + WINDOW].copy_from_slice(&reach[from..from + WINDOW]);
                length += at - from;
                if signs == 0 {
                    from = WINDOW;
                } else if reach[at] == b'"' {
                    end = Some(start + at);
                    break;
                } else {
                    let (read, written) = unescape(&reach[at..], &mut text[length..])?;
                    from = at + read;
                    length += written;
                    signs &= u64::MAX.unbounded_shl(from as u32);
                }
            }
            start += from;
            if length >= BLOCK {
                found((xxh3_64(&text[..BLOCK]), BLOCK_BYTES));
                text.copy_within(BLOCK.., 0);
                length -= BLOCK;
            }
        }
        self.length = length;
        Some(end.map_or(Progress::Open(start), Progress::Closed))
    }
}

/// A bit for each quote and backslash in the first window.
#[inline]
fn signs(reach: &[u8; REACH]) -> u64 {
    let (halves, _) = reach.as_chunks();
    let of = |half: [u8; 32]| {
        let half = u8x32::from_array(half);
        u64::from((half.simd_eq(u8x32::splat(b'"')) | half.simd_eq(u8x32::splat(b'\\'))).to_bitmask())
    };
    of(halves[0]) | of(halves[1]) << 32
}

/// Resolves the escape at the start of `source`, and says how many bytes it read and wrote.
#[inline]
fn unescape(source: &[u8], text: &mut [u8]) -> Option<(usize, usize)> {
    /// A table, because a branch for each letter cannot be predicted.
    const ESCAPED: [u8; 256] = {
        let mut table = [0; 256];
        let mut byte = 0;
        while byte < table.len() {
            table[byte] = match byte as u8 {
                b'n' => b'\n',
                b't' => b'\t',
                b'r' => b'\r',
                b'b' => 0x08,
                b'f' => 0x0c,
                itself => itself,
            };
            byte += 1;
        }
        table
    };
    text[0] = match *source.get(1)? {
        b'u' => return unescape_unicode(source, text),
        letter => ESCAPED[usize::from(letter)],
    };
    Some((2, 1))
}

#[inline]
fn unescape_unicode(source: &[u8], text: &mut [u8]) -> Option<(usize, usize)> {
    let first = code_unit(source)?;
    let low = || code_unit(&source[6..]).filter(|second| (0xdc00..0xe000).contains(second));
    let (read, code) = match (0xd800..0xdc00).contains(&first).then(low).flatten() {
        Some(second) => (12, 0x10000 + ((first - 0xd800) << 10) + (second - 0xdc00)),
        None => (6, first),
    };
    // Half a pair is what a client gets by cutting a string in the middle of an emoji. Servers accept it.
    Some((read, char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER).encode_utf8(text).len()))
}

#[inline]
fn code_unit(source: &[u8]) -> Option<u32> {
    const NOT_HEX: u32 = 1 << 16;
    /// A table, because a branch on digit or letter cannot be predicted.
    const HEX: [u32; 256] = {
        let mut table = [NOT_HEX; 256];
        let mut byte = 0;
        while byte < table.len() {
            if let Some(digit) = (byte as u8 as char).to_digit(16) {
                table[byte] = digit;
            }
            byte += 1;
        }
        table
    };
    let [b'\\', b'u', digits @ ..] = source.first_chunk::<6>()? else { return None };
    let code = digits.iter().fold(0, |code, &digit| code << 4 | HEX[usize::from(digit)]);
    (code < NOT_HEX).then_some(code)
}
