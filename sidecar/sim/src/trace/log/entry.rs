//! One record of a gateway's log. Gateways differ in what they call its parts, and some write a body as a string.

use std::borrow::Cow;

use foldhash::HashMap;
use memchr::memmem;
use serde::Deserialize;
use serde_json::value::RawValue;
use usher_picker::{Prompt, intake::Body};

use crate::trace::{
    record::{deserialize_timestamp, deserialize_token_count},
    time::Timestamp,
};

/// In each list, the first that a record has counts.
const TIMES: [&str; 9] =
    ["startTime", "start_time", "request_time", "timestamp", "@timestamp", "time", "ts", "created_at", "created"];
const REQUESTS: [&str; 4] = ["proxy_server_request", "request_body", "request", "body"];
const RESPONSES: [&str; 2] = ["response_body", "response"];
const PROMPTS: [&str; 3] = ["messages", "prompt", "input"];
/// What LiteLLM writes in place of every prompt, if it is told to log none.
const REDACTED: &[u8] = b"redacted-by-litellm";

#[derive(Debug)]
pub struct Entry {
    pub timestamp: Timestamp,
    pub model: Option<String>,
    /// Empty if the log has none.
    pub prompt: Prompt,
    pub counts: Counts,
    pub max_output_tokens: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub prompt_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
}

/// Why a record is not replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Omission {
    NoRequest,
    Failed,
    Cached,
}

/// The members of a JSON object, unparsed.
#[derive(Debug, Default, Deserialize)]
pub struct Object<'a>(#[serde(borrow)] HashMap<Cow<'a, str>, &'a RawValue>);

impl<'a> Object<'a> {
    /// Whether it may be a record of a log, and so is none of another format.
    pub fn is_logged(&self) -> bool {
        !["hash_ids", "input_length", "requests"].iter().any(|name| self.0.contains_key(*name))
    }

    /// The records, if it is a page of them.
    pub fn records(&self) -> Option<Vec<&'a RawValue>> {
        ["data", "logs"].iter().find_map(|name| serde_json::from_str(self.get(name)?.get()).ok())
    }

    /// `text` is the whole record. An error names a field, and quotes no prompt.
    pub fn entry(&self, text: &str) -> Result<Result<Entry, Omission>, String> {
        let request =
            self.within(&REQUESTS, |it| it.has_prompt()).or_else(|| self.has_prompt().then(|| self.with_tools(text)));
        let mut counts = self.counts()?;
        if counts.output_tokens.is_none() {
            counts = self.counts_of_response()?.or(counts);
        }
        let status = self.text("status").or_else(|| self.text("status_code")).unwrap_or_default();
        if request.is_none() && counts.prompt_tokens.is_none() {
            return Ok(Err(Omission::NoRequest));
        } else if status == "failure" || status.parse().is_ok_and(|status: u16| status >= 400) {
            return Ok(Err(Omission::Failed));
        } else if self.text("cache_hit").is_some_and(|hit| hit.eq_ignore_ascii_case("true")) {
            return Ok(Err(Omission::Cached));
        }

        let (name, time) = (TIMES.iter().find_map(|name| Some((name, self.get(name)?))))
            .ok_or_else(|| format!("the request has no time in any of {}", TIMES.join(", ")))?;
        let timestamp = deserialize_timestamp(time).map_err(|error| format!("{name}: {}", plain(&error)))?;
        let request = request.filter(|request| memmem::find(request.as_bytes(), REDACTED).is_none());
        let asked = || Object::parse(request.as_deref()?)?.text("model");
        let model = self.text("model_group").or_else(|| self.text("model")).or_else(asked);
        let body = request.as_ref().and_then(|request| Body::parse(request.as_bytes()));
        let prompt = body.as_ref().map(|body| body.fingerprint(model.as_deref(), false).0).unwrap_or_default();
        Ok(Ok(Entry {
            timestamp,
            model,
            prompt,
            counts,
            max_output_tokens: body.and_then(|it| it.max_output_tokens()),
        }))
    }

    fn parse(text: &'a str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    /// LiteLLM writes an empty object, in quotes or not, for what it does not keep.
    fn get(&self, name: &str) -> Option<&'a RawValue> {
        self.0.get(name).copied().filter(|value| !["null", "{}", r#""{}""#, r#""""#].contains(&value.get()))
    }

    fn text(&self, name: &str) -> Option<String> {
        Some(unquoted(self.get(name)?).into())
    }

    fn has_prompt(&self) -> bool {
        PROMPTS.iter().any(|name| self.get(name).is_some())
    }

    /// The text of the first member with one of these names that `is_it`, or whose `body` is.
    fn within(&self, names: &[&str], is_it: fn(&Object) -> bool) -> Option<Cow<'a, str>> {
        names.iter().filter_map(|name| self.get(name)).map(unquoted).find_map(|text| {
            let object = Object::parse(&text)?;
            if is_it(&object) { Some(text.clone()) } else { Some(object.within(&["body"], is_it)?.into_owned().into()) }
        })
    }

    /// LiteLLM keeps the tools apart from the messages.
    fn with_tools<'t>(&self, text: &'t str) -> Cow<'t, str> {
        let tools = self.get("model_parameters").and_then(|it| Object::parse(it.get())?.get("tools"));
        let both = tools.zip(self.get("messages"));
        both.map_or(text.into(), |(tools, messages)| format!(r#"{{"tools":{tools},"messages":{messages}}}"#).into())
    }

    /// Its own, or those of its `usage`. Anthropic counts what was cached apart from the rest.
    fn counts(&self) -> Result<Counts, String> {
        let count = |name: &str| {
            let count = self.get(name).map(deserialize_token_count).transpose();
            count.map_err(|error| format!("{name}: {}", plain(&error)))
        };
        let read = count("cache_read_input_tokens")?;
        let cached = read.unwrap_or(0) + count("cache_creation_input_tokens")?.unwrap_or(0);
        let in_details =
            |name| deserialize_token_count(Object::parse(self.get(name)?.get())?.get("cached_tokens")?).ok();
        let own = Counts {
            prompt_tokens: count("prompt_tokens")?.or(count("input_tokens")?.map(|new| new + cached)),
            cached_tokens: ["prompt_tokens_details", "input_tokens_details"].into_iter().find_map(in_details).or(read),
            output_tokens: count("completion_tokens")?.or(count("output_tokens")?),
        };
        let usage = self.get("usage").map(unquoted);
        Ok(own.or(usage.as_deref().and_then(Object::parse).map_or(Ok(own), |usage| usage.counts())?))
    }

    fn counts_of_response(&self) -> Result<Counts, String> {
        if let Some(response) = self.within(&RESPONSES, |it| it.get("usage").is_some()) {
            return Object::parse(&response).unwrap_or_default().counts();
        }
        let stream = RESPONSES.iter().find_map(|name| self.text(name)).unwrap_or_default();
        let events = stream.lines().filter_map(|line| Object::parse(line.strip_prefix("data:")?));
        // Two of the APIs wrap some of their events' counts.
        let unwrapped = |event: Object<'_>| {
            let inner = ["message", "response"].iter().find_map(|name| Object::parse(event.get(name)?.get()));
            inner.as_ref().unwrap_or(&event).counts()
        };
        events.map(unwrapped).try_fold(Counts::default(), |earlier, counts| Ok(counts?.or(earlier)))
    }
}

impl Counts {
    fn or(self, other: Self) -> Self {
        Self {
            prompt_tokens: self.prompt_tokens.or(other.prompt_tokens),
            cached_tokens: self.cached_tokens.or(other.cached_tokens),
            output_tokens: self.output_tokens.or(other.output_tokens),
        }
    }
}

/// The text of a string, and the JSON of any other value.
fn unquoted(value: &RawValue) -> Cow<'_, str> {
    let string =
        Some(value.get()).filter(|json| json.starts_with('"')).and_then(|json| serde_json::from_str(json).ok());
    string.map_or(value.get().into(), Cow::Owned)
}

/// Without its position, which is not one in the file.
fn plain(error: &serde_json::Error) -> String {
    error.to_string().split(" at line ").next().unwrap_or_default().into()
}
