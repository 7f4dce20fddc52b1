//! Model rewrites, in the shape of an InferenceModelRewrite's spec.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rewrite {
    #[serde(default)]
    pub name: String,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// The rule applies if any one of these matches. A rule with none catches every model.
    #[serde(default)]
    pub matches: Vec<Match>,
    pub targets: Vec<Target>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Match {
    pub model: ModelMatch,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelMatch {
    #[serde(default, rename = "type")]
    kind: MatchKind,
    pub value: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
enum MatchKind {
    #[default]
    Exact,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Target {
    pub model_rewrite: String,
    /// Set on all of a rule's targets, or on none for equal shares.
    pub weight: Option<NonZeroU32>,
}

impl Rewrite {
    /// Finds what the types let through but cannot be meant.
    pub fn check(&self) -> Result<(), String> {
        for (index, Rule { targets, .. }) in self.rules.iter().enumerate() {
            let weighted = targets.iter().filter(|target| target.weight.is_some()).count();
            if targets.is_empty() || targets.iter().any(|target| target.model_rewrite.is_empty()) {
                return Err(format!("rules[{index}].targets: give at least one, each with a modelRewrite"));
            }
            if weighted != 0 && weighted != targets.len() {
                return Err(format!("rules[{index}].targets: give a weight to all of them or to none"));
            }
        }
        Ok(())
    }
}

/// The name that `model` becomes. An exact rule beats a catch-all; then the earlier rewrite wins, then the earlier
/// rule.
pub fn target<'a>(rewrites: &'a [Rewrite], model: &str, roll: u64) -> Option<&'a str> {
    let rules = || rewrites.iter().flat_map(|rewrite| &rewrite.rules);
    let exact = rules().find(|rule| rule.matches.iter().any(|candidate| candidate.model.value == model));
    let targets = &exact.or_else(|| rules().find(|rule| rule.matches.is_empty()))?.targets;

    let weight = |target: &Target| target.weight.map_or(1, |weight| u64::from(weight.get()));
    let (point, mut passed) = (roll.checked_rem(targets.iter().map(weight).sum())?, 0);
    let chosen = targets.iter().find(|target| {
        passed += weight(target);
        point < passed
    });
    chosen.map(|target| target.model_rewrite.as_str())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn rewrite(rules: Value) -> Rewrite {
        serde_json::from_value(json!({"rules": rules})).unwrap()
    }

    #[test]
    fn exact_beats_catch_all_then_the_earlier_wins() {
        let rule = |to: &str, from: Value| json!({"matches": from, "targets": [{"modelRewrite": to}]});
        let a = json!([{"model": {"value": "x"}}, {"model": {"type": "Exact", "value": "a"}}]);
        let older = rewrite(json!([rule("all-1", json!([]))]));
        let newer = rewrite(json!([rule("all-2", json!([])), rule("a-1", a.clone()), rule("a-2", a)]));
        let rewrites = [older, newer];
        assert_eq!([target(&rewrites, "a", 0), target(&rewrites, "b", 0)], [Some("a-1"), Some("all-1")]);
    }

    #[test]
    fn targets_share_by_weight() {
        let targets = json!([{"modelRewrite": "a", "weight": 9}, {"modelRewrite": "b", "weight": 1}]);
        let rewrites = [rewrite(json!([{"targets": targets}]))];
        assert_eq!((0..1000).filter(|&roll| target(&rewrites, "m", roll) == Some("a")).count(), 900);
    }

    #[test]
    fn weights_on_only_some_targets_are_refused() {
        let mixed = rewrite(json!([{"targets": [{"modelRewrite": "a", "weight": 9}, {"modelRewrite": "b"}]}]));
        assert!(mixed.check().unwrap_err().contains("weight"));
        assert!(rewrite(json!([{"targets": []}])).check().is_err());
    }
}
