//! Applies the operator's rules to one request.

use std::{collections::BTreeSet, fmt, ops::Range, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    access,
    classify::Classifier,
    edit::Edit,
    fields::{self, Fields},
    multipart,
    objective::Objective,
    opening,
    rewrite::{self, Rewrite},
};
use crate::{
    Account, Api, ENCODING_HEADERS, HEADER_BYTES, Head, Refusal, VLLM_PRIORITY_HEADER, Work, apis,
    engines::OLLAMA_STREAMS,
    response::{Hidden, Reading},
    stored::{Reference, ResponseId, ResponseKey},
    tenants::ServerKeys,
};

const BYTES_PER_TOKEN: usize = 4;
/// A larger body that was not fingerprinted is more likely media than text.
const MAX_ESTIMATED_BYTES: usize = 256 << 10;

/// The sidecar gives these to the filter, which goes on applying them while the sidecar is down.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    pub classifier: Classifier,
    /// Oldest first.
    pub rewrites: Vec<Rewrite>,
    pub models: Vec<ModelRule>,
    /// Whether every request that generates is split between two pods, as with SGLang's disaggregation.
    pub always_splits: bool,
    /// Keeps the ids of stored responses from being guessed.
    pub secret: [u8; 16],
    /// Empty unless requests need a key.
    pub server_keys: Arc<ServerKeys>,
}

/// What an operator says of one model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelRule {
    pub name: String,
    /// The model that takes a request when this one has no sound pod, or the request has waited `fallback_after`.
    pub fallback: Option<String>,
    pub fallback_after: Option<Duration>,
}

/// What sets a request apart from an equal one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Occasion {
    /// No other request has this number.
    pub unique: u128,
    /// The time since 1970.
    pub now: Duration,
    /// Whether the front end will not see the response, and so could not take out counts that it had asked for.
    pub hides_response: bool,
}

impl Occasion {
    pub fn random(self) -> u64 {
        xxh3_64(&self.unique.to_le_bytes())
    }
}

/// What is on record of a stored response whose id usher did not make.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Writer {
    /// The request's tenant has no such response, as far as the record goes.
    NotOnRecord,
    Model(Option<String>),
}

/// All that is decided about a request before its endpoint is.
#[derive(Clone)]
pub struct Plan {
    pub api: Api,
    pub tenant: Option<String>,
    pub objective: Objective,
    pub objective_name: Option<String>,
    /// The priority that an engine is to schedule by, if requests may differ in that.
    pub engine_priority: Option<i32>,
    /// The model as the client named it.
    pub asked_model: Option<String>,
    /// The same after any rewrite.
    pub model: Option<String>,
    /// The rule by which another model may still take the request.
    pub fallback: Option<ModelRule>,
    pub streams: bool,
    pub reference: Option<Reference>,
    pub(super) fields: Fields,
    /// Where a multipart form names its model.
    form_model: Option<Range<usize>>,
    /// Set if usher is to name the response.
    id_seed: Option<Vec<u8>>,
    pub(super) occasion: Occasion,
    /// Set if the request has a key that no server may see.
    server_keys: Option<Arc<ServerKeys>>,
}

impl Rules {
    /// `fields` are those of `body`, which may be only its start. `record` is asked for an id that usher did not make.
    pub fn plan(
        &self,
        head: &Head,
        body: &[u8],
        fields: Fields,
        occasion: Occasion,
        record: impl FnOnce(ResponseKey) -> Result<Writer, Refusal>,
    ) -> Result<Plan, Refusal> {
        self.classifier.check_key(head)?;
        check_encoding(head, &fields)?;
        let api = Api::of(&head.method, &head.path);
        let form_model = multipart::model_span(body).filter(|span| (1..=HEADER_BYTES).contains(&span.len()));
        let in_form = form_model.clone().and_then(|span| body.get(span)).map(String::from_utf8_lossy);
        let in_body = fields.name("model").or(in_form.map(String::from));
        let has_owners = self.classifier.knows_tenants();
        // With an id of its own choosing, a client could write over another tenant's response.
        let names_response = api == Api::Responses && (has_owners || !fields.has("request_id"));
        if has_owners && head.method == "GET" && Api::of("POST", &head.path) == Api::Media {
            return Err(Refusal::new(403, "list_not_allowed", "Jobs cannot be listed here. Ask for each by its id."));
        }
        let tenant = self.classifier.tenant(head);
        let grant = self.classifier.tenants.grant(tenant);
        access::check_rest(grant, &self.rewrites, head, &fields, in_body.is_some() || head.query_model.is_some())?;
        let (objective_name, objective) = self.classifier.objective(head, grant);
        let mut plan = Plan {
            api,
            tenant: tenant.map(String::from),
            objective,
            objective_name: objective_name.map(String::from),
            engine_priority: (self.classifier.has_priorities() && api != Api::Auxiliary).then_some(objective.priority),
            asked_model: in_body.clone().or_else(|| head.query_model.clone()),
            model: None,
            fallback: None,
            streams: api != Api::Auxiliary && streams(&head.path, &fields),
            reference: None,
            fields,
            form_model,
            id_seed: names_response.then(|| [self.secret, occasion.unique.to_le_bytes()].concat()),
            occasion,
            server_keys: self.classifier.needs_key.then(|| self.server_keys.clone()),
        };
        let writer = plan.find_reference(head, has_owners, record)?;
        if self.always_splits && api.generates() {
            plan.check_split()?;
        }
        // A model in the query is beyond the reach of an edit.
        let renamed = in_body.as_deref().map(|asked| {
            let by_writer = plan.reference.and_then(|_| self.names_for(asked).find(|name| plan.wrote(name, &writer)));
            let by_rule = || rewrite::rule_for(&self.rewrites, asked)?.target(|| plan.conversation(head, body));
            match by_writer.or_else(by_rule) {
                Some(chosen) => access::model(grant, &self.rewrites, asked, chosen),
                None => self.classifier.rewrite(head).or(Some(asked)).filter(|model| grant.has(model)),
            }
            .ok_or_else(Refusal::model_not_found)
        });
        let renamed = renamed.transpose()?;
        if head.query_model.as_deref().is_some_and(|model| in_body.as_deref() != Some(model) && !grant.has(model)) {
            return Err(Refusal::model_not_found());
        }
        // A stored response is on a pod of its own model.
        let may_fall_back = renamed.filter(|_| plan.reference.is_none());
        plan.fallback = may_fall_back.and_then(|model| self.rule_of(model)).cloned();
        plan.fallback.take_if(|rule| rule.fallback.as_ref().is_some_and(|model| !grant.has(model)));
        plan.model = renamed.map(String::from).or_else(|| plan.asked_model.clone());
        Ok(plan)
    }

    /// Whether a rewrite may depend on a request's conversation, which is known by the text of its first message.
    pub fn reads_text(&self) -> bool {
        self.rewrites.iter().flat_map(|rewrite| &rewrite.rules).any(|rule| rule.targets.len() > 1)
    }

    /// The list of models for a tenant that has only some. `whole` is the pool's.
    pub fn own_model_list(&self, head: &Head, whole: Option<&str>) -> Option<String> {
        let grant = self.classifier.tenants.grant(self.classifier.tenant(head));
        access::model_list(grant, &self.rewrites, whole)
    }

    /// The models that exist even while they have no pod, so that no other model's pod gets their requests.
    pub fn named_models(&self) -> BTreeSet<&str> {
        let tenants = &self.classifier.tenants;
        let granted =
            tenants.grants.values().chain([&tenants.usual_grant]).flat_map(|grant| grant.models.iter().flatten());
        let plain = granted.filter(|name| rewrite::rule_for(&self.rewrites, name).is_none());
        self.models.iter().map(|rule| &rule.name).chain(plain).map(String::as_str).collect()
    }

    /// The models that may get a new request for an `alias`.
    pub fn models_behind(&self, alias: &str) -> impl Iterator<Item = &str> {
        let targets = self.targets(alias).filter(|target| target.weight != Some(0));
        targets.flat_map(|target| self.with_fallback(&target.model_rewrite))
    }

    /// Every model that may have served a request for `asked`.
    fn names_for<'a>(&'a self, asked: &'a str) -> impl Iterator<Item = &'a str> {
        let first = self.targets(asked).map(|target| target.model_rewrite.as_str()).chain([asked]);
        first.flat_map(|model| self.with_fallback(model))
    }

    fn targets(&self, asked: &str) -> impl Iterator<Item = &rewrite::Target> {
        rewrite::rule_for(&self.rewrites, asked).into_iter().flat_map(|rule| &rule.targets)
    }

    fn with_fallback<'a>(&'a self, model: &'a str) -> impl Iterator<Item = &'a str> {
        [model].into_iter().chain(self.rule_of(model).and_then(|rule| rule.fallback.as_deref()))
    }

    fn rule_of(&self, model: &str) -> Option<&ModelRule> {
        self.models.iter().find(|rule| rule.name == model && rule.fallback.is_some())
    }
}

fn streams(path: &str, fields: &Fields) -> bool {
    let is_usual = || !fields.has("stream") && OLLAMA_STREAMS.iter().any(|route| path.ends_with(route));
    fields.is_true("stream") || path.ends_with("_stream") || is_usual()
}

/// Refuses a body in which something could hide.
fn check_encoding(head: &Head, fields: &Fields) -> Result<(), Refusal> {
    let is_encoded = head.first(&ENCODING_HEADERS).is_some_and(|coding| !coding.eq_ignore_ascii_case("identity"));
    if is_encoded || fields.is_compressed() {
        return Err(Refusal::unreadable_encoding());
    }
    if fields.may_hide_transfer() {
        let message = "This request may not set the fields of a KV transfer, and must be in UTF-8.";
        return Err(Refusal::new(400, "transfer_fields", message));
    }
    Ok(())
}

/// Deciding.
impl Plan {
    /// Another tenant's response is refused as one that does not exist.
    fn find_reference(
        &mut self,
        head: &Head,
        has_owners: bool,
        record: impl FnOnce(ResponseKey) -> Result<Writer, Refusal>,
    ) -> Result<Writer, Refusal> {
        let in_path = apis::id_in(&head.path);
        let is_continued = in_path.is_none();
        let Some(text) = in_path.or_else(|| self.fields.name("previous_response_id")).filter(|id| !id.is_empty())
        else {
            return Ok(Writer::NotOnRecord);
        };
        let tenant = self.tenant.as_deref();
        let key = ResponseKey::of(&text, tenant);
        let id = ResponseId::parse(&text);
        let writer = match id {
            Some(_) => Writer::NotOnRecord,
            None if has_owners => record(key)?,
            None => record(key).unwrap_or(Writer::NotOnRecord),
        };
        if has_owners && !id.map_or(writer != Writer::NotOnRecord, |id| id.belongs_to(tenant)) {
            return Err(Refusal::new(404, "response_not_found", "There is no response with this id."));
        }
        self.reference = Some(Reference { key, id, is_continued });
        Ok(writer)
    }

    /// Whether `model` wrote the response that the request refers to.
    fn wrote(&self, model: &str, writer: &Writer) -> bool {
        match writer {
            Writer::Model(written_by) => written_by.as_deref() == Some(model),
            Writer::NotOnRecord => self.reference.and_then(|it| it.id).is_some_and(|id| id.was_written_by(model)),
        }
    }

    /// A number that is as good as random, but the same for each turn of a conversation.
    fn conversation(&self, head: &Head, body: &[u8]) -> u64 {
        let session = self.fields.name("session_id").filter(|id| !id.is_empty());
        let named = session.as_deref().or(head.conversation()).map(|id| xxh3_64(id.as_bytes()));
        let is_conversation = self.api.has_prompt();
        match named.or_else(|| is_conversation.then(|| opening::hash(body)).flatten()) {
            Some(hash) => xxh3_64_with_seed(self.tenant.as_deref().unwrap_or_default().as_bytes(), hash),
            None => self.occasion.random(),
        }
    }

    /// SGLang's decode pods cannot serve a request whole, so one that would go wrong when split is refused.
    fn check_split(&self) -> Result<(), Refusal> {
        let obstacles = [
            (self.fields.wants_several_choices(), "`n` above 1"),
            (self.fields.scores_prompt(), "the logprobs of the prompt"),
            (self.reference.is_some(), "`previous_response_id`"),
            (self.is_background(), "`background`"),
        ];
        let Some((_, what)) = obstacles.into_iter().find(|&(applies, _)| applies) else { return Ok(()) };
        let message = format!("These model servers prefill and decode on separate pods, and so do not support {what}.");
        Err(Refusal::new(400, "cannot_be_split", &message))
    }
}

/// What follows from a plan.
impl Plan {
    pub fn is_background(&self) -> bool {
        self.api == Api::Responses && self.fields.is_true("background")
    }

    /// Whether the request is for one response, which needs no more of its prompt than the cache.
    pub fn wants_single_response(&self) -> bool {
        let needs_prompt =
            self.fields.scores_prompt() || self.fields.is_true("echo") || self.fields.has("prompt_embeds");
        !(needs_prompt || self.fields.wants_several_choices() || self.reference.is_some() || self.is_background())
    }

    /// The members that ask for one token, on the APIs whose requests vLLM can hand from one pod to another.
    pub fn one_token(&self) -> Option<&'static str> {
        let has_budget = || self.fields.parse::<Value>("thinking").is_some_and(|it| it["type"] == "enabled");
        match self.api {
            Api::Chat => Some(r#""max_tokens":1,"max_completion_tokens":1,"min_tokens":0"#),
            Api::Completions => Some(r#""max_tokens":1,"min_tokens":0"#),
            Api::Responses => Some(r#""max_output_tokens":1"#),
            // A budget must be below the limit. Unlike the other types of thinking, it has no part in the prompt.
            Api::Messages if has_budget() => Some(r#""max_tokens":1,"thinking":null"#),
            Api::Messages => Some(r#""max_tokens":1"#),
            Api::Tokens => Some(r#""sampling_params":{"max_tokens":1}"#),
            _ => None,
        }
    }

    /// Whether the choice cannot be left to Envoy: the response's id will name the endpoint, or the key depends on it.
    pub fn needs_endpoint(&self) -> bool {
        self.id_seed.is_some() || self.server_keys.as_ref().is_some_and(|keys| !keys.exceptions.is_empty())
    }

    /// Whether the body may have to change.
    pub fn may_edit(&self) -> bool {
        self.model != self.asked_model
            || self.fallback.is_some()
            || self.id_seed.is_some()
            || self.engine_priority.is_some()
            || self.hidden() != Hidden::Nothing
            || self.fields.transfer().next().is_some()
    }

    /// The edits for a request that is going to `endpoint`. `more` are members to give it, in JSON.
    pub fn edits(&self, endpoint: &str, more: impl IntoIterator<Item = (&'static str, String)>) -> Vec<Edit> {
        if let Some(Range { start, end }) = self.form_model {
            return self.new_model().map(|model| Edit { start, end, text: model.into() }).into_iter().collect();
        }
        let mut members = self.members(endpoint);
        members.extend(more);
        self.fields.edits(members)
    }

    /// The headers to set, or without a value to remove, on the way to `endpoint`. They replace any priority that the
    /// client chose for vLLM, and a tenant's key.
    pub fn headers(&self, endpoint: &str) -> Vec<(String, Option<String>)> {
        let priority =
            self.engine_priority.map(|it| (VLLM_PRIORITY_HEADER.into(), Some(it.saturating_neg().to_string())));
        priority.into_iter().chain(self.server_keys.iter().flat_map(|keys| keys.headers(endpoint))).collect()
    }

    /// The path and the edits for a service outside the pool that knows the model by this `name`. None if the request
    /// has to do with a stored response, or is not for one of OpenAI's routes.
    pub fn for_overflow(&self, head: &Head, name: &str) -> Option<(&'static str, Vec<Edit>)> {
        let path = apis::COMMON_ROUTES.into_iter().find(|path| head.path.trim_end_matches('/').ends_with(path))?;
        let is_stored = self.reference.is_some() || self.is_background() || self.reading().is_stored;
        let mut members = vec![("model", quoted(name))];
        members.extend(self.fields.transfer().map(|name| (name, "null".into())));
        members.extend(self.options_with(&["include_usage"]));
        (self.api.has_prompt() && self.fields.has("model") && !is_stored).then(|| (path, self.fields.edits(members)))
    }

    /// The members that the body's outermost object must have, with their values in JSON.
    pub(super) fn members(&self, endpoint: &str) -> Vec<(&'static str, String)> {
        let mut members: Vec<_> = self.fields.transfer().map(|name| (name, "null".into())).collect();
        members.extend(self.new_model().map(|model| ("model", quoted(model))));
        if let Some(seed) = &self.id_seed {
            let model = self.model.as_deref().unwrap_or_default();
            let made = self.is_background().then_some(self.occasion.now);
            let id = ResponseId::new(seed, self.tenant.as_deref(), endpoint, model, made);
            members.push(("request_id", quoted(&id.text())));
        }
        members.extend(self.options_with(&["include_usage", "continuous_usage_stats"]));
        members
    }

    /// The member that turns on these options of a stream, if there are counts to ask for.
    fn options_with(&self, names: &[&str]) -> Option<(&'static str, String)> {
        let mut options = (self.hidden() != Hidden::Nothing).then(|| self.stream_options())??;
        options.extend(names.iter().map(|&name| (name.into(), true.into())));
        Some(("stream_options", Value::from(options).to_string()))
    }

    fn new_model(&self) -> Option<&str> {
        self.model.as_deref().filter(|_| self.model != self.asked_model)
    }

    /// `None` if the client's are not an object, for which the engine will refuse the request.
    fn stream_options(&self) -> Option<Map<String, Value>> {
        if self.fields.has("stream_options") { self.fields.parse("stream_options") } else { Some(Map::new()) }
    }

    /// The counts that the engine is asked for and the client did not ask for.
    fn hidden(&self) -> Hidden {
        let has_options = self.streams && self.api.has_stream_options() && self.fields.braces().opening.is_some();
        let may_ask = has_options && !self.occasion.hides_response;
        let Some(options) = may_ask.then(|| self.stream_options()).flatten() else { return Hidden::Nothing };
        let asks = |name| options.get(name).is_some_and(|value| fields::is_true(value.to_string().as_bytes()));
        match (asks("include_usage"), asks("continuous_usage_stats")) {
            (true, true) => Hidden::Nothing,
            (true, false) => Hidden::RunningCounts,
            (false, _) => Hidden::AllCounts,
        }
    }

    pub fn reading(&self) -> Reading {
        Reading {
            hidden: self.hidden(),
            choices: self.fields.parse("n").unwrap_or(1),
            is_stored: self.api == Api::Media
                || (self.api == Api::Responses && self.fields.parse("store") != Some(false))
                || self.reference.is_some_and(|reference| !reference.is_continued),
        }
    }

    /// Its input is estimated from the size of the body.
    pub fn account(&self) -> Account {
        let work = match self.reference {
            Some(Reference { key, id, is_continued: false }) => {
                Work::Read { key, may_be_uncounted: id.is_some_and(|id| id.may_be_uncounted(self.occasion.now)) }
            }
            _ if self.api == Api::Auxiliary => Work::Nothing,
            _ if self.is_background() => Work::Background,
            _ => Work::Inference,
        };
        let text_bytes = if self.fields.braces().opening.is_some() { self.fields.bytes_read() } else { 0 };
        Account {
            tenant: self.tenant.clone(),
            model: self.model.clone(),
            work,
            streams: self.streams,
            prompt_tokens: (text_bytes.min(MAX_ESTIMATED_BYTES) / BYTES_PER_TOKEN) as u32,
            ..Account::default()
        }
    }
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// Without the secret.
impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rules").field("rewrites", &self.rewrites).finish_non_exhaustive()
    }
}

/// Without the ids of responses.
impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("api", &self.api).field("model", &self.model).finish_non_exhaustive()
    }
}
