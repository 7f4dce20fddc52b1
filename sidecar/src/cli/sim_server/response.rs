//! Responses in OpenAI's forms, whole or as server-sent events.

use std::{convert::Infallible, time::UNIX_EPOCH};

use futures::{StreamExt as _, stream};
use http::{StatusCode, header::CONTENT_TYPE};
use serde_json::{Value, json};
use tokio::sync::watch;
use warp::reply::{Reply as _, Response};

use super::{
    machine::Output,
    request::{Api, Counts},
};

/// Each is one token, also when it comes back in the next turn.
const WORDS: [&str; 8] = [" This", " reply", " comes", " from", " a", " mock", " model", "."];

#[derive(Debug)]
pub struct Completion {
    pub api: Api,
    pub serial: u64,
    pub model: String,
    /// Whether another server is to decode.
    pub hands_over: bool,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
}

impl Completion {
    pub async fn whole(self, mut output: watch::Receiver<Output>) -> Response {
        while output.changed().await.is_ok() {}
        let text: String = (0..self.output_tokens).map(word).collect();
        let mut body = self.envelope(false);
        body["choices"] = match self.api {
            Api::Chat => choices("message", json!({"role": "assistant", "content": text}), true),
            Api::Completions => choices("text", text.into(), true),
        };
        body["usage"] = self.usage(*output.borrow());
        if self.hands_over {
            body["kv_transfer_params"] = json!({"do_remote_prefill": true, "remote_num_tokens": self.prompt_tokens});
        }
        warp::reply::json(&body).into_response()
    }

    /// As with vLLM, the headers leave at once, and the body with the first token unless it `opens_early`.
    pub fn stream(self, output: watch::Receiver<Output>, counts: Counts, opens_early: bool) -> Response {
        let opening = stream::iter(opens_early.then(|| Ok(": ping\n\n".to_owned())));
        let chunks = stream::unfold((self, output, 0), move |(response, mut output, sent)| async move {
            let made = *output.wait_for(|output| output.tokens > sent).await.ok()?;
            let mut events: String = (sent..made.tokens).map(|index| response.token_event(index, counts)).collect();
            if made.tokens == response.output_tokens {
                if counts != Counts::None {
                    events += &response.usage_event(made);
                }
                events += "data: [DONE]\n\n";
            }
            Some((Ok::<_, Infallible>(events), (response, output, made.tokens)))
        });
        events(warp::reply::stream(opening.chain(chunks)))
    }

    /// Breaks off at the first token.
    pub fn broken(self, mut output: watch::Receiver<Output>) -> Response {
        let failure = async move {
            let _ = output.changed().await;
            Err::<String, _>(std::io::Error::other("a simulated fault"))
        };
        events(warp::reply::stream(stream::once(failure)))
    }

    fn token_event(&self, index: u32, counts: Counts) -> String {
        let mut chunk = self.envelope(true);
        let last = index + 1 == self.output_tokens;
        chunk["choices"] = match self.api {
            Api::Chat if index == 0 => choices("delta", json!({"role": "assistant", "content": word(0)}), last),
            Api::Chat => choices("delta", json!({"content": word(index)}), last),
            Api::Completions => choices("text", word(index).into(), last),
        };
        if counts == Counts::Running {
            let input = self.prompt_tokens;
            let output = index + 1;
            chunk["usage"] =
                json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output});
        }
        format!("data: {chunk}\n\n")
    }

    fn usage_event(&self, output: Output) -> String {
        let mut chunk = self.envelope(true);
        chunk["usage"] = self.usage(output);
        format!("data: {chunk}\n\n")
    }

    fn envelope(&self, streamed: bool) -> Value {
        let (prefix, object) = match self.api {
            Api::Chat if streamed => ("chatcmpl", "chat.completion.chunk"),
            Api::Chat => ("chatcmpl", "chat.completion"),
            Api::Completions => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{:016x}", self.serial);
        json!({"id": id, "object": object, "created": unix_time(), "model": self.model, "choices": []})
    }

    fn usage(&self, output: Output) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": output.tokens,
            "total_tokens": self.prompt_tokens + output.tokens,
            "prompt_tokens_details": {"cached_tokens": output.cached_tokens},
        })
    }
}

fn events(body: impl warp::Reply) -> Response {
    warp::reply::with_header(body, CONTENT_TYPE, "text/event-stream").into_response()
}

fn word(index: u32) -> &'static str {
    WORDS[index as usize % WORDS.len()]
}

fn choices(field: &str, value: Value, last: bool) -> Value {
    json!([{"index": 0, field: value, "finish_reason": last.then_some("length")}])
}

pub fn unix_time() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// An error, in vLLM's form.
#[derive(Debug)]
pub struct Failure(pub StatusCode, pub String);

impl Failure {
    pub fn bad_request(message: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, message.to_string())
    }

    /// As vLLM reports an error that comes after the headers have left.
    pub fn in_a_200(streamed: bool) -> Response {
        let body = Self(StatusCode::INTERNAL_SERVER_ERROR, "A simulated fault.".into()).body();
        if streamed {
            events(format!("data: {body}\n\ndata: [DONE]\n\n"))
        } else {
            warp::reply::json(&body).into_response()
        }
    }

    fn body(&self) -> Value {
        let Self(status, message) = self;
        let kind = format!("{}Error", status.canonical_reason().unwrap_or_default().replace(' ', ""));
        json!({"error": {"message": message, "type": kind, "param": null, "code": status.as_u16()}})
    }

    pub fn no_such_model(name: &str) -> Self {
        Self(StatusCode::NOT_FOUND, format!("The model `{name}` does not exist."))
    }
}

impl warp::Reply for Failure {
    fn into_response(self) -> Response {
        warp::reply::with_status(warp::reply::json(&self.body()), self.0).into_response()
    }
}
