//! The part of a line between its braces.

use std::borrow::Cow;

use crate::name::name_length;

/// The labels of a sample: text that is known to be well formed, and is taken apart on demand.
#[derive(Clone, Copy, Debug, Default)]
pub struct Labels<'a>(&'a str);

impl<'a> Labels<'a> {
    /// Reads from after the opening brace, and returns what follows the closing one too.
    pub(crate) fn parse(text: &'a str) -> Option<(Self, &'a str)> {
        let mut rest = text;
        while next_pair(&mut rest).is_some() {}
        Some((Self(&text[..text.len() - rest.len()]), rest.trim_ascii_start().strip_prefix('}')?))
    }

    /// Names and values, in the line's order.
    pub fn iter(self) -> impl Iterator<Item = (&'a str, Cow<'a, str>)> {
        self.escaped().map(|(name, value)| (name, unescape(value)))
    }

    pub fn get(self, name: &str) -> Option<Cow<'a, str>> {
        self.escaped().find(|pair| pair.0 == name).map(|(_, value)| unescape(value))
    }

    fn escaped(self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let mut rest = self.0;
        std::iter::from_fn(move || next_pair(&mut rest))
    }
}

/// Takes `name="value",` off the front of `text`.
fn next_pair<'a>(text: &mut &'a str) -> Option<(&'a str, &'a str)> {
    let rest = text.trim_ascii_start();
    let (name, rest) = rest.split_at_checked(name_length(rest.as_bytes())).filter(|(name, _)| !name.is_empty())?;
    let rest = rest.trim_ascii_start().strip_prefix('=')?.trim_ascii_start().strip_prefix('"')?;
    let (value, rest) = rest.split_at_checked(closing_quote(rest.as_bytes())?)?;
    let rest = rest.strip_prefix('"')?.trim_ascii_start();
    *text = rest.strip_prefix(',').unwrap_or(rest);
    Some((name, value))
}

fn closing_quote(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        at += memchr::memchr2(b'"', b'\\', text.get(at..)?)?;
        if text[at] == b'"' {
            return Some(at);
        }
        at += 2;
    }
}

fn unescape(value: &str) -> Cow<'_, str> {
    if !value.contains('\\') {
        return value.into();
    }
    let mut plain = String::with_capacity(value.len());
    let mut characters = value.chars();
    while let Some(character) = characters.next() {
        match (character == '\\').then(|| characters.next()).flatten() {
            None => plain.push(character),
            Some('n') => plain.push('\n'),
            Some(escaped @ ('"' | '\\')) => plain.push(escaped),
            // Not an escape: an exporter wrote a backslash as it was.
            Some(other) => plain.extend(['\\', other]),
        }
    }
    plain.into()
}
