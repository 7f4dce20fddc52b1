//! A JSON reader that keeps the hashes of strings instead of the strings.
//!
//! Nearly all of a prompt is text, and all that the picker wants of text is its hash. This is no validator: it lets through
//! some things that a model server will refuse.

use std::{iter::Peekable, ops::Range};

use usher_api::{
    request::{Omissions, Omitted},
    text::{BLOCK_BYTES, Piece, Progress, TextHasher},
};
use xxhash_rust::xxh3::xxh3_64;

/// A body that nests deeper is routed on load.
pub const MAX_DEPTH: usize = 128;

/// A body with more keys and values is routed on load. This bounds the reader's memory at about 50 MB.
pub const MAX_VALUES: usize = 1_500_000;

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
    pub fn parse(source: &'a [u8], omissions: &Omissions) -> Option<Self> {
        u32::try_from(source.len()).ok()?;
        let document = Self {
            source,
            nodes: Vec::with_capacity(64),
            pieces: Vec::with_capacity(64 + source.len() / BLOCK_BYTES as usize),
        };
        let at = if source.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
        let mut reader =
            Reader { document, at, hasher: TextHasher::default(), omitted: omissions.strings().peekable() };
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

struct Reader<'a, O: Iterator> {
    document: Document<'a>,
    at: usize,
    hasher: TextHasher,
    /// The strings that the filter has hashed.
    omitted: Peekable<O>,
}

impl<'o, O: Iterator<Item = (Range<usize>, Omitted<'o>)>> Reader<'_, O> {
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
        let Document { source, pieces, .. } = &mut self.document;
        if let Some((span, omitted)) = self.omitted.next_if(|(span, _)| span.start == self.at) {
            pieces.extend(omitted);
            self.at = span.end;
            return (span.start < span.end && span.end <= source.len()).then_some(());
        }
        let first_piece = pieces.len();
        let Progress::Closed(end) = self.hasher.read(&source[self.at + 1..], true, &mut |piece| pieces.push(piece))?
        else {
            return None;
        };
        pieces.extend(Some(self.hasher.finish()).filter(|&(_, bytes)| bytes > 0 || pieces.len() == first_piece));
        self.at += end + 2;
        Some(())
    }
}
