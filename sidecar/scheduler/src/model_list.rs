//! The lists of models that clients get, which are those of the whole pool.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use usher_api::{Head, Listing, apis::model_entry, request::Rules};
use usher_picker::Snapshot;

/// Each is `None` while no server gives one.
#[derive(Clone, Debug, Default)]
pub struct ModelLists {
    pub openai: Option<Arc<str>>,
    pub ollama: Option<Arc<str>>,
}

/// A body for the client. Some server is still asked for its list, since only it can check the client's key.
#[derive(Clone, Debug)]
pub struct Substitute {
    pub body: String,
    /// Where every server has its list, if the request is for another path.
    pub path: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct List<'a> {
    object: &'a str,
    data: Vec<Box<RawValue>>,
}

impl ModelLists {
    pub fn bytes(&self) -> usize {
        self.openai.iter().chain(&self.ollama).map(|list| list.len()).sum()
    }

    pub fn substitute(&self, rules: &Rules, head: &Head) -> Option<Substitute> {
        let (base, listing) = head.listing()?;
        let whole = self.openai.as_deref();
        let list = || rules.own_model_list(head, whole).or(whole.map(String::from));
        let body = match &listing {
            Listing::All => list(),
            Listing::Ollama => self.ollama.as_deref().map(String::from),
            Listing::One(id) => entries(&list()?).find(|(own, _)| own == id).map(|(_, entry)| entry.to_string()),
        };
        Some(Substitute { body: body?, path: (listing != Listing::All).then(|| format!("{base}/v1/models")) })
    }

    /// Adds the models that have no pod just now, and the aliases of those that exist.
    pub fn completed(&self, rules: &Rules, pool: &Snapshot) -> Self {
        let openai = self.openai.as_deref().and_then(|listed| complete(listed, rules, pool));
        Self { openai: openai.map(Arc::from), ollama: self.ollama.clone() }
    }
}

fn entries(list: &str) -> impl Iterator<Item = (String, Box<RawValue>)> + use<> {
    #[derive(Deserialize)]
    struct Entry {
        id: String,
    }
    let data = serde_json::from_str::<List>(list).map(|list| list.data).unwrap_or_default();
    data.into_iter().filter_map(|raw| Some((serde_json::from_str::<Entry>(raw.get()).ok()?.id, raw)))
}

fn complete(listed: &str, rules: &Rules, pool: &Snapshot) -> Option<String> {
    let existing = pool.base_models();
    // The longest context of each model. Long requests go to the servers that have it.
    let mut served = BTreeMap::<&str, Option<u32>>::new();
    for models in pool.endpoints.iter().map(|view| &view.models) {
        for name in models.names() {
            let length = served.entry(name).or_default();
            *length = models.context_length.max(*length);
        }
    }
    let all_rules = rules.rewrites.iter().flat_map(|rewrite| &rewrite.rules);
    let usable = all_rules.filter(|rule| rule.targets.iter().any(|it| existing.contains_key(&*it.model_rewrite)));
    let aliases: BTreeSet<_> = usable.flat_map(|rule| &rule.matches).map(|alias| alias.model.value.as_str()).collect();
    let names = existing.keys().map(|name| &**name).chain(aliases.iter().copied());
    let added: BTreeSet<_> = names.filter(|name| !served.contains_key(name)).collect();

    let added =
        added.into_iter().filter_map(|id| Some((id.into(), serde_json::value::to_raw_value(&model_entry(id)).ok()?)));
    let with_length = |(id, raw): (String, Box<RawValue>)| {
        if !aliases.contains(id.as_str()) {
            return Some(raw);
        }
        let mut entry: Value = serde_json::from_str(raw.get()).ok()?;
        if let Some(shortest) = rules.models_behind(&id).filter_map(|model| *served.get(model)?).min() {
            entry["max_model_len"] = shortest.into();
        }
        serde_json::value::to_raw_value(&entry).ok()
    };
    let data = entries(listed).chain(added).filter_map(with_length).collect();
    serde_json::to_string(&List { object: "list", data }).ok()
}
