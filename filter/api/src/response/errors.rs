//! The errors that model servers write: OpenAI's, Anthropic's, and those of vLLM, SGLang, TGI and llama.cpp.

use serde_json::Value;

use crate::engines::ENGINES;

/// The status of an error that gives none.
pub const UNKNOWN: u16 = 500;
/// The status of a stream that stops before its last event.
pub const CUT_SHORT: u16 = 502;

/// The code with which OpenAI refuses a prompt for its length.
const TOO_LONG: &str = "context_length_exceeded";

/// Whether JSON that begins with these bytes is an error.
pub fn is_error(json: &[u8]) -> bool {
    let says_error = |key| first_member(json, key).and_then(text) == Some(b"error");
    first_member(json, b"error").is_some_and(|value| value.starts_with(b"{") || value.starts_with(b"\""))
        || says_error(b"object")
        || says_error(b"type")
}

/// The status that an error would have had as a response.
pub fn status(json: &[u8]) -> u16 {
    let whole: Value = serde_json::from_slice(json).unwrap_or_default();
    let field = |name: &'static str| [innermost(&whole), &whole].into_iter().filter_map(move |error| error.get(name));
    let numbers = ["code", "http_status_code", "status"].into_iter().flat_map(field);
    let number = numbers.filter_map(Value::as_u64).find(|status| (400..600).contains(status));
    let kinds = ["type", "error_type"].into_iter().flat_map(field).filter_map(Value::as_str);
    number.map(|status| status as u16).or(kinds.filter_map(status_of_kind).next()).unwrap_or(UNKNOWN)
}

/// Whether an error says that the prompt is longer than the model takes. An older vLLM says so with a 500.
pub fn is_too_long(json: &[u8]) -> bool {
    let mut all = ENGINES.iter().flat_map(|engine| engine.too_long).chain([&TOO_LONG]);
    all.any(|words| memchr::memmem::find(json, words.as_bytes()).is_some())
}

/// Whether an error says that the server lacks the request's rank. A client cannot choose how a message begins.
pub fn is_no_such_rank(json: &[u8]) -> bool {
    let whole: Value = serde_json::from_slice(json).unwrap_or_default();
    let message = innermost(&whole).get("message").and_then(Value::as_str).unwrap_or_default();
    ENGINES.iter().filter_map(|engine| engine.no_such_rank).any(|start| message.starts_with(start))
}

/// Whether the body of a 404 says that `model` does not exist, and not some other that the client has named. Its message
/// may quote the client, but does not begin with the client's words.
pub fn is_model_not_found(json: &[u8], model: &str) -> bool {
    const QUOTES: [char; 3] = ['`', '\'', '"'];
    let whole: Value = serde_json::from_slice(json).unwrap_or_default();
    let error = innermost(&whole);
    let field = |name| error.get(name).and_then(Value::as_str);
    let message = field("message").or(field("detail")).or(error.as_str()).unwrap_or_default();
    let subjects = ["the model ", "model ", "request for unknown model"];
    let is_about_a_model = field("code") == Some("model_not_found")
        || subjects.iter().any(|subject| message.to_ascii_lowercase().starts_with(subject));
    let quoted = message.split_once(QUOTES).and_then(|(_, rest)| rest.rsplit_once(QUOTES));
    is_about_a_model && quoted.is_none_or(|(name, _)| name == model)
}

/// What follows `{"key":`, if the JSON begins so.
pub fn first_member<'a>(json: &'a [u8], key: &[u8]) -> Option<&'a [u8]> {
    let rest =
        json.strip_prefix(b"{")?.trim_ascii_start().strip_prefix(b"\"")?.strip_prefix(key)?.strip_prefix(b"\"")?;
    Some(rest.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start())
}

/// The string that the JSON begins with, if that has no escapes.
pub fn text(json: &[u8]) -> Option<&[u8]> {
    json.strip_prefix(b"\"")?.split(|&byte| byte == b'"').next()
}

fn innermost(whole: &Value) -> &Value {
    whole.pointer("/response/error").or(whole.get("error")).unwrap_or(whole)
}

fn status_of_kind(kind: &str) -> Option<u16> {
    match kind {
        "invalid_request_error" | "BadRequestError" => Some(400),
        "validation" => Some(422),
        "generation" => Some(424),
        "rate_limit_error" | "overloaded" => Some(429),
        "overloaded_error" => Some(529),
        _ => None,
    }
}
