//! What happens to a request before the picker sees it: the operator's rules are applied, and its prompt is
//! fingerprinted. This takes time in proportion to the body, so it needs no lock.

mod blocks;
mod body;
mod json;
mod outline;

use std::sync::Arc;

use usher_api::{
    Api, Head, RANK_HEADER, Refusal, SESSION_HEADER,
    request::{Fields, Occasion, Omissions, Plan, Rules, Writer, multipart},
    stored::ResponseKey,
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub use self::{
    body::Body,
    json::{MAX_DEPTH, MAX_VALUES},
    outline::Outline,
};
use crate::{
    base::{Fallback, Generation, Prompt, Request},
    cache::Session,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Intake {
    pub rules: Rules,
    /// Whether the engines keep Claude Code's billing line in their prompts. vLLM does not.
    pub keeps_billing_line: bool,
}

#[derive(Clone, Debug)]
pub struct Inspected {
    pub plan: Plan,
    pub request: Request,
    pub outline: Outline,
}

impl Intake {
    /// `bytes` are as much of the body as the front end has, which may be nothing. See [`Rules::plan`] for the rest.
    pub fn inspect(
        &self,
        head: &Head,
        (bytes, omissions): (&[u8], &Omissions),
        occasion: Occasion,
        record: impl FnOnce(ResponseKey) -> Result<Writer, Refusal>,
    ) -> Result<Inspected, Refusal> {
        let body = Body::abridged(bytes, omissions);
        let fields = Fields::skipping(bytes, body.iter().flat_map(Body::long_values)).unabridged(omissions);
        let plan = self.rules.plan(head, bytes, fields, occasion, record)?;

        let prompted = body.as_ref().filter(|_| plan.api.has_prompt());
        let fingerprint = |model: Option<&str>| match prompted {
            Some(body) => body.fingerprint(model, self.keeps_billing_line),
            None if multipart::is_form(bytes) => (Prompt::upload(), Outline::default()),
            None => Default::default(),
        };
        let (prompt, outline) = fingerprint(plan.model.as_deref());
        let fallback = plan.fallback.as_ref().and_then(|rule| {
            let model = rule.fallback.as_deref()?;
            Some(Fallback {
                model: model.into(),
                prompt: fingerprint(Some(model)).0.into(),
                after: rule.fallback_after,
            })
        });
        let rank = head.header(RANK_HEADER).or_else(|| body.as_ref()?.rank());
        let session = body.as_ref().and_then(Body::session);
        let conversation = session.as_deref().filter(|id| !id.is_empty()).or(head.conversation());
        let tenant = plan.tenant.as_deref().map_or(0, |name| xxh3_64(name.as_bytes()));
        let request = Request {
            generation: if prompted.is_some() { generation(&plan, &prompt) } else { Generation::Nothing },
            prompt: prompt.into(),
            body_bytes: bytes.len() as u64,
            model: plan.model.as_deref().map(Arc::from),
            streamed: plan.streams,
            max_output_tokens: prompted.and_then(Body::max_output_tokens),
            priority: plan.objective.priority,
            slo: plan.objective.slo.filter(|_| plan.api != Api::Auxiliary),
            when_late: plan.objective.when_late,
            is_late: plan.objective.slo.is_some() && head.is_retry(),
            may_overflow: false,
            max_wait: plan.objective.max_wait,
            tenant,
            subset: None,
            is_auxiliary: plan.api == Api::Auxiliary,
            is_background: plan.is_background() && !plan.streams,
            adapter: prompted.and_then(Body::adapter).map(Arc::from),
            fallback,
            rank: rank.map(|rank| rank.trim().parse().unwrap_or(u16::MAX)),
            session: session.as_deref().or(head.header(SESSION_HEADER)).map(|id| Session::of(id).key()),
            conversation: conversation.map(|id| xxh3_64_with_seed(id.as_bytes(), tenant)),
        };
        Ok(Inspected { plan, request, outline })
    }
}

fn generation(plan: &Plan, prompt: &Prompt) -> Generation {
    if plan.one_token().is_some() && plan.wants_single_response() && prompt.unindexed == 0 {
        Generation::Single
    } else if plan.api.generates() {
        Generation::Other
    } else {
        Generation::Nothing
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(intake: &Intake, path: &str, body: &str) -> Request {
        let head = Head { method: "POST".into(), path: path.into(), ..Head::default() };
        intake
            .inspect(&head, (body.as_bytes(), &Default::default()), Occasion::default(), |_| Ok(Writer::NotOnRecord))
            .unwrap()
            .request
    }

    #[test]
    fn only_inference_paths_have_a_prompt() {
        let body = r#"{"model":"m","prompt":"Hello"}"#;
        let bytes = |path| read(&Intake::default(), path, body).prompt.bytes();
        assert_eq!([bytes("/v1/completions"), bytes("/openai/v1/completions/"), bytes("/tokenize")], [5, 5, 0]);
        assert_eq!(read(&Intake::default(), "/tokenize", body).model.as_deref(), Some("m"));
    }

    #[test]
    fn the_engines_own_routes_have_prompts_too() {
        for (path, body) in [
            ("/v2/models/m/generate", r#"{"text_input":"Hello"}"#),
            ("/completion", r#"{"prompt":"Hello"}"#),
            ("/inference/v1/generate", r#"{"token_ids":[1,2]}"#),
            ("/invocations", r#"{"messages":[{"role":"user","content":"Hello"}]}"#),
        ] {
            assert!(read(&Intake::default(), path, body).prompt.bytes() > 0, "{path}");
        }
    }

    #[test]
    fn a_long_prompt_under_an_alias_is_the_same_as_under_its_model() {
        let mut intake = Intake::default();
        intake.rules.rewrites =
            serde_json::from_value(json!([{"rules": [{"targets": [{"modelRewrite": "b"}]}]}])).unwrap();
        let body = |model: &str| format!(r#"{{"prompt":"{}","model":"{model}"}}"#, "Hi \\\" ".repeat(999));
        let aliased = read(&intake, "/v1/completions", &body("a"));
        assert_eq!(aliased.model.as_deref(), Some("b"));
        assert_eq!(aliased.prompt, read(&Intake::default(), "/v1/completions", &body("b")).prompt);
    }
}
