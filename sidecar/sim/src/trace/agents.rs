//! Agent traces: a JSON file for each conversation.

use std::time::Duration;

use serde::{Deserialize, de::IgnoredAny};

use super::{
    Reading,
    record::{Flaw, deserialize_ids, deserialize_seconds, deserialize_token_count, from_json},
};
use crate::{Content, Turn};

/// A conversation ends at its first prompt that is longer: the modelled engine could not serve it.
const MAX_PROMPT_TOKENS: u32 = 200_000;
const MIN_THINK_SECONDS: f64 = 0.05;
const BLOCK_TOKENS: u32 = 64;

#[derive(Deserialize)]
struct Conversation {
    block_size: Option<Tokens>,
    requests: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(try_from = "Fields")]
enum Entry {
    Request {
        input: u32,
        output: u32,
        think_seconds: f64,
        calls_tool: bool,
        hash_ids: Vec<u64>,
    },
    /// Such as the summary of a sub-agent's work.
    Other,
}

#[derive(Deserialize)]
struct Fields {
    r#in: Option<Tokens>,
    out: Option<Tokens>,
    #[serde(default, deserialize_with = "deserialize_seconds")]
    think_time: f64,
    #[serde(default)]
    stop: serde_json::Value,
    #[serde(default, deserialize_with = "deserialize_ids")]
    hash_ids: Vec<u64>,
}

#[derive(Deserialize)]
struct Tokens(#[serde(deserialize_with = "deserialize_token_count")] u32);

impl TryFrom<Fields> for Entry {
    type Error = &'static str;

    fn try_from(fields: Fields) -> Result<Self, Self::Error> {
        if fields.hash_ids.is_empty() {
            return Ok(Self::Other);
        }
        Ok(Self::Request {
            input: fields.r#in.ok_or("missing field `in`")?.0,
            output: fields.out.ok_or("missing field `out`")?.0,
            think_seconds: fields.think_time,
            calls_tool: fields.stop == "tool_use",
            hash_ids: fields.hash_ids,
        })
    }
}

/// Whether JSON text is a conversation, even a broken one, rather than JSON Lines.
pub(super) fn recognises(text: &str) -> bool {
    #[derive(Deserialize)]
    struct Outline {
        requests: Option<IgnoredAny>,
    }
    match serde_json::Deserializer::from_str(text).into_iter::<Outline>().next() {
        Some(Ok(first)) => first.requests.is_some(),
        _ => text.contains("\"requests\""),
    }
}

pub(super) fn parse(text: &str, reading: &Reading) -> Result<Vec<Turn>, Flaw> {
    let Conversation { block_size, requests } = from_json(text, 1)?;
    let block_tokens = block_size.map_or(BLOCK_TOKENS, |Tokens(size)| size);
    let turns = (0..).zip(requests).filter_map(|(serial, entry)| {
        let Entry::Request { input, output, think_seconds, calls_tool, hash_ids } = entry else { return None };
        Some(Turn {
            pause: Duration::from_secs_f64(think_seconds.min(reading.max_pause.as_secs_f64()).max(MIN_THINK_SECONDS)),
            prompt: Content::new(input, block_tokens, hash_ids, serial).answered_by_tool_call(calls_tool),
            output_tokens: output,
        })
    });
    Ok(turns.take_while(|turn| turn.prompt.tokens() <= MAX_PROMPT_TOKENS).collect())
}
