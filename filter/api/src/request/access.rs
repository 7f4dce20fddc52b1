//! Keeps a tenant to its own models.
//!
//! A tenant that has an alias may use whatever the operator has made it stand for. Through any other alias it reaches only
//! the targets that it has.

use serde_json::{Value, json};

use super::{
    fields::Fields,
    rewrite::{self, Rewrite},
};
use crate::{Head, Listing, Refusal, apis, tenants::Grant};

/// The model that serves a request for `asked`, which the rules would have given to `chosen`.
pub(super) fn model<'a>(grant: &Grant, rewrites: &'a [Rewrite], asked: &str, chosen: &'a str) -> Option<&'a str> {
    if grant.has(asked) || grant.has(chosen) { Some(chosen) } else { own_target(grant, rewrites, asked) }
}

fn own_target<'a>(grant: &Grant, rewrites: &'a [Rewrite], alias: &str) -> Option<&'a str> {
    let targets = rewrite::rule_for(rewrites, alias)?.targets.iter().filter(|target| target.weight != Some(0));
    targets.map(|target| target.model_rewrite.as_str()).find(|name| grant.has(name))
}

/// Checks the other ways to reach a model. A server takes a request that names none for its own.
pub(super) fn check_rest(
    grant: &Grant,
    rewrites: &[Rewrite],
    head: &Head,
    fields: &Fields,
    names_model: bool,
) -> Result<(), Refusal> {
    if grant.models.is_none() {
        return Ok(());
    }
    match head.listing() {
        Some((_, Listing::All)) => return Ok(()),
        Some((_, Listing::One(id))) if sees(grant, rewrites, &id) => return Ok(()),
        _ => {}
    }
    let in_path = apis::model_in(&head.path);
    let adapter = fields.has("lora_path").then(|| fields.name("lora_path").unwrap_or_default());
    if !in_path.iter().chain(&adapter).all(|name| grant.has(name)) {
        return Err(Refusal::model_not_found());
    }
    if !(names_model || in_path.is_some() || apis::id_in(&head.path).is_some()) {
        let message = "You may use only some models, so the request must name one. In a large body, put `model` first.";
        return Err(Refusal::new(403, "model_required", message));
    }
    Ok(())
}

fn sees(grant: &Grant, rewrites: &[Rewrite], name: &str) -> bool {
    let mut aliases = rewrites.iter().flat_map(|it| &it.rules).flat_map(|it| &it.matches);
    grant.has(name) || (aliases.any(|it| it.model.value == name) && own_target(grant, rewrites, name).is_some())
}

/// The response to `GET /v1/models` for a tenant that has only some. `whole` is the pool's, if that is known.
pub(super) fn model_list(grant: &Grant, rewrites: &[Rewrite], whole: Option<&str>) -> Option<String> {
    let own = grant.models.as_ref()?;
    let is_visible =
        |entry: &Value| entry.get("id").and_then(Value::as_str).is_some_and(|id| sees(grant, rewrites, id));
    let listed = whole.and_then(|list| serde_json::from_str::<Value>(list).ok());
    let data: Vec<_> = match listed.as_ref().and_then(|list| list.get("data")?.as_array()) {
        Some(entries) => entries.iter().filter(|entry| is_visible(entry)).cloned().collect(),
        None => own.iter().map(|id| apis::model_entry(id)).collect(),
    };
    Some(json!({"object": "list", "data": data}).to_string())
}
