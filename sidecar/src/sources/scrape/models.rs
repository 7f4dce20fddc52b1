//! Reads a server's `/v1/models`, and joins the lists of a pool.

use std::{collections::BTreeMap, sync::Arc};

use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use usher_api::engines::Engine;
use usher_picker::Model;
use usher_scheduler::model_list::ModelLists;

/// One server's list.
#[derive(Debug)]
pub struct ModelList {
    models: Vec<Model>,
    entries: Vec<Written>,
    /// Those of Ollama's own list.
    tags: Vec<Written>,
    pub engine: Option<&'static Engine>,
}

/// An entry as its server wrote it.
#[derive(Debug)]
struct Written {
    id: Arc<str>,
    context_length: Option<u32>,
    text: Box<RawValue>,
}

#[derive(Deserialize)]
struct List {
    data: Vec<Box<RawValue>>,
}

#[derive(Deserialize)]
struct Tags {
    models: Vec<Box<RawValue>>,
}

#[derive(Deserialize)]
struct Tag {
    name: Arc<str>,
}

#[derive(Deserialize)]
struct Entry {
    id: Arc<str>,
    parent: Option<Arc<str>>,
    #[serde(default)]
    owned_by: Value,
    #[serde(default)]
    max_model_len: Value,
    /// llama.cpp lists its model's other names here.
    aliases: Option<Vec<Arc<str>>>,
}

impl ModelList {
    /// `None` unless the body lists a model. An entry that cannot be read is left out.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let mut list = Self { models: Vec::new(), entries: Vec::new(), tags: Vec::new(), engine: None };
        for text in serde_json::from_slice::<List>(body).ok()?.data {
            let Ok(Entry { id, parent, owned_by, max_model_len, aliases }) = serde_json::from_str(text.get()) else {
                continue;
            };
            list.engine = list.engine.or(owned_by.as_str().and_then(Engine::owning));
            let context_length = max_model_len.as_u64().and_then(|length| length.try_into().ok());
            let short = list.engine.and_then(|engine| id.strip_suffix(engine.implied_tag?)).map(Arc::from);
            let others = aliases.into_iter().flatten().filter(|alias| *alias != id).chain(short);
            let names = [id.clone()].into_iter().chain(others);
            list.models.extend(names.map(|name| Model { name, parent: parent.clone(), context_length }));
            list.entries.push(Written { id, context_length, text });
        }
        (!list.models.is_empty()).then_some(list)
    }

    /// Takes the body of Ollama's own list.
    pub fn add_tags(&mut self, body: &[u8]) {
        let written = |text: Box<RawValue>| {
            Some(Written { id: serde_json::from_str::<Tag>(text.get()).ok()?.name, context_length: None, text })
        };
        self.tags
            .extend(serde_json::from_slice::<Tags>(body).into_iter().flat_map(|tags| tags.models).filter_map(written));
    }

    pub fn models(&self) -> &[Model] {
        &self.models
    }
}

/// Responses that list each model once.
pub fn union(lists: &[Arc<ModelList>]) -> ModelLists {
    let entries = join(lists.iter().map(|list| &list.entries));
    let tags = join(lists.iter().map(|list| &list.tags));
    ModelLists {
        openai: entries.map(|data| format!(r#"{{"object":"list","data":{data}}}"#).into()),
        ollama: tags.map(|models| format!(r#"{{"models":{models}}}"#).into()),
    }
}

/// A JSON array, unless it would be empty. Clients take the first entry for the default model, so entries keep their place
/// in their server's list, where base models come before adapters. Of one model's entries, that with the longest context
/// counts, since long requests go to its server.
fn join<'a>(lists: impl Iterator<Item = &'a Vec<Written>>) -> Option<String> {
    let mut by_id = BTreeMap::new();
    for (place, entry) in lists.flat_map(|list| list.iter().enumerate()) {
        let (_, kept) = by_id.entry(&entry.id).or_insert((place, entry));
        if entry.context_length > kept.context_length {
            *kept = entry;
        }
    }
    let mut entries: Vec<_> = by_id.into_values().collect();
    entries.sort_by_key(|(place, _)| *place);
    let texts: Vec<_> = entries.into_iter().map(|(_, entry)| &entry.text).collect();
    serde_json::to_string(&texts).ok().filter(|_| !texts.is_empty())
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
        assert_eq!(
            &*union(&lists).openai.unwrap(),
            r#"{"object":"list","data":[{"id":"m","x":1.0},{"id":"z"},{"id":"a"}]}"#
        );
        assert_eq!(union(&[]).openai, None);
    }
}
