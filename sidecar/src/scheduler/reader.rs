//! Reads a request for the picker. This takes time in proportion to the body, and no lock is held meanwhile.

use std::{borrow::Cow, sync::Arc, time::Instant};

use percent_encoding::percent_decode_str;
use usher_picker::intake::{
    CONVERSATION_HEADERS, Inspected, Intake, ModelRule, RANK_HEADER, Raw, SESSION_HEADER, Setting,
};
use usher_wire::{Edit, HEADER_BYTES, Head, HostFields, multipart};

use super::{
    arrival::{Arrival, Draft},
    inflate::Compression,
    model_field::ModelField,
    pairing::Pairing,
    request::RequestState,
};

/// All that bears on the reading of a request, beside the request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    pub intake: Intake,
    pub models: Vec<ModelRule>,
    /// Whether the engines keep Claude Code's billing line in their prompts.
    pub keeps_billing_line: bool,
    pub retries_failures: bool,
    /// Whether an engine has been seen that takes its tags in the body.
    pub tags_bodies: bool,
    pub pairing: Option<Arc<Pairing>>,
}

impl Rules {
    /// The request headers that are read.
    pub fn headers(&self) -> impl Iterator<Item = &'static str> {
        self.intake.classifier.headers().chain([RANK_HEADER, SESSION_HEADER]).chain(CONVERSATION_HEADERS)
    }

    pub(super) fn read(&self, head: Head, body: &[u8], body_bytes: u64, arrived: Instant) -> Arrival {
        let inflated = Compression::of(body).and_then(|format| String::from_utf8(format.inflate(body)?).ok());
        let form_span = multipart::model_span(body).filter(|span| (1..=HEADER_BYTES).contains(&span.len()));
        let named_model = match &form_span {
            Some(span) => Some(String::from_utf8_lossy(&body[span.clone()])),
            None => head.query_model().map(|name| percent_decode_str(name).decode_utf8_lossy()),
        };

        let mut setting = Setting::default();
        (setting.method, setting.models) = (&head.method, &self.models);
        (setting.named_model, setting.name_is_fixed) = (named_model.as_ref().map(Cow::as_ref), form_span.is_none());
        (setting.is_upload, setting.keeps_billing_line) = (multipart::is_form(body), self.keeps_billing_line);
        let plain = inflated.as_ref().map_or(body, String::as_bytes);
        let raw = Raw { path: &head.path, headers: &head.headers, body: plain, body_bytes };
        let Inspected { mut prepared, details, model_span, outline, storage, .. } =
            self.intake.inspect(raw, setting, fastrand::u64(..));

        let mut draft = Draft { pairing: self.pairing.clone(), ..Draft::default() };
        // Reranking and transcription have no prompt that is read, and yet token counts.
        let has_other_input = head.method == "POST" && prepared.request.prompt.bytes() == 0;
        draft.route.read_usage = prepared.expects_usage || (has_other_input && storage.refers_to.is_none());
        let blanks = if self.pairing.is_some() { HostFields::of(plain).blanks() } else { Some(String::new()) };
        if let Some(json) = inflated.as_ref().filter(|_| self.pairing.is_some()) {
            // Members can be appended only to plain text.
            draft.route.edit = Some(Edit { start: 0, end: body.len(), text: json.clone() });
            draft.steps.remove_header("content-encoding");
        }
        draft.opening =
            body.iter().position(|byte| !byte.is_ascii_whitespace()).filter(|&at| self.tags_bodies && body[at] == b'{');
        let may_be_renamed = prepared.request.model != prepared.asked_model || details.fallback.is_some();
        if inflated.is_some() && (may_be_renamed || self.pairing.is_some()) {
            // That text is kept while the request waits.
            prepared.request.body_bytes = body_bytes.max(plain.len() as u64);
        }
        draft.model_field = match (model_span, inflated) {
            _ if !may_be_renamed => None,
            (Some(span), Some(json)) => Some(ModelField::Inflated { json: json.into(), span, body_bytes: body.len() }),
            (Some(span), None) => Some(ModelField::Json(span)),
            (None, _) => form_span.map(ModelField::Form),
        };
        let tracked = RequestState {
            tenant: self.intake.classifier.tenant(&head.headers).map(Arc::from),
            retries_failures: self.retries_failures,
            request_id: head.request_id,
            path: head.path,
            asked_model: prepared.asked_model,
            rank: details.rank.filter(|&rank| rank < u16::MAX),
            conversation: details.conversation,
            outline,
            storage,
            ..RequestState::new(prepared.request, arrived)
        };
        let draft = blanks.map(|blanks| {
            draft.steps.members = blanks;
            draft
        });
        Arrival { tracked, details, draft }
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, io::Read as _};

    use super::*;

    #[test]
    fn a_filter_without_settings_sends_every_header_that_may_be_read() {
        let mut rules = Rules::default();
        rules.intake.classifier.trusted = ["priority", "tenant", "rewrite"].map(|kind| kind.parse().unwrap()).into();
        rules.intake.classifier.objectives.insert("urgent".into(), 1);
        let read: BTreeSet<_> = rules.headers().collect();
        assert_eq!(read, Head::KNOWN_HEADERS.iter().copied().collect());
    }

    #[test]
    fn a_body_that_is_kept_inflated_counts_as_that_large() {
        let (plain, mut body) = (format!(r#"{{"model":"a","prompt":"Hi"{}}}"#, " ".repeat(1 << 20)), Vec::new());
        flate2::read::GzEncoder::new(plain.as_bytes(), flate2::Compression::fast()).read_to_end(&mut body).unwrap();
        let rewrite = serde_json::json!({"rules": [{"targets": [{"modelRewrite": "b"}]}]});
        let mut rules = Rules::default();
        for expected in [body.len(), plain.len()] {
            let head = Head { method: "POST".into(), path: "/v1/completions".into(), ..Head::default() };
            let arrival = rules.read(head, &body, body.len() as u64, Instant::now());
            assert_eq!(arrival.tracked.request.body_bytes, expected as u64);
            rules.intake.rewrites.push(serde_json::from_value(rewrite.clone()).unwrap());
        }
    }
}
