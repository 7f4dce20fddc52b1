//! Reads a request as a model server does: renders it as one text, and cuts that into tokens. None of this is shared
//! with the picker, so that tests of the one against the other mean something.

use serde::Deserialize;
use serde_json::Value;
use usher_sim::Content;
use xxhash_rust::xxh3::xxh3_64;

pub const BLOCK_TOKENS: u32 = 16;
const MAX_TOKEN_LETTERS: usize = 6;
/// A part whose type has one of these words takes so many tokens, whatever its size.
const MEDIA: [&str; 4] = ["image", "audio", "video", "file"];
const MEDIA_TOKENS: usize = 1000;
const DEFAULT_OUTPUT_TOKENS: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
}

#[derive(Debug, Deserialize)]
pub struct Request {
    pub model: Option<String>,
    messages: Option<Vec<Value>>,
    tools: Option<Value>,
    prompt: Option<Value>,
    cache_salt: Option<String>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    pub kv_transfer_params: Option<Transfer>,
}

/// Which part of the request is this server's.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Transfer {
    pub do_remote_decode: bool,
    pub do_remote_prefill: bool,
}

#[derive(Debug, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

/// The token counts that a stream is to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counts {
    None,
    Total,
    /// Also in each event.
    Running,
}

impl Request {
    pub fn streamed(&self) -> bool {
        self.stream == Some(true)
    }

    pub fn counts(&self) -> Counts {
        match self.stream_options {
            Some(StreamOptions { include_usage: Some(true), continuous_usage_stats: Some(true) }) => Counts::Running,
            Some(StreamOptions { include_usage: Some(true), .. }) => Counts::Total,
            _ => Counts::None,
        }
    }

    /// The model never stops before its limit.
    pub fn output_tokens(&self) -> u32 {
        self.max_completion_tokens.or(self.max_tokens).unwrap_or(DEFAULT_OUTPUT_TOKENS).max(1)
    }

    /// Only whole blocks can be shared, and only under the same `model` and salt. `serial` must be the request's own.
    pub fn content(&self, api: Api, model: &str, serial: u64) -> Result<Content, &'static str> {
        let text = self.render(api)?;
        let mut tokens = 0;
        let mut block_start = 0;
        let mut end = 0;
        let mut ids = vec![];
        while end < text.len() {
            end += token_length(&text.as_bytes()[end..]);
            tokens += 1;
            if tokens % BLOCK_TOKENS == 0 {
                ids.push(xxh3_64(&text.as_bytes()[block_start..end]));
                block_start = end;
            }
        }
        let salt = xxh3_64(format!("{model:?}{:?}", self.cache_salt).as_bytes());
        Ok(Content::new(tokens, BLOCK_TOKENS, ids, serial).salted(salt))
    }

    fn render(&self, api: Api) -> Result<String, &'static str> {
        let mut text = String::new();
        if api == Api::Completions {
            append(&mut text, self.prompt.as_ref().ok_or("The request has no `prompt`.")?);
            return Ok(text);
        }
        self.tools.iter().for_each(|tools| text += &tools.to_string());
        for message in self.messages.as_ref().ok_or("The request has no `messages`.")? {
            for field in ["role", "content", "tool_calls"] {
                append(&mut text, &message[field]);
                text.push('\n');
            }
        }
        Ok(text + "assistant\n")
    }
}

fn append(text: &mut String, value: &Value) {
    match value {
        Value::Null => {}
        Value::String(string) => *text += string,
        Value::Array(parts) => parts.iter().for_each(|part| append(text, part)),
        Value::Object(part) if part.contains_key("text") => append(text, &value["text"]),
        Value::Object(_) if value["type"].as_str().is_some_and(|kind| MEDIA.iter().any(|it| kind.contains(it))) => {
            // Five digits and their space are one token.
            let mut rng = fastrand::Rng::with_seed(xxh3_64(value.to_string().as_bytes()));
            text.extend((0..MEDIA_TOKENS).map(|_| format!(" {:05}", rng.u16(..))));
        }
        other => *text += &format!(" {other}"),
    }
}

/// A token is a few letters or digits, or one other byte, with the space before it if there is one.
fn token_length(text: &[u8]) -> usize {
    let space = usize::from(text.len() > 1 && text[0] == b' ');
    let letters =
        text[space..].iter().take(MAX_TOKEN_LETTERS).take_while(|b| b.is_ascii_alphanumeric() || !b.is_ascii());
    space + letters.count().max(1)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn content(api: Api, body: Value) -> Content {
        serde_json::from_value::<Request>(body).unwrap().content(api, "sim", 0).unwrap()
    }

    #[test]
    fn a_short_word_or_a_token_id_is_one_token() {
        for (prompt, tokens) in [(json!("Hello, wonderful world "), 6), (json!([1, 22, 333]), 3), (json!(""), 1)] {
            assert_eq!(content(Api::Completions, json!({ "prompt": prompt })).tokens(), tokens, "{prompt}");
        }
    }

    #[test]
    fn an_image_is_a_thousand_tokens_of_its_own() {
        let image = |url: String| {
            content(Api::Completions, json!({"prompt": {"type": "image_url", "image_url": {"url": url}}}))
        };
        assert_eq!(image("a/".repeat(100_000)).tokens(), 1000);
        assert_ne!(image("a".into()), image("b".into()));
    }

    #[test]
    fn text_in_parts_is_the_same_prompt_unless_the_salt_differs() {
        let chat = |text: Value, salt: &str| {
            content(Api::Chat, json!({"messages": [{"role": "user", "content": text}], "cache_salt": salt}))
        };
        let text = "word ".repeat(50);
        assert_eq!(chat(json!(text), "a"), chat(json!([{"type": "text", "text": text}]), "a"));
        assert_ne!(chat(json!(text), "a"), chat(json!(text), "b"));
    }
}
