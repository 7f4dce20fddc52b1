//! All that differs between the APIs of model servers: their routes, and their names for the parts of a request, for
//! the members of a response, and for the events of a stream. The code that reads those is the same for every API.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use crate::{Api, engines::ENGINES, json};

/// The routes of OpenAI and Anthropic. A `*` stands for one part of a path, or at the end for any rest.
const ROUTES: &[(&str, Api)] = &[
    ("/v1/chat/completions", Api::Chat),
    ("/v1/completions", Api::Completions),
    ("/v1/responses", Api::Responses),
    ("/v1/responses/*", Api::Auxiliary),
    ("/v1/messages", Api::Messages),
    ("/v1/messages/count_tokens", Api::Auxiliary),
    ("/v1/embeddings", Api::Prompt),
    ("/v1/models", Api::Auxiliary),
    ("/v1/models/*", Api::Auxiliary),
    ("/health", Api::Auxiliary),
    ("/v1/audio/transcriptions", Api::Opaque),
    ("/v1/audio/translations", Api::Opaque),
    ("/v1/audio/speech", Api::Opaque),
    ("/v1/images/generations", Api::Media),
    ("/v1/images/edits", Api::Media),
    ("/v1/videos", Api::Media),
    ("/v1/videos/*", Api::Auxiliary),
    ("/v1/realtime", Api::Opaque),
];

/// What any OpenAI-compatible service has under its base URL.
pub(crate) const COMMON_ROUTES: [&str; 4] = ["/chat/completions", "/completions", "/embeddings", "/responses"];

/// The last parts of other paths that need no engine, such as those of admin routes. They must not wait in the queue.
const AUXILIARY_ENDS: [&str; 12] = [
    "render",
    "input_tokens",
    "abort_request",
    "load_lora_adapter",
    "unload_lora_adapter",
    "reset_prefix_cache",
    "flush_cache",
    "sleep",
    "wake_up",
    "pause",
    "resume",
    "ping",
];

/// What servers keep under ids: the part of a path before an id, and the routes that stand in an id's place.
const COLLECTIONS: [(&str, &[&str]); 4] = [
    ("/responses/", &["render", "input_tokens", "compact"]),
    ("/v1/videos/", &["sync"]),
    ("/v1/images/", &["generations", "edits", "variations"]),
    ("/v1/meshes/", &[]),
];

/// What makes up a prompt, in the order that chat templates render it. These cover OpenAI's chat, completions,
/// responses and embeddings, Anthropic's messages, and the own routes of vLLM, SGLang, TGI, Triton and llama.cpp.
pub const TOOL_FIELDS: [&str; 3] = ["tools", "functions", "documents"];
pub const SYSTEM_FIELDS: [&str; 2] = ["system", "instructions"];
pub const PROMPT_FIELDS: [&str; 8] =
    ["messages", "input", "prompt", "inputs", "input_ids", "token_ids", "text_input", "text"];
pub const MEDIA_FIELDS: [&str; 4] = ["image_data", "audio_data", "video_data", "prompt_embeds"];
/// Servers share no cache between requests that differ in one of these.
pub const SEED_FIELDS: [&str; 4] = ["cache_salt", "extra_key", "lora_path", "chat_template"];

/// The first that a request has, by itself or in its `sampling_params`, is the limit on its response.
pub const MAX_TOKENS_FIELDS: [&str; 4] = ["max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens"];
/// The types of the parts of a message that hold text.
pub const TEXT_PARTS: [&str; 3] = ["text", "input_text", "output_text"];
/// The types of the parts that hold media.
pub const MEDIA_PARTS: [&str; 9] =
    ["image", "input_image", "audio", "video", "input_video", "file", "input_file", "base64", "computer_screenshot"];
/// These too, and vLLM also takes each as the key of a part that has no type.
pub const MEDIA_KEYS: [&str; 9] = [
    "image_url",
    "audio_url",
    "video_url",
    "input_audio",
    "image_embeds",
    "audio_embeds",
    "video_embeds",
    "prompt_embeds",
    "multimodal_data",
];

/// Claude Code opens its system prompt with a line that begins so, and changes at each request.
pub const BILLING_LINE: &[u8] = b"\"x-anthropic-billing-header";
/// A string that begins so is media if it names its encoding within so many bytes.
pub const DATA_URL: &[u8] = b"\"data:";
pub const DATA_URL_HEAD_BYTES: usize = 128;

/// The reasons to stop, and the types of an item, that show a call of a tool.
pub(crate) const TOOL_CALLS: [&[u8]; 3] = [br#""tool_calls""#, br#""tool_use""#, br#""function_call""#];

/// Another path is taken for the first of these that it ends with.
fn routes() -> impl Iterator<Item = &'static (&'static str, Api)> {
    ROUTES.iter().chain(ENGINES.iter().flat_map(|engine| engine.routes))
}

/// The paths that the gateway forwards by default.
pub fn default_paths() -> impl Iterator<Item = &'static str> {
    routes().map(|&(path, _)| path)
}

impl Api {
    pub fn of(method: &str, path: &str) -> Self {
        let path = decode(path);
        let path = path.trim_end_matches('/');
        let last = path.rsplit('/').next().unwrap_or_default();
        // SGLang takes a PUT for a POST.
        if !matches!(method, "POST" | "PUT") || id_in_decoded(path).is_some() {
            return Self::Auxiliary;
        }
        let listed = routes().find(|(route, _)| path.ends_with(route));
        listed.map_or(if AUXILIARY_ENDS.contains(&last) { Self::Auxiliary } else { Self::Opaque }, |&(_, api)| api)
    }

    /// Whether the engine caches the start of the body's prompt.
    pub fn has_prompt(self) -> bool {
        !matches!(self, Self::Opaque | Self::Media | Self::Auxiliary)
    }

    /// Whether one pod could prefill the request for another.
    pub fn generates(self) -> bool {
        self.has_prompt() && self != Self::Prompt
    }

    /// Whether a stream has token counts only if its `stream_options` ask for them.
    pub(crate) fn has_stream_options(self) -> bool {
        matches!(self, Self::Chat | Self::Completions | Self::GenerateChoices | Self::Tokens)
    }

    /// The members that keep a prefill pod from streaming its response, and from storing it.
    pub fn prefill_only(self) -> &'static str {
        match self {
            Self::Responses => r#""stream":false,"stream_options":null,"store":false"#,
            _ => r#""stream":false,"stream_options":null"#,
        }
    }

    /// An error as an event of this API's stream. It first ends any event that the server left unfinished.
    pub fn error_event(self, kind: &str, code: &str, message: &str) -> String {
        let error = serde_json::json!({"message": message, "type": kind, "param": null, "code": code});
        if matches!(self, Self::Chat | Self::Completions) {
            return format!("\n\ndata: {}\n\n", serde_json::json!({"error": error}));
        }
        // Anthropic's clients read `error`, and those of OpenAI's responses read `code` and `message`.
        let event = serde_json::json!({"type": "error", "error": error, "code": code, "message": message});
        format!("\n\nevent: error\ndata: {event}\n\n")
    }
}

/// What an event's type means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EventKind {
    Start,
    KeepAlive,
    Output,
    ToolCall,
    Other,
    Last,
    Error,
}

impl EventKind {
    pub fn of(name: &[u8]) -> Self {
        match name {
            b"error" | b"response.failed" => Self::Error,
            b"response.completed" | b"response.incomplete" | b"message_stop" => Self::Last,
            b"response.created" | b"message_start" => Self::Start,
            b"response.function_call_arguments.done" | b"response.custom_tool_call_input.done" => Self::ToolCall,
            b"ping" | b"keepalive" => Self::KeepAlive,
            b"content_block_start" | b"content_block_stop" => Self::Other,
            _ if name.starts_with(b"response.") && !name.ends_with(b".delta") => Self::Other,
            _ => Self::Output,
        }
    }
}

/// A member of a response, or of one event of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ResponseField {
    /// A whole response inside an event.
    Envelope,
    Usage,
    /// Another object with counts.
    Counts,
    /// An object inside one of those two.
    Details,
    Count(CountKind),
    Id,
    Model,
    Choices,
    Index,
    Delta,
    ToolCalls,
    Function,
    /// The items of a response in OpenAI's responses API.
    Items,
    ItemType,
    Text,
    StopReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CountKind {
    Prompt,
    /// Anthropic's API leaves out of this what was read from the cache or written to it.
    Input,
    CacheRead,
    CacheWritten,
    Cached,
    /// llama.cpp's second word for the same.
    CachedInTimings,
    Output,
    Total,
}

impl json::Field for ResponseField {
    fn named(parent: Option<Self>, name: &[u8]) -> Option<Self> {
        use ResponseField::*;
        Some(match (parent, name) {
            (None, b"choices") => Choices,
            (None | Some(Choices), b"index") => Index,
            (None | Some(Choices), b"delta") | (Some(Choices), b"message") => Delta,
            (None | Some(Choices | Delta), b"finish_reason" | b"stop_reason") => StopReason,
            (None | Some(Choices), b"text" | b"content" | b"generated_text" | b"text_output") => Text,
            (Some(Envelope), b"content") => Text,
            (Some(Delta), b"tool_calls") => ToolCalls,
            (Some(Delta), b"role" | b"type" | b"signature" | b"stop_sequence") => return None,
            (Some(Delta), _) | (Some(Function), b"arguments") => Text,
            (Some(ToolCalls), b"function") => Function,
            (None, b"response" | b"message") => Envelope,
            (None | Some(Envelope), b"id") => Id,
            (None | Some(Envelope), b"model") => Model,
            (None | Some(Envelope), b"output") => Items,
            (Some(Items), b"type") => ItemType,
            (None, b"usage") => Usage,
            (None, b"meta_info" | b"timings" | b"details" | b"meta") | (Some(Envelope), b"usage") => Counts,
            (Some(Usage | Counts), b"prompt_tokens_details" | b"input_tokens_details" | b"billed_units") => Details,
            (None | Some(Usage | Counts | Details), _) => Count(CountKind::named(name)?),
            _ => return None,
        })
    }

    fn is_container(self) -> bool {
        use ResponseField::*;
        matches!(self, Envelope | Usage | Counts | Details | Choices | Delta | ToolCalls | Function | Items)
    }
}

impl CountKind {
    fn named(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"prompt_tokens" | b"tokens_evaluated" | b"prompt_eval_count" | b"input_length" => Self::Prompt,
            b"input_tokens" => Self::Input,
            b"cache_read_input_tokens" => Self::CacheRead,
            b"cache_creation_input_tokens" => Self::CacheWritten,
            b"cached_tokens" => Self::Cached,
            b"cache_n" => Self::CachedInTimings,
            b"completion_tokens" | b"output_tokens" | b"tokens_predicted" | b"eval_count" | b"generated_tokens" => {
                Self::Output
            }
            b"total_tokens" => Self::Total,
            _ => return None,
        })
    }
}

/// The id of the stored response, the job or the file that a path names.
pub(crate) fn id_in(path: &str) -> Option<String> {
    id_in_decoded(&decode(path)).map(String::from)
}

pub(crate) fn is_realtime(path: &str) -> bool {
    decode(path).trim_end_matches('/').ends_with("/realtime")
}

/// The model that a path names. In OpenAI's route the name may have slashes.
pub(crate) fn model_in(path: &str) -> Option<String> {
    let path = decode(path);
    let (version, rest) = path.trim_end_matches('/').split_once("/models/")?;
    if version.ends_with("/v2") { rest.split('/').next() } else { Some(rest) }.map(String::from)
}

/// An entry for the list of models, of which no server has given the details.
pub fn model_entry(id: &str) -> serde_json::Value {
    serde_json::json!({"id": id, "object": "model", "created": 0, "owned_by": "usher"})
}

/// A path that may be logged: the id of a stored response can be enough to read it.
pub(crate) fn redacted(path: &str) -> Cow<'_, str> {
    id_in(path).map_or(path.into(), |id| decode(path).replacen(&id, "{id}", 1).into())
}

fn id_in_decoded(path: &str) -> Option<&str> {
    // Nearly every path has none, and to test for that takes a fraction of the time of a split.
    COLLECTIONS.iter().filter(|(collection, _)| path.contains(collection)).find_map(|(collection, routes)| {
        let id = path.split_once(collection)?.1.split('/').find(|part| !part.is_empty());
        id.filter(|id| !routes.contains(id))
    })
}

/// A server decodes a path before it looks for the route.
pub(crate) fn decode(path: &str) -> Cow<'_, str> {
    percent_decode_str(path).decode_utf8_lossy()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_route_is_taken_for_its_own_api_however_it_is_spelt() {
        for &(route, api) in routes() {
            let path = route.replace('*', "x");
            for spelt in [format!("/openai{path}/"), path.replace('e', "%65"), path] {
                let is_posted = !route.starts_with("/v1/models/");
                assert_eq!(Api::of(if is_posted { "POST" } else { "GET" }, &spelt), api, "{spelt}");
            }
        }
        assert_eq!([Api::of("PUT", "/generate"), Api::of("POST", "/sleep")], [Api::Generate, Api::Auxiliary]);
    }

    #[test]
    fn the_id_of_a_response_is_found_and_hidden_however_it_is_spelt() {
        for path in ["/v1/responses/resp_1/cancel", "/v1/%72esponses%2Fresp%5f1/cancel"] {
            assert_eq!(id_in(path).as_deref(), Some("resp_1"));
            assert_eq!(redacted(path), "/v1/responses/{id}/cancel");
        }
        assert_eq!(["/v1/responses/", "/v1/responses/input_tokens"].map(id_in), [None, None]);
        assert_eq!(
            ["/v1/images/7f/content", "/v1/images/edits"].map(redacted),
            ["/v1/images/{id}/content", "/v1/images/edits"]
        );
    }
}
