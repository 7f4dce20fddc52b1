//! Model rewrites, in the shape of an InferenceModelRewrite's spec.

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
    /// Set on all of a rule's targets, or on none for equal shares. A target with 0 gets no new conversation.
    pub weight: Option<u32>,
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
            if targets.iter().all(|target| target.weight == Some(0)) {
                return Err(format!("rules[{index}].targets: give at least one a weight above 0"));
            }
        }
        Ok(())
    }
}

impl Rule {
    /// The name that a request gets. Where there is a choice, `roll` makes it: a number that is as good as random.
    ///
    /// Each target has one stretch of all numbers, so a change of weights moves no more rolls than it must.
    pub(super) fn target(&self, roll: impl FnOnce() -> u64) -> Option<&str> {
        let weight = |target: &Target| u128::from(target.weight.unwrap_or(1));
        let has_choice = self.targets.iter().filter(|target| weight(target) > 0).count() > 1;
        let total: u128 = self.targets.iter().map(weight).sum();
        let point = if has_choice { (u128::from(roll()) * total) >> u64::BITS } else { 0 };
        let mut passed = 0;
        let chosen = self.targets.iter().find(|target| {
            passed += weight(target);
            point < passed
        });
        chosen.map(|target| target.model_rewrite.as_str())
    }
}

/// An exact rule beats a catch-all; then the earlier rewrite wins, then the earlier rule.
pub(super) fn rule_for<'a>(rewrites: &'a [Rewrite], model: &str) -> Option<&'a Rule> {
    let rules = || rewrites.iter().flat_map(|rewrite| &rewrite.rules);
    let exact = rules().find(|rule| rule.matches.iter().any(|candidate| candidate.model.value == model));
    exact.or_else(|| rules().find(|rule| rule.matches.is_empty()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn rewrite(rules: Value) -> Rewrite {
        serde_json::from_value(json!({"rules": rules})).unwrap()
    }

    fn target<'a>(rewrites: &'a [Rewrite], model: &str, thousandths: u64) -> Option<&'a str> {
        rule_for(rewrites, model)?.target(|| u64::MAX / 1000 * thousandths + 1000)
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
        let targets =
            [("none", 0), ("a", 9), ("b", 1)].map(|(name, weight)| json!({"modelRewrite": name, "weight": weight}));
        let rewrites = [rewrite(json!([{"targets": targets}]))];
        assert_eq!((0..1000).filter(|&roll| target(&rewrites, "m", roll) == Some("a")).count(), 900);
    }

    #[test]
    fn weights_on_only_some_targets_are_refused() {
        let mixed = rewrite(json!([{"targets": [{"modelRewrite": "a", "weight": 9}, {"modelRewrite": "b"}]}]));
        assert!(mixed.check().unwrap_err().contains("weight"));
        assert!(rewrite(json!([{"targets": [{"modelRewrite": "a", "weight": 0}]}])).check().is_err());
        assert!(rewrite(json!([{"targets": []}])).check().is_err());
    }
}
