//! A JSON reader that keeps the hashes of strings instead of the strings.
//!
//! Nearly all of a prompt is text, and all that the picker wants of text is its hash. This reader finds the escapes
//! with vector instructions and hashes a block at a time from one small buffer, so it allocates nothing for a string.
//! It is no validator: it lets through some things that a model server will refuse.

use std::ops::Range;

use wide::u8x32;
use xxhash_rust::xxh3::xxh3_64;

use crate::base::BLOCK_BYTES;

/// A body that nests deeper is routed on load.
pub const MAX_DEPTH: usize = 128;

/// A body with more keys and values is routed on load. This bounds the reader's memory at about 50 MB.
pub const MAX_VALUES: usize = 1_500_000;

const BLOCK: usize = BLOCK_BYTES as usize;
const WINDOW: usize = 32;

/// The hash and length of up to [`BLOCK_BYTES`] of a string, with its escapes resolved.
pub type Piece = (u64, u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Object,
    Array,
    String,
    /// A number, `true`, `false` or `null`.
    Literal,
}

/// Values in the order in which they begin. An object's children are its keys and values in turn.
#[derive(Debug)]
pub struct Document<'a> {
    source: &'a [u8],
    nodes: Vec<Node>,
    pieces: Vec<Piece>,
}

#[derive(Debug)]
struct Node {
    kind: Kind,
    source: Range<u32>,
    pieces: Range<u32>,
    /// The index of the first node that is not inside this one.
    next: u32,
}

impl<'a> Document<'a> {
    pub fn parse(source: &'a [u8]) -> Option<Self> {
        u32::try_from(source.len()).ok()?;
        let document =
            Self { source, nodes: Vec::with_capacity(64), pieces: Vec::with_capacity(64 + source.len() / BLOCK) };
        let at = if source.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
        let mut reader = Reader { document, at, text: [0; BLOCK + 2 * WINDOW] };
        reader.value(0)?;
        reader.peek().is_none().then_some(reader.document)
    }

    pub fn root(&self) -> Value<'_> {
        Value { document: self, index: 0 }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Value<'a> {
    document: &'a Document<'a>,
    index: u32,
}

impl<'a> Value<'a> {
    fn node(self) -> &'a Node {
        &self.document.nodes[self.index as usize]
    }

    pub fn kind(self) -> Kind {
        self.node().kind
    }

    pub fn span(self) -> Range<usize> {
        widen(&self.node().source)
    }

    /// The value's bytes, as they were written.
    pub fn source(self) -> &'a [u8] {
        &self.document.source[self.span()]
    }

    /// The pieces of every string in this value. A string has at least one.
    pub fn pieces(self) -> &'a [Piece] {
        &self.document.pieces[widen(&self.node().pieces)]
    }

    /// Whether the value is the short string `text`, however it was escaped.
    #[inline]
    pub fn is(self, text: &str) -> bool {
        let same = |&(hash, bytes): &Piece| bytes as usize == text.len() && hash == xxh3_64(text.as_bytes());
        self.kind() == Kind::String && matches!(self.pieces(), [piece] if same(piece))
    }

    /// The same for any of several. The length of the value rules most of them out.
    pub fn is_any(self, texts: &[&str]) -> bool {
        let [(_, bytes)] = *self.pieces() else { return false };
        texts.iter().any(|text| text.len() == bytes as usize && self.is(text))
    }

    pub fn children(self) -> impl Iterator<Item = Self> {
        let within = move |index: u32| (index < self.node().next).then_some(Self { index, ..self });
        std::iter::successors(within(self.index + 1), move |child| within(child.node().next))
    }

    /// The keys and values of an object.
    pub fn members(self) -> impl Iterator<Item = (Self, Self)> {
        let mut children = self.children().take_while(move |_| self.kind() == Kind::Object);
        std::iter::from_fn(move || children.next().zip(children.next()))
    }

    /// Of repeated keys the last counts, as it does for the model servers. A `null` is as good as absent.
    pub fn get(self, key: &str) -> Option<Self> {
        let (_, value) = self.members().filter(|(name, _)| name.is(key)).last()?;
        (value.source() != b"null").then_some(value)
    }
}

fn widen(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

struct Reader<'a> {
    document: Document<'a>,
    at: usize,
    /// The unhashed end of the string being read, with room to write a whole window past a block.
    text: [u8; BLOCK + 2 * WINDOW],
}

impl Reader<'_> {
    /// The next byte that is not white space.
    fn peek(&mut self) -> Option<u8> {
        let rest = self.document.source.get(self.at..)?.trim_ascii_start();
        self.at = self.document.source.len() - rest.len();
        rest.first().copied()
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    fn value(&mut self, depth: usize) -> Option<Kind> {
        let kind = match self.peek()? {
            b'{' => Kind::Object,
            b'[' => Kind::Array,
            b'"' => Kind::String,
            _ => Kind::Literal,
        };
        let index = self.document.nodes.len();
        let start = self.at as u32;
        let piece = self.document.pieces.len() as u32;
        if depth > MAX_DEPTH || index >= MAX_VALUES {
            return None;
        }
        self.document.nodes.push(Node { kind, source: start..start, pieces: piece..piece, next: 0 });
        match kind {
            Kind::Object => self.list(b'}', |reader| {
                (reader.value(depth + 1)? == Kind::String && reader.eat(b':')).then(|| reader.value(depth + 1))?
            }),
            Kind::Array => self.list(b']', |reader| reader.value(depth + 1)),
            Kind::String => self.string(),
            Kind::Literal => self.literal(),
        }?;
        let next = self.document.nodes.len() as u32;
        let pieces = self.document.pieces.len() as u32;
        let node = &mut self.document.nodes[index];
        node.source.end = self.at as u32;
        node.pieces.end = pieces;
        node.next = next;
        Some(kind)
    }

    fn list(&mut self, close: u8, mut item: impl FnMut(&mut Self) -> Option<Kind>) -> Option<()> {
        self.at += 1;
        if self.eat(close) {
            return Some(());
        }
        loop {
            item(self)?;
            if !self.eat(b',') {
                return self.eat(close).then_some(());
            }
        }
    }

    fn literal(&mut self) -> Option<()> {
        let rest = self.document.source[self.at..].iter();
        let length = rest.take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte)).count();
        self.at += length;
        (length > 0).then_some(())
    }

    fn string(&mut self) -> Option<()> {
        let source = self.document.source;
        let text = &mut self.text;
        let pieces = &mut self.document.pieces;
        let mut at = self.at + 1;
        let mut length = 0;
        let first_piece = pieces.len();
        loop {
            // Copy a whole window, then keep as much of it as is plain text.
            let rest = source.get(at..)?;
            let window = if let Some(window) = rest.first_chunk() { window } else { &pad(rest) };
            text[length..length + WINDOW].copy_from_slice(window);
            let window = u8x32::from_array(*window);
            let special = window.simd_eq(u8x32::splat(b'"')) | window.simd_eq(u8x32::splat(b'\\'));
            let plain = special.to_bitmask().trailing_zeros() as usize;
            let mut ended = false;
            if plain < WINDOW {
                at += plain;
                length += plain;
                ended = *source.get(at)? == b'"';
                // Escapes come in runs when a client writes a non-Latin script as ASCII.
                while source.get(at) == Some(&b'\\') && length < BLOCK + WINDOW {
                    let (read, written) = unescape(&source[at..], &mut text[length..])?;
                    at += read;
                    length += written;
                }
            } else {
                at += WINDOW;
                length += WINDOW;
            }
            if length >= BLOCK {
                pieces.push((xxh3_64(&text[..BLOCK]), BLOCK_BYTES));
                text.copy_within(BLOCK.., 0);
                length -= BLOCK;
            }
            if ended {
                break;
            }
        }
        if length > 0 || pieces.len() == first_piece {
            pieces.push((xxh3_64(&text[..length]), length as u32));
        }
        self.at = at + 1;
        Some(())
    }
}

/// Fills the last window with quotes. Were this inlined, the compiler might read every window a byte at a time.
#[cold]
#[inline(never)]
fn pad(rest: &[u8]) -> [u8; WINDOW] {
    std::array::from_fn(|i| rest.get(i).copied().unwrap_or(b'"'))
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
