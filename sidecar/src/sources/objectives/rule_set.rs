//! The cluster's rules, in their order of precedence.

use std::collections::{BTreeMap, BTreeSet};

use usher_api::request::{Rewrite, Rules};

use super::object::{Content, Kind, Object};

#[derive(Debug, Default)]
pub struct RuleSet {
    objectives: BTreeMap<String, i32>,
    /// Oldest first.
    rewrites: Vec<Rewrite>,
    /// Each bad object, and what is wrong with it.
    pub skipped: BTreeSet<(String, String)>,
}

impl RuleSet {
    /// Of objects that share a kind and a name, the first counts.
    pub fn new(objects: impl IntoIterator<Item = (Kind, Object)>) -> Self {
        let mut seen = BTreeSet::new();
        let mut objects = Vec::from_iter(objects);
        objects.retain(|(kind, object)| seen.insert((*kind, object.name.clone())));
        objects.sort_by_key(|(_, object)| (object.created.clone(), object.name.clone()));

        let mut rules = Self::default();
        for (kind, Object { name, content, .. }) in objects {
            match content {
                Ok(Content::Priority(priority)) => rules.objectives.extend([(name, priority)]),
                Ok(Content::Rewrite(rewrite)) => rules.rewrites.push(rewrite),
                Err(cause) => rules.skipped.extend([(format!("{} {name}", kind.name()), cause)]),
            }
        }
        rules
    }

    /// The rules that are there count as the oldest, so they win.
    pub fn add_to(&self, rules: &mut Rules) {
        for (name, &priority) in &self.objectives {
            rules.classifier.objectives.entry(name.clone()).or_insert(priority.into());
        }
        rules.rewrites.extend_from_slice(&self.rewrites);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::object::tests::read, *};

    fn object(kind: Kind, name: &str, year: u32, priority: i32) -> (Kind, Object) {
        (kind, read(kind, name, year, json!({"poolRef": {"name": "ours"}, "priority": priority})).unwrap())
    }

    #[test]
    fn rewrites_go_by_age_after_those_of_the_file() {
        let objects = [("a", 2026), ("c", 2025), ("b", 2025), ("a", 2020)];
        let rules = RuleSet::new(objects.map(|(name, year)| object(Kind::Rewrite, name, year, 0)));
        let mut from_file =
            Rules { rewrites: vec![Rewrite { name: "file".into(), rules: vec![] }], ..Rules::default() };
        rules.add_to(&mut from_file);
        let names: Vec<_> = from_file.rewrites.into_iter().map(|rewrite| rewrite.name).collect();
        assert_eq!(names, ["file", "b", "c", "a"]);
    }

    #[test]
    fn an_objective_of_the_file_wins_and_then_the_first_of_a_name() {
        let objects = [("a", 1), ("b", 2), ("b", 3)];
        let rules = RuleSet::new(objects.map(|(name, priority)| object(Kind::Objective, name, 2026, priority)));
        let mut from_file = Rules::default();
        from_file.classifier.objectives.insert("a".into(), 9.into());
        rules.add_to(&mut from_file);
        assert_eq!(from_file.classifier.objectives, [("a".into(), 9.into()), ("b".into(), 2.into())].into());
    }
}
