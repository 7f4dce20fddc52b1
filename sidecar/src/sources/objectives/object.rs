//! Reads one object, in any of its API versions.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, Time};
use kube::{
    ResourceExt as _,
    api::DynamicObject,
    core::{Selector, SelectorExt as _},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use usher_api::request::{Rewrite, Rule};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug)]
pub struct Pool {
    pub group: &'static str,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Objective,
    Rewrite,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Objective => "InferenceObjective",
            Self::Rewrite => "InferenceModelRewrite",
        }
    }
}

/// An object that refers to the pool, or may.
#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub name: String,
    pub created: Option<Time>,
    /// Set if the object refers to pools only by their labels.
    selector: Option<Selector>,
    /// What the object says, or what is wrong with it.
    pub content: Result<Content, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Priority(i32),
    Rewrite(Rewrite),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct References {
    pool_ref: Option<Reference>,
    pool_refs: Option<Vec<Reference>>,
    pool_selector: Option<LabelSelector>,
}

#[derive(Deserialize)]
struct Reference {
    group: Option<String>,
    kind: Option<String>,
    name: String,
}

#[derive(Deserialize)]
struct ObjectiveSpec {
    priority: Option<i32>,
}

#[derive(Deserialize)]
struct RewriteSpec {
    rules: Option<Vec<Rule>>,
}

impl Object {
    /// `None` if the object is another pool's, or is being deleted.
    pub fn read(kind: Kind, object: &DynamicObject, pool: &Pool) -> Option<Self> {
        let spec = object.data.get("spec").filter(|_| object.metadata.deletion_timestamp.is_none())?;
        let name = object.name_any();
        let created = object.creation_timestamp();
        let (selector, content) = match parse::<References>(spec) {
            Ok(references) if references.name(pool) => (None, content(kind, &name, spec)),
            Ok(references) => match Selector::try_from(references.pool_selector?) {
                Ok(selector) => (Some(selector), content(kind, &name, spec)),
                Err(error) => (None, Err(format!("spec.poolSelector: {error}"))),
            },
            Err(error) => (None, Err(error)),
        };
        Some(Self { name, created, selector, content })
    }

    pub fn applies(&self, pool_labels: Option<&Labels>) -> bool {
        self.selector.as_ref().is_none_or(|selector| pool_labels.is_some_and(|labels| selector.matches(labels)))
    }
}

impl References {
    fn name(&self, pool: &Pool) -> bool {
        self.pool_ref.iter().chain(self.pool_refs.iter().flatten()).any(|Reference { group, kind, name }| {
            *name == pool.name
                && group.as_ref().is_none_or(|group| group == pool.group)
                && kind.as_ref().is_none_or(|kind| kind == "InferencePool")
        })
    }
}

fn content(kind: Kind, name: &str, spec: &Value) -> Result<Content, String> {
    match kind {
        Kind::Objective => Ok(Content::Priority(parse::<ObjectiveSpec>(spec)?.priority.unwrap_or(0))),
        Kind::Rewrite => {
            let rewrite = Rewrite { name: name.into(), rules: parse::<RewriteSpec>(spec)?.rules.unwrap_or_default() };
            rewrite.check().map_err(|error| format!("spec.{error}"))?;
            Ok(Content::Rewrite(rewrite))
        }
    }
}

fn parse<T: DeserializeOwned>(spec: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(spec).map_err(|error| format!("spec.{error}"))
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;

    pub fn read(kind: Kind, name: &str, year: u32, spec: Value) -> Option<Object> {
        let metadata = json!({"name": name, "creationTimestamp": format!("{year}-01-01T00:00:00Z")});
        let object = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        Object::read(kind, &object, &Pool { group: "inference.networking.k8s.io", name: "ours".into() })
    }

    #[test]
    fn only_what_refers_to_the_pool_applies() {
        let labels = Labels::from([("tier".into(), "gold".into())]);
        let silver = json!({"matchExpressions": [{"key": "tier", "operator": "In", "values": ["silver"]}]});
        for (spec, expected) in [
            (json!({"poolRef": {"name": "ours"}}), true),
            (json!({"poolRef": {"name": "theirs"}}), false),
            (json!({"poolRef": {"name": "ours", "group": "inference.networking.x-k8s.io"}}), false),
            (json!({"poolRef": {"name": "ours", "kind": "Service"}}), false),
            (json!({"poolRefs": [{"name": "theirs"}, {"name": "ours"}], "poolSelector": silver}), true),
            (json!({"poolSelector": {"matchLabels": {"tier": "gold"}}}), true),
            (json!({"poolSelector": {}}), true),
            (json!({"poolSelector": silver}), false),
            (json!({"priority": 1}), false),
        ] {
            let object = read(Kind::Objective, "a", 2026, spec.clone());
            assert_eq!(object.is_some_and(|object| object.applies(Some(&labels))), expected, "{spec}");
        }
    }

    #[test]
    fn a_bad_object_names_its_field() {
        let cause = |kind, field: &str, value: Value| {
            read(kind, "a", 2026, json!({"poolRef": {"name": "ours"}, field: value})).unwrap().content.unwrap_err()
        };
        assert!(cause(Kind::Objective, "priority", "high".into()).starts_with("spec.priority: "));
        assert!(cause(Kind::Rewrite, "rules", json!([{"targets": []}])).starts_with("spec.rules[0].targets: "));
        let regex = json!([{"matches": [{"model": {"type": "Regex", "value": "a"}}], "targets": []}]);
        assert!(cause(Kind::Rewrite, "rules", regex).starts_with("spec.rules[0].matches[0].model.type: "));
    }
}
