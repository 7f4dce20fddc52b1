//! What happens to a request before the picker sees it: its model is rewritten, it is given a priority and a tenant,
//! and its prompt is fingerprinted. This takes time in proportion to the body, so it needs no lock.

mod classify;
mod models;
mod rewrite;
mod stored;

use std::{ops::Range, sync::Arc};

use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use self::{
    classify::{Classifier, Trusted},
    models::ModelRule,
    rewrite::{Match, ModelMatch, Rewrite, Rule, Target},
    stored::{ResponseKey, Storage},
};
use crate::{
    Fallback, Generation, Prompt, Request, RequestDetails,
    kv::Session,
    prompt::{Body, Outline},
};

pub const RANK_HEADER: &str = "x-data-parallel-rank";
pub const SESSION_HEADER: &str = "x-session-id";
/// Claude Code's and Codex's. Unlike [`SESSION_HEADER`], they mean nothing to an engine.
pub const CONVERSATION_HEADERS: [&str; 2] = ["x-claude-code-session-id", "session-id"];

/// The last parts of the paths on which a server runs the prompt. On others, such as `/tokenize`, it caches nothing.
const INFERENCE_ROUTES: [&str; 14] = [
    "completions",
    "responses",
    "embeddings",
    "messages",
    "generate",
    "generate_stream",
    "completion",
    "invocations",
    "batch",
    "chat",
    "embedding",
    "encode",
    "classify",
    "pooling",
];

/// The operator's rules.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Intake {
    pub classifier: Classifier,
    /// Oldest first.
    pub rewrites: Vec<Rewrite>,
}

/// A request as a front end has it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Raw<'a> {
    /// The path, without its query.
    pub path: &'a str,
    /// At least the headers that [`Classifier::headers`] names, in lower case.
    pub headers: &'a [(String, String)],
    /// Empty if the front end does not have the body.
    pub body: &'a [u8],
    pub body_bytes: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Prepared {
    pub request: Request,
    /// The model as the client named it.
    pub asked_model: Option<Arc<str>>,
    /// Bytes of the body to replace, and the JSON that replaces them.
    pub edit: Option<(Range<usize>, String)>,
    /// Whether the response should carry token counts.
    pub expects_usage: bool,
}

/// What is known of a request and its pool beyond [`Raw`]. This type may grow, which that one may not.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Setting<'a> {
    /// Empty if unknown.
    pub method: &'a str,
    /// The model, if something other than a JSON body names it.
    pub named_model: Option<&'a str>,
    /// Whether that name is beyond the reach of an edit, so that no rewrite or fallback applies.
    pub name_is_fixed: bool,
    /// Whether the body is a form with a file.
    pub is_upload: bool,
    /// Whether the engines keep Claude Code's billing line in their prompts. vLLM does not.
    pub keeps_billing_line: bool,
    pub models: &'a [ModelRule],
}

/// [`Prepared`], and what that has no place for.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Inspected {
    pub prepared: Prepared,
    pub details: RequestDetails,
    /// Where the model's name stands in a JSON body, quotes included.
    pub model_span: Option<Range<usize>>,
    pub outline: Outline,
    pub storage: Storage,
}

impl Intake {
    /// `roll` is a random number, which chooses among the targets of a rewrite.
    pub fn prepare(&self, raw: Raw<'_>, roll: u64) -> Prepared {
        self.inspect(raw, Setting::default(), roll).prepared
    }

    pub fn inspect(&self, raw: Raw<'_>, setting: Setting<'_>, roll: u64) -> Inspected {
        let (priority, tenant) = self.classifier.classify(raw.headers);
        let mut request = Request { body_bytes: raw.body_bytes, priority, tenant, ..Request::default() };
        let mut details = RequestDetails::of(setting.method, raw.path);
        let body = Body::parse(raw.body);
        let header = |name: &str| raw.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str());
        let rank = header(RANK_HEADER).or_else(|| body.as_ref()?.rank());
        details.rank = rank.map(|rank| rank.trim().parse().unwrap_or(u16::MAX));
        let session = body.as_ref().and_then(Body::session);
        details.session = session.as_deref().or(header(SESSION_HEADER)).map(|id| Session::of(id).key());
        let named = session
            .as_deref()
            .into_iter()
            .chain([SESSION_HEADER].into_iter().chain(CONVERSATION_HEADERS).filter_map(header));
        details.conversation =
            named.filter(|id| !id.is_empty()).map(|id| xxh3_64_with_seed(id.as_bytes(), tenant)).next();

        let (in_body, model_span) = body.as_ref().and_then(Body::model).unzip();
        let asked_model: Option<Arc<str>> = in_body.as_deref().or(setting.named_model).map(Arc::from);
        let editable = asked_model.as_deref().filter(|_| model_span.is_some() || !setting.name_is_fixed);
        let target = editable.and_then(|asked| {
            let target = rewrite::target(&self.rewrites, asked, roll).or(self.classifier.rewrite(raw.headers));
            target.filter(|&target| target != asked)
        });
        let edit = model_span.clone().zip(target.map(|target| serde_json::Value::from(target).to_string()));
        request.model = target.map(Arc::from).or_else(|| asked_model.clone());

        let route = raw.path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        let inference = body.as_ref().filter(|_| INFERENCE_ROUTES.contains(&route));
        let fingerprint = |model: Option<&str>| match inference {
            Some(body) => body.fingerprint(model, setting.keeps_billing_line),
            None => (if setting.is_upload { Prompt::upload() } else { Prompt::default() }, Outline::default()),
        };
        let (prompt, outline) = fingerprint(request.model.as_deref());
        request.prompt = prompt.into();
        let storage = Storage::of(raw.path, inference);
        if let Some(body) = inference {
            request.streamed = body.streams() || route.ends_with("_stream");
            request.max_output_tokens = body.max_output_tokens();
            details.adapter = body.adapter().map(Arc::from);
            details.background = route == "responses" && !request.streamed && body.flag("background") == Some(true);
            let is_whole = request.prompt.unindexed_bytes() == 0 && storage.refers_to.is_none();
            let is_single = is_whole && body.wants_single_response() && body.flag("background") != Some(true);
            details.generation = match route {
                "completions" | "responses" | "messages" if is_single => Generation::Single,
                "completions" | "responses" | "messages" | "generate" | "invocations" => Generation::Other,
                _ => Generation::Nothing,
            };
        }
        // A stored response is on a pod of its own model.
        let may_fall_back = editable.is_some() && storage.refers_to.is_none();
        let rule = setting.models.iter().find(|rule| may_fall_back && request.model.as_deref() == Some(&rule.name));
        details.fallback = rule.and_then(|rule| {
            let model = rule.fallback.as_deref()?;
            Some(Fallback {
                model: model.into(),
                prompt: fingerprint(Some(model)).0.into(),
                after: rule.fallback_after,
            })
        });

        // Only the streams of chat and completions leave the counts out unless asked.
        let has_counts = |body: &Body| !request.streamed || route != "completions" || body.includes_usage();
        let expects_usage = inference.is_some_and(has_counts);
        let prepared = Prepared { request, asked_model, edit, expects_usage };
        Inspected { prepared, details, model_span, outline, storage }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn prepare(intake: &Intake, path: &str, body: &str) -> Prepared {
        let headers = [("x-gateway-model-name-rewrite".into(), "from-header".into())];
        intake.prepare(Raw { path, headers: &headers, body: body.as_bytes(), body_bytes: body.len() as u64 }, 0)
    }

    #[test]
    fn only_inference_paths_have_a_prompt() {
        let body = r#"{"model":"m","prompt":"Hello"}"#;
        let bytes = |path| prepare(&Intake::default(), path, body).request.prompt.bytes();
        assert_eq!([bytes("/v1/completions"), bytes("/openai/v1/completions/"), bytes("/tokenize")], [5, 5, 0]);
        assert_eq!(prepare(&Intake::default(), "/tokenize", body).request.model.as_deref(), Some("m"));
    }

    #[test]
    fn the_engines_own_routes_have_prompts_too() {
        for (path, body) in [
            ("/v2/models/m/generate", r#"{"text_input":"Hello"}"#),
            ("/completion", r#"{"prompt":"Hello"}"#),
            ("/inference/v1/generate", r#"{"token_ids":[1,2]}"#),
            ("/invocations", r#"{"messages":[{"role":"user","content":"Hello"}]}"#),
        ] {
            assert!(prepare(&Intake::default(), path, body).request.prompt.bytes() > 0, "{path}");
        }
    }

    #[test]
    fn a_stream_is_read_for_usage_only_if_it_will_have_some() {
        let expects = |path, body| prepare(&Intake::default(), path, body).expects_usage;
        assert!(expects("/v1/chat/completions", "{}"));
        assert!(!expects("/v1/chat/completions", r#"{"stream":true}"#));
        assert!(expects("/v1/chat/completions", r#"{"stream":true,"stream_options":{"include_usage":true}}"#));
        assert!(expects("/v1/messages", r#"{"stream":true}"#));
    }

    #[test]
    fn a_rule_beats_the_header_and_changes_only_the_name() {
        let rules = json!([{"matches": [{"model": {"value": "a"}}], "targets": [{"modelRewrite": "b\"1"}]}]);
        let rewrites = vec![serde_json::from_value(json!({"rules": rules})).unwrap()];
        let mut intake = Intake { rewrites, ..Intake::default() };
        let (matched, other) = (r#"{"model": "a","prompt":"Hi"}"#, r#"{"model":"z"}"#);
        assert_eq!(prepare(&intake, "/v1/completions", other).edit, None);

        intake.classifier.trusted = vec![Trusted::Rewrite];
        assert_eq!(prepare(&intake, "/v1/completions", other).request.model.as_deref(), Some("from-header"));
        let prepared = prepare(&intake, "/v1/completions", matched);
        assert_eq!(prepared.edit, Some((10..13, r#""b\"1""#.into())));
        let direct = prepare(&Intake::default(), "/v1/completions", r#"{"model":"b\"1","prompt":"Hi"}"#);
        assert_eq!(prepared.request.prompt, direct.request.prompt);
    }
}
