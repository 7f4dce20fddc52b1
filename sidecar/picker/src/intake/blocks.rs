//! Turns the values of a prompt into blocks.

use usher_api::{
    apis::{BILLING_LINE, DATA_URL, DATA_URL_HEAD_BYTES, MEDIA_KEYS, MEDIA_PARTS, TEXT_PARTS},
    text::Piece,
};
use xxhash_rust::xxh3::xxh3_64;

use super::json::{Kind, Value};
use crate::base::{BLOCK_BYTES, MEDIA_BYTES, chain_hash};

/// A number in a prompt is a token id.
pub const LITERAL_BYTES: u32 = 4;
/// Past this many blocks none is cut short, or a list of tiny items would make a fingerprint larger than its body.
pub const MAX_SHORT_BLOCKS: usize = 4096;

/// What an engine drops of a text that begins with the billing line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Billing {
    #[default]
    Nothing,
    Line,
    Text,
}

/// Gathers pieces into blocks of at least [`BLOCK_BYTES`].
#[derive(Default)]
pub struct Blocks {
    pub done: Vec<Piece>,
    open: Piece,
    pub drops: Billing,
}

/// One hash for a whole value.
pub fn digest(value: Value<'_>) -> u64 {
    let mut blocks = Blocks::default();
    blocks.members_or_value(value);
    blocks.done.iter().fold(blocks.open.0, |hash, &(piece, _)| chain_hash(hash, piece))
}

impl Blocks {
    pub fn with_capacity(blocks: usize) -> Self {
        Self { done: Vec::with_capacity(blocks), ..Self::default() }
    }

    pub fn value(&mut self, value: Value<'_>) {
        match value.get("type") {
            // A text part is the same to the server as the bare string, and clients switch between the two.
            Some(kind)
                if kind.is_any(&TEXT_PARTS)
                    && let Some(text) = value.get("text") =>
            {
                self.value(text);
            }
            Some(kind) if kind.is_any(&MEDIA_PARTS) || kind.is_any(&MEDIA_KEYS) => self.media(value),
            None if is_untyped_media(value) => self.media(value),
            _ => self.members_or_value(value),
        }
    }

    pub fn media(&mut self, value: Value<'_>) {
        self.push((digest(value), MEDIA_BYTES));
    }

    /// The next turn of a conversation repeats whole messages, so a block ends with each.
    pub fn end_item(&mut self) {
        if self.done.len() < MAX_SHORT_BLOCKS {
            self.close();
        }
    }

    pub fn close(&mut self) {
        if self.open.1 > 0 {
            self.done.push(std::mem::take(&mut self.open));
        }
    }

    fn members_or_value(&mut self, value: Value<'_>) {
        match value.kind() {
            Kind::String if self.drops != Billing::Nothing && value.source().starts_with(BILLING_LINE) => {
                self.after_billing_line(value);
            }
            Kind::String => value.pieces().iter().for_each(|&piece| self.push(piece)),
            Kind::Literal => self.push((xxh3_64(value.source()), LITERAL_BYTES)),
            Kind::Array => value.children().for_each(|item| self.value(item)),
            Kind::Object => {
                // Clients move `cache_control` to the newest message at each turn, and add nulls to responses they
                // echo.
                let counts =
                    |(key, value): &(Value<'_>, Value<'_>)| !key.is("cache_control") && value.source() != b"null";
                let mut members: Vec<_> = value.members().filter(counts).collect();
                members.sort_by_key(|(key, _)| key.pieces());
                for (key, value) in members {
                    self.members_or_value(key);
                    self.value(value);
                }
            }
        }
    }

    fn push(&mut self, (hash, bytes): Piece) {
        self.open = (chain_hash(self.open.0, hash), self.open.1 + bytes);
        if self.open.1 >= BLOCK_BYTES {
            self.close();
        }
    }

    fn after_billing_line(&mut self, value: Value<'_>) {
        let text: String = serde_json::from_slice(value.source()).unwrap_or_default();
        let rest = text.split_once('\n').filter(|_| self.drops == Billing::Line).map_or("", |(_, rest)| rest);
        rest.as_bytes().chunks(BLOCK_BYTES as usize).for_each(|piece| self.push((xxh3_64(piece), piece.len() as u32)));
    }
}

/// A data URL is media wherever it stands. A tool's parameter that is named like media is not, and has a type.
fn is_untyped_media(value: Value<'_>) -> bool {
    match value.kind() {
        Kind::String => {
            let start = value.source().first_chunk::<DATA_URL_HEAD_BYTES>().filter(|start| start.starts_with(DATA_URL));
            start.is_some_and(|start| start.windows(8).any(|part| part == b";base64,"))
        }
        Kind::Object => {
            let is_media = |(key, value): (Value<'_>, Value<'_>)| {
                key.is_any(&MEDIA_KEYS) && value.source() != b"null" && value.get("type").is_none()
            };
            value.members().any(is_media)
        }
        Kind::Array | Kind::Literal => false,
    }
}
