//! Finds chosen members in JSON that comes in chunks, and keeps nothing of the rest.
//!
//! It must see all that the engines' parser sees, which is more than valid JSON. So it follows only strings and brackets.

use std::{mem, ops::Range};

/// So much of a value's text is kept.
pub(crate) const TEXT_BYTES: usize = 2048;

/// The members that a [`Scanner`] looks for.
pub trait Field: Copy {
    /// The field that a member is, if it is wanted. `parent` is `None` in the outermost object.
    fn named(parent: Option<Self>, name: &[u8]) -> Option<Self>;
    /// Whether to look among the members of its object, or of the objects in its array.
    fn is_container(self) -> bool;
}

#[derive(Debug)]
pub struct Member<'a, F> {
    pub field: F,
    /// Where its name begins.
    pub start: usize,
    pub value: Range<usize>,
    /// The start of the value as it was written. Empty for a container whose members were looked at.
    pub text: &'a [u8],
}

impl<F> Member<'_, F> {
    /// The value as it was written, unless that is too long.
    pub fn whole(&self) -> Option<&[u8]> {
        (self.text.len() == self.value.len()).then_some(self.text)
    }

    pub fn number(&self) -> Option<u32> {
        let add = |sum: u32, byte: &u8| sum.checked_mul(10)?.checked_add(char::from(*byte).to_digit(10)?);
        self.text.iter().try_fold(0, add).filter(|_| !self.text.is_empty())
    }

    pub fn string(&self) -> Option<String> {
        serde_json::from_slice(self.whole()?).ok()
    }
}

#[derive(Clone, Debug)]
pub struct Scanner<F> {
    /// How many bytes came before the chunk in hand.
    offset: usize,
    state: State,
    containers: Vec<Container<F>>,
    /// The member that is being read if it is wanted, and where its name begins.
    member: Option<(F, usize)>,
    token: Token,
    /// The start of a token that began in an earlier chunk.
    kept: Vec<u8>,
    braces: Braces,
}

/// The outermost object.
#[derive(Clone, Copy, Debug, Default)]
pub struct Braces {
    pub opening: Option<usize>,
    pub closing: Option<usize>,
    pub has_members: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    BeforeRoot,
    /// Between two members, or two items of an array.
    Between,
    Name,
    BeforeValue,
    Value,
    Done,
}

#[derive(Clone, Debug)]
struct Container<F> {
    /// The parent of the members inside.
    field: Option<F>,
    /// Where the name and the value begin, unless this is the root or an item of an array.
    starts: Option<(usize, usize)>,
    is_array: bool,
}

impl<F> Default for Scanner<F> {
    fn default() -> Self {
        Self {
            offset: 0,
            state: State::BeforeRoot,
            containers: Vec::new(),
            member: None,
            token: Token::default(),
            kept: Vec::new(),
            braces: Braces::default(),
        }
    }
}

impl<F: Field> Scanner<F> {
    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn braces(&self) -> Braces {
        self.braces
    }

    /// Whether the document has ended, or has turned out not to be JSON.
    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    /// Gets ready for another document, and keeps its memory.
    pub fn restart(&mut self) {
        self.containers.clear();
        self.kept.clear();
        *self =
            Self { containers: mem::take(&mut self.containers), kept: mem::take(&mut self.kept), ..Self::default() };
    }

    /// Passes over so many bytes inside a value that has just opened, unless its members are wanted. Says whether it did.
    pub fn skip(&mut self, bytes: usize) -> bool {
        let skips = self.state == State::Value;
        self.offset += if skips { bytes } else { 0 };
        skips
    }

    /// Gives each wanted member to `found` when it ends.
    pub fn read(&mut self, chunk: &[u8], mut found: impl FnMut(Member<'_, F>)) {
        let mut at = 0;
        while let Some(&byte) = chunk.get(at) {
            let position = self.offset + at;
            at += match self.state {
                State::Done => break,
                State::Name | State::Value => self.read_token(&chunk[at..], position, &mut found),
                _ if byte.is_ascii_whitespace() => 1,
                State::BeforeRoot => self.open_root(byte, position),
                State::Between => self.read_sign(byte, position, &mut found),
                State::BeforeValue => self.open_value(byte, position),
            };
        }
        self.offset += chunk.len();
    }

    /// Like the next steps, returns how many bytes it took.
    fn open_root(&mut self, byte: u8, position: usize) -> usize {
        if matches!(byte, b'{' | b'[') {
            self.braces.opening = (byte == b'{').then_some(position);
            self.enter(Container { field: None, starts: None, is_array: byte == b'[' });
        } else if !"\u{feff}".as_bytes().contains(&byte) {
            self.state = State::Done;
        }
        1
    }

    fn read_sign(&mut self, byte: u8, position: usize, found: &mut impl FnMut(Member<'_, F>)) -> usize {
        let Some(&Container { field, starts, is_array }) = self.containers.last() else { return 1 };
        match byte {
            b'}' | b']' => {
                self.containers.pop();
                if let Some((field, (start, value))) = field.zip(starts) {
                    found(Member { field, start, value: value..position + 1, text: &[] });
                }
                if self.containers.is_empty() {
                    self.braces.closing = self.braces.opening.and(Some(position));
                    self.state = State::Done;
                }
            }
            b',' => {}
            b'{' if is_array => self.enter(Container { field, starts: None, is_array: false }),
            _ if is_array => return self.begin_token(State::Value, position),
            b'"' => return self.begin_token(State::Name, position),
            _ => {}
        }
        1
    }

    fn open_value(&mut self, byte: u8, position: usize) -> usize {
        match (byte, self.member) {
            (b':', _) => {}
            (b'{' | b'[', Some((field, start))) if field.is_container() => {
                self.member = None;
                self.enter(Container { field: Some(field), starts: Some((start, position)), is_array: byte == b'[' });
            }
            _ => return self.begin_token(State::Value, position),
        }
        1
    }

    fn enter(&mut self, container: Container<F>) {
        self.containers.push(container);
        self.state = State::Between;
    }

    fn begin_token(&mut self, state: State, start: usize) -> usize {
        self.state = state;
        self.token = Token { start, ..Token::default() };
        0
    }

    fn read_token(&mut self, bytes: &[u8], position: usize, found: &mut impl FnMut(Member<'_, F>)) -> usize {
        let end = self.token.end(bytes);
        let length = end.unwrap_or(bytes.len());
        let mut text = &bytes[..length.min(TEXT_BYTES - self.kept.len())];
        let is_wanted = self.state == State::Name || self.member.is_some();
        if is_wanted && (end.is_none() || !self.kept.is_empty()) {
            self.kept.extend_from_slice(text);
            text = &self.kept;
        }
        if end.is_none() {
            return length;
        }
        if self.state == State::Name {
            let parent = self.containers.last().and_then(|container| container.field);
            self.member = field_named(parent, text).map(|field| (field, self.token.start));
            self.braces.has_members = true;
            self.state = State::BeforeValue;
        } else {
            if let Some((field, start)) = self.member.take() {
                found(Member { field, start, value: self.token.start..position + length, text });
            }
            self.state = State::Between;
        }
        self.kept.clear();
        length
    }
}

fn field_named<F: Field>(parent: Option<F>, quoted: &[u8]) -> Option<F> {
    let name = quoted.get(1..quoted.len().saturating_sub(1))?;
    if name.contains(&b'\\') {
        return F::named(parent, serde_json::from_slice::<String>(quoted).ok()?.as_bytes());
    }
    F::named(parent, name)
}

/// A name, or a value with all that is inside it.
#[derive(Clone, Copy, Debug, Default)]
struct Token {
    start: usize,
    depth: u32,
    in_string: bool,
    is_escaped: bool,
}

impl Token {
    /// How many of the next `bytes` belong to the token, if it ends among them.
    fn end(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        while at < bytes.len() {
            if mem::take(&mut self.is_escaped) {
                at += 1;
                continue;
            }
            let rest = &bytes[at..];
            at += match (self.in_string, self.depth) {
                (true, _) => memchr::memchr2(b'"', b'\\', rest),
                (false, 0) => rest.iter().position(|&byte| is_sign(byte) || byte == b',' || byte.is_ascii_whitespace()),
                (false, _) => rest.iter().position(|&byte| is_sign(byte)),
            }?;
            match bytes[at] {
                b'\\' => self.is_escaped = true,
                b'"' => self.in_string = !self.in_string,
                b'{' | b'[' => self.depth = self.depth.saturating_add(1),
                // What follows a number or a word is not a part of it.
                _ if self.depth == 0 => return Some(at),
                _ => self.depth -= 1,
            }
            at += 1;
            if self.depth == 0 && !self.in_string {
                return Some(at);
            }
        }
        None
    }
}

fn is_sign(byte: u8) -> bool {
    matches!(byte, b'"' | b'{' | b'}' | b'[' | b']')
}
