//! Reads a server's `/v1/models`, and joins the lists of a pool.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use usher_picker::Model;

use super::kv_events::Engine;

/// One server's list.
#[derive(Debug)]
pub struct ModelList {
    models: Vec<Model>,
    /// Each entry as the server wrote it, by id.
    entries: Vec<(Arc<str>, Box<RawValue>)>,
    pub engine: Option<Engine>,
}

#[derive(Deserialize)]
struct List {
    data: Vec<Box<RawValue>>,
}

#[derive(Deserialize)]
struct Entry {
    id: Arc<str>,
    parent: Option<Arc<str>>,
    #[serde(default)]
    owned_by: serde_json::Value,
    /// llama.cpp lists its model's other names here.
    aliases: Option<Vec<Arc<str>>>,
}

#[derive(Serialize)]
struct Union<'a> {
    object: &'a str,
    data: Vec<&'a RawValue>,
}

impl ModelList {
    /// `None` unless the body lists a model. An entry that cannot be read is left out.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let mut list = Self { models: Vec::new(), entries: Vec::new(), engine: None };
        for raw in serde_json::from_slice::<List>(body).ok()?.data {
            let Ok(Entry { id, parent, owned_by, aliases }) = serde_json::from_str(raw.get()) else { continue };
            list.engine = list.engine.or(owned_by.as_str().and_then(Engine::named));
            let names = [id.clone()].into_iter().chain(aliases.into_iter().flatten().filter(|alias| *alias != id));
            list.models.extend(names.map(|name| Model { name, parent: parent.clone() }));
            list.entries.push((id, raw));
        }
        (!list.models.is_empty()).then_some(list)
    }

    pub fn models(&self) -> &[Model] {
        &self.models
    }
}

/// A response that lists each model once, or `None` if no list is known. Clients take the first entry for the
/// default model, so entries keep their place in their server's list, where base models come before adapters.
pub fn union(lists: &[Arc<ModelList>]) -> Option<Arc<str>> {
    let mut by_id = BTreeMap::new();
    for (place, (id, raw)) in lists.iter().flat_map(|list| list.entries.iter().enumerate()) {
        by_id.entry(id).or_insert((place, &**raw));
    }
    let mut entries: Vec<_> = by_id.into_values().collect();
    entries.sort_by_key(|(place, _)| *place);
    let union = Union { object: "list", data: entries.into_iter().map(|(_, raw)| raw).collect() };
    serde_json::to_string(&union).ok().filter(|_| !lists.is_empty()).map(Arc::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adapters_and_aliases_are_models_too() {
        let body = br#"{"data":[{"id":"m","parent":null,"aliases":["m","n"]},{"no":"id"},{"id":"a","parent":"m"}]}"#;
        let models = ModelList::parse(body).unwrap().models;
        let names: Vec<_> = models.iter().map(|model| (&*model.name, model.parent.as_deref())).collect();
        assert_eq!(names, [("m", None), ("n", None), ("a", Some("m"))]);
    }

    #[test]
    fn a_response_without_a_model_is_unknown() {
        for body in ["", "ok", "{}", r#"{"data":[]}"#, r#"{"data":[1]}"#] {
            assert!(ModelList::parse(body.as_bytes()).is_none(), "{body}");
        }
    }

    #[test]
    fn the_union_has_each_model_once_as_its_server_wrote_it() {
        let bodies = [r#"{"data":[{"id":"m","x":1.0},{"id":"a"}]}"#, r#"{"data":[{"id":"z"},{"id":"a","x":2}]}"#];
        let lists = bodies.map(|body| Arc::new(ModelList::parse(body.as_bytes()).unwrap()));
        assert_eq!(&*union(&lists).unwrap(), r#"{"object":"list","data":[{"id":"m","x":1.0},{"id":"z"},{"id":"a"}]}"#);
        assert_eq!(union(&[]), None);
    }
}
