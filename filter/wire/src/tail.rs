//! What can be learnt from the last bytes of a model server's response.

use memchr::memmem;
use serde::{Deserialize, Serialize};

use crate::errors;

/// The token counts in a response.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The whole prompt, cached tokens included.
    pub prompt_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
}

/// The end of a response, however it was cut into chunks.
#[derive(Clone, Debug, Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    /// Servers put at most timings and a few small fields after the usage.
    pub const BYTES: usize = 4096;

    pub fn push(&mut self, chunk: &[u8]) {
        // Trimming only at twice the size keeps the copying linear.
        if self.0.len() > 2 * Self::BYTES {
            self.0.drain(..self.0.len() - Self::BYTES);
        }
        self.0.extend_from_slice(&chunk[chunk.len().saturating_sub(Self::BYTES)..]);
    }

    /// The last `usage` object, in the shape of OpenAI's chat or responses API or of Anthropic's.
    pub fn usage(&self) -> Usage {
        const KEY: &[u8] = br#""usage""#;
        // Generated text cannot match the key, since its quotes are escaped.
        let mut objects = memmem::rfind_iter(&self.0, KEY).filter_map(|at| {
            let value = self.0[at + KEY.len()..].trim_ascii_start().strip_prefix(b":")?;
            Counts::deserialize(&mut serde_json::Deserializer::from_slice(value)).ok()
        });
        objects.next().map(Usage::from).unwrap_or_default()
    }

    pub(crate) fn calls_tool(&self) -> bool {
        names_tool_call(&self.0)
    }

    /// Whether the response ends with the frame that closes a WebSocket.
    pub(crate) fn closes_websocket(&self) -> bool {
        const CLOSE: u8 = 0x88;
        (0..=125).any(|length: u8| {
            let frame = self.0.len().checked_sub(usize::from(length) + 2).and_then(|start| self.0.get(start..));
            frame.is_some_and(|frame| frame.starts_with(&[CLOSE, length]))
        })
    }

    /// Tells "the model does not exist" from a 404 for a wrong path.
    pub fn mentions_model(&self) -> bool {
        errors::is_model_not_found(&self.0)
    }
}

/// Whether some JSON gives the call of a tool as its reason to stop, or as the type of an item.
pub(crate) fn names_tool_call(json: &[u8]) -> bool {
    const VALUES: [&[u8]; 3] = [br#""tool_calls""#, br#""tool_use""#, br#""function_call""#];
    // The same words are also keys, which a response may have with no call.
    let mut values = memchr::memchr_iter(b':', json).map(|colon| json[colon + 1..].trim_ascii_start());
    values.any(|value| VALUES.iter().any(|name| value.starts_with(name)))
}

#[derive(Deserialize)]
struct Counts {
    prompt_tokens: Option<u32>,
    input_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    output_tokens: Option<u32>,
    prompt_tokens_details: Option<Details>,
    input_tokens_details: Option<Details>,
    cache_read_input_tokens: Option<u32>,
    cache_creation_input_tokens: Option<u32>,
}

#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<u32>,
}

impl From<Counts> for Usage {
    fn from(counts: Counts) -> Self {
        // Anthropic's `input_tokens` leaves out what was read from the cache or written to it.
        let apart = [counts.cache_read_input_tokens, counts.cache_creation_input_tokens];
        let input = counts.input_tokens.map(|tokens| apart.into_iter().flatten().fold(tokens, u32::saturating_add));
        let details = counts.prompt_tokens_details.or(counts.input_tokens_details);
        Self {
            prompt_tokens: counts.prompt_tokens.or(input),
            cached_tokens: details.and_then(|details| details.cached_tokens).or(counts.cache_read_input_tokens),
            output_tokens: counts.completion_tokens.or(counts.output_tokens),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tail(response: &str, chunk: usize) -> Tail {
        let mut tail = Tail::default();
        response.as_bytes().chunks(chunk).for_each(|chunk| tail.push(chunk));
        tail
    }

    #[test]
    fn each_api_gives_the_same_counts_however_the_response_is_cut() {
        let usages = [
            r#"{"prompt_tokens":100,"completion_tokens":7,"prompt_tokens_details":{"cached_tokens":64}}"#,
            r#"{"input_tokens": 100, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 64}}"#,
            r#"{"input_tokens":30,"cache_read_input_tokens":64,"cache_creation_input_tokens":6,"output_tokens":7}"#,
        ];
        let expected = Usage { prompt_tokens: Some(100), cached_tokens: Some(64), output_tokens: Some(7) };
        for usage in usages {
            let response =
                "data: {\"usage\":null}\n\n".repeat(999) + &format!("data: {{\"usage\" : {usage}}}\n\ndata: [DONE]");
            for chunk in [1, 7, 5000, response.len()] {
                assert_eq!(tail(&response, chunk).usage(), expected, "{usage} in chunks of {chunk}");
            }
        }
    }

    #[test]
    fn generated_text_and_odd_values_give_no_counts() {
        for response in
            [r#"{"text":"\"usage\":{\"prompt_tokens\":9}"}"#, r#"{"usage":{"prompt_tokens":-1}}"#, r#""usage""#]
        {
            assert_eq!(tail(response, 64).usage(), Usage::default(), "{response}");
        }
    }

    #[test]
    fn a_missing_model_is_told_from_a_missing_page() {
        assert!(tail(r#"{"error":{"message":"The model `a` does not exist."}}"#, 9).mentions_model());
        assert!(tail(r#"{"error":{"code":"model_not_found"}}"#, 9).mentions_model());
        assert!(!tail(r#"{"detail":"Not Found"}"#, 9).mentions_model());
        for id in ["resp_model_1", "The model `a` does not exist."] {
            let echo = format!(r#"{{"error":{{"message":"Response with id '{id}' not found.","code":404}}}}"#);
            assert!(!tail(&echo, 9).mentions_model(), "{id}");
        }
    }
}
