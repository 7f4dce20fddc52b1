//! The response to `GET /v1/models` for the whole pool.

use std::{collections::BTreeSet, sync::Arc};

use usher_api::{apis::model_entry, request::Rewrite};
use usher_picker::Snapshot;

/// Adds to the pods' own list the models that have no pod just now, and the aliases of those that exist.
pub fn complete(listed: Option<&str>, rewrites: &[Rewrite], pool: &Snapshot) -> Option<Arc<str>> {
    let start = listed?.strip_suffix("]}")?;
    let existing = pool.base_models();
    let served: BTreeSet<_> = pool.endpoints.iter().flat_map(|view| view.models.names()).map(|name| &**name).collect();
    let rules = rewrites.iter().flat_map(|rewrite| &rewrite.rules);
    let usable = rules.filter(|rule| rule.targets.iter().any(|target| existing.contains_key(&*target.model_rewrite)));
    let aliases = usable.flat_map(|rule| &rule.matches).map(|alias| alias.model.value.as_str());
    let added: BTreeSet<_> =
        existing.keys().map(|name| &**name).chain(aliases).filter(|&name| !served.contains(name)).collect();
    let entry = |id| format!(",{}", model_entry(id));
    Some(format!("{start}{}]}}", added.into_iter().map(entry).collect::<String>()).into())
}
