//! What happens to a request before the picker sees it: its model is rewritten, it is given a priority and a tenant,
//! and its prompt is fingerprinted. This takes time in proportion to the body, so it needs no lock.

mod classify;
mod rewrite;

use std::{ops::Range, sync::Arc};

pub use self::{
    classify::{Classifier, Trusted},
    rewrite::{Match, ModelMatch, Rewrite, Rule, Target},
};
use crate::{Request, prompt::Body};

/// The endings of the paths on which a server runs the prompt. On others, such as `/tokenize`, the server caches
/// nothing.
const INFERENCE_PATHS: [&str; 6] =
    ["/completions", "/responses", "/embeddings", "/messages", "/generate", "/generate_stream"];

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

impl Intake {
    /// `roll` is a random number, which chooses among the targets of a rewrite.
    pub fn prepare(&self, raw: Raw<'_>, roll: u64) -> Prepared {
        let (priority, tenant) = self.classifier.classify(raw.headers);
        let request = Request { body_bytes: raw.body_bytes, priority, tenant, ..Request::default() };
        let mut prepared = Prepared { request, ..Prepared::default() };
        let Some(body) = Body::parse(raw.body) else { return prepared };

        if let Some((asked, span)) = body.model() {
            let target = rewrite::target(&self.rewrites, &asked, roll).or(self.classifier.rewrite(raw.headers));
            let target = target.filter(|&target| target != asked);
            prepared.edit = target.map(|target| (span, serde_json::Value::from(target).to_string()));
            prepared.asked_model = Some(asked.into());
            prepared.request.model = target.map(Arc::from).or_else(|| prepared.asked_model.clone());
        }
        let path = raw.path.trim_end_matches('/');
        if INFERENCE_PATHS.iter().any(|ending| path.ends_with(ending)) {
            let request = &mut prepared.request;
            request.prompt = body.prompt(request.model.as_deref()).into();
            request.streamed = body.streams() || path.ends_with("_stream");
            request.max_output_tokens = body.max_output_tokens();
            // Only the streams of chat and completions leave the counts out unless asked.
            prepared.expects_usage = !request.streamed || !path.ends_with("/completions") || body.includes_usage();
        }
        prepared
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
