//! Knows a conversation by its first message, which every later turn repeats.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    apis::BILLING_LINE,
    json::{self, Member, Scanner},
};

/// A shorter first message, such as "Hi", is shared by many conversations, so the system prompt counts with it.
const TELLING_BYTES: usize = 24;
/// The search stops within so many bytes of the message's end.
const STEP_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Field {
    Messages,
    System,
    Role,
    Content,
    /// The text or the media of one part.
    Part,
}

impl json::Field for Field {
    fn named(parent: Option<Self>, name: &[u8]) -> Option<Self> {
        match (parent, name) {
            (None, b"messages" | b"input") => Some(Self::Messages),
            (None, b"system" | b"instructions") => Some(Self::System),
            (Some(Self::Messages), b"role") => Some(Self::Role),
            (Some(Self::Messages), b"content") => Some(Self::Content),
            // Clients move `cache_control` to the newest message, and switch between a string and a part of one.
            (Some(Self::Content | Self::System), _) if name != b"type" && name != b"cache_control" => Some(Self::Part),
            _ => None,
        }
    }

    fn is_container(self) -> bool {
        matches!(self, Self::Messages | Self::System | Self::Content)
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Text {
    hash: u64,
    bytes: usize,
}

#[derive(Debug, Default)]
struct Opening {
    /// The parts of the content that is being read.
    parts: Text,
    /// Of the message that is being read. Either may come first.
    content: Option<Text>,
    is_system: Option<bool>,
    system: u64,
    first: Option<Text>,
}

/// A hash that is the same for each turn of a conversation. The start of a body will do, if the first message is in it.
pub(super) fn hash(body: &[u8]) -> Option<u64> {
    let mut scanner = Scanner::default();
    let mut opening = Opening::default();
    for chunk in body.chunks(STEP_BYTES) {
        scanner.read(chunk, |member| opening.add(&member, body));
        if let Some(first) = opening.first.filter(|first| first.bytes >= TELLING_BYTES) {
            return Some(first.hash);
        }
    }
    Some(opening.first?.hash ^ opening.system)
}

impl Opening {
    fn add(&mut self, member: &Member<'_, Field>, body: &[u8]) {
        if member.field != Field::Role
            && !matches!(member.text, b"" | b"null")
            && !member.text.starts_with(BILLING_LINE)
        {
            let text = body.get(member.value.clone()).unwrap_or_default();
            self.parts = Text { hash: xxh3_64_with_seed(text, self.parts.hash), bytes: self.parts.bytes + text.len() };
        }
        match member.field {
            Field::Part => {}
            Field::Role => self.is_system = Some(matches!(member.text, b"\"system\"" | b"\"developer\"")),
            Field::Content => self.content = Some(std::mem::take(&mut self.parts)),
            Field::System => self.system ^= std::mem::take(&mut self.parts).hash,
            Field::Messages => {
                self.first = self.first.or(Some(std::mem::take(&mut self.parts)).filter(|it| it.bytes > 0))
            }
        }
        if let Some((content, is_system)) = self.content.zip(self.is_system) {
            self.content = None;
            self.is_system = None;
            match self.first {
                None if is_system => self.system ^= content.hash,
                None => self.first = Some(content),
                Some(_) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    const QUESTION: &str = "Why are there two tides a day?";

    fn hash(body: Value) -> Option<u64> {
        super::hash(body.to_string().as_bytes())
    }

    #[test]
    fn each_turn_has_the_hash_of_the_first_however_it_is_written() {
        let part = json!([{"type": "text", "text": QUESTION, "cache_control": {"type": "ephemeral"}}]);
        let turns = [
            json!({"input": QUESTION}),
            json!({"system": "It is 10:02.", "messages": [{"role": "user", "content": part}]}),
            json!({"messages": [
                {"role": "system", "content": "It is 10:03."},
                {"role": "user", "content": QUESTION},
                {"role": "assistant", "content": "The moon."},
            ]}),
        ]
        .map(hash);
        assert!(turns[0].is_some() && turns == [turns[0]; 3], "{turns:?}");
        assert_ne!(turns[0], hash(json!({"input": QUESTION.replace("two", "no")})));
        assert_eq!(hash(json!({"prompt": QUESTION})), None);
    }

    #[test]
    fn a_short_first_message_is_told_apart_by_its_system_prompt() {
        let greeting = |billing: &str, system: &str| {
            let system = [&format!("x-anthropic-billing-header: {billing}"), system].map(|text| json!({"text": text}));
            hash(json!({"messages": [{"role": "user", "content": "Hi"}], "system": system}))
        };
        assert_eq!(greeting("1", "You are a poet."), greeting("2", "You are a poet."));
        assert_ne!(greeting("1", "You are a poet."), greeting("1", "You are a lawyer."));
    }
}
