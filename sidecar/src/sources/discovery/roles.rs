//! What a pod is for, by its labels.

use serde::Serialize;
use usher_picker::Role;

use super::selector::{Labels, Selector};

pub const ROLE_LABEL: &str = "llm-d.ai/role";

#[derive(Clone, Debug, Default, clap::Args, Serialize)]
#[group(skip)]
pub struct Roles {
    /// Use only the pods with these labels. Separate alternatives by ;
    #[arg(long, value_name = "SELECTOR", help_heading = HEADING)]
    label_filter: Option<Selector>,
    /// The pods that prefill for others [default: by the label llm-d.ai/role]
    #[arg(long, value_name = "SELECTOR", help_heading = HEADING)]
    prefill_selector: Option<Selector>,
    /// The pods that take clients' requests [default: by that label, else those that do not prefill]
    #[arg(long, value_name = "SELECTOR", help_heading = HEADING)]
    decode_selector: Option<Selector>,
    #[arg(skip)]
    #[serde(skip)]
    pub disaggregates: bool,
}

const HEADING: &str = "Disaggregation";

/// Whether a value of the role label says to prefill for others, and to decode.
pub fn duties(role: &str) -> Option<(bool, bool)> {
    match role {
        "prefill" | "encode-prefill" => Some((true, false)),
        "prefill-decode" | "both" | "encode-prefill-decode" => Some((true, true)),
        "decode" => Some((false, true)),
        "encode" => Some((false, false)),
        _ => None,
    }
}

impl Roles {
    /// The role of a pod that was found by a `selector`, or why it has none.
    pub fn of(&self, labels: &Labels, selector: &str) -> Result<Role, &'static str> {
        if self.label_filter.as_ref().is_some_and(|filter| !filter.matches(labels)) {
            return Err("its labels do not match --label-filter");
        }
        // A gateway that is pointed at the pods of one role, and pairs none, is meant to use those pods.
        let label_counts = self.disaggregates || !selector.contains(ROLE_LABEL);
        let labelled = labels.get(ROLE_LABEL).filter(|_| label_counts).and_then(|role| duties(role));
        let selected = |selector: &Option<Selector>| selector.as_ref().map(|selector| selector.matches(labels));
        let prefills = selected(&self.prefill_selector).or(labelled.map(|duties| duties.0)).unwrap_or(false);
        let decodes = selected(&self.decode_selector).or(labelled.map(|duties| duties.1)).unwrap_or(!prefills);
        match (prefills, decodes) {
            (true, true) => Ok(Role::PrefillDecode),
            (true, false) => Ok(Role::Prefill),
            (false, true) => Ok(Role::Decode),
            (false, false) => Err("its labels say that it neither prefills nor decodes"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(key: &str, value: &str) -> Labels {
        [(key.into(), value.into())].into()
    }

    #[test]
    fn the_label_gives_the_role_unless_the_pool_was_selected_by_it() {
        let role = |value, selector| Roles::default().of(&labels(ROLE_LABEL, value), selector).ok();
        let roles = ["prefill", "both", "decode", "worker", "encode"].map(|value| role(value, "app=m"));
        assert_eq!(
            roles,
            [Some(Role::Prefill), Some(Role::PrefillDecode), Some(Role::Decode), Some(Role::Decode), None]
        );
        assert_eq!(role("prefill", "llm-d.ai/role=prefill"), Some(Role::Decode));
    }

    #[test]
    fn selectors_give_roles_and_the_filter_narrows_the_pool() {
        let roles =
            Roles { prefill_selector: "tier=p".parse().ok(), label_filter: "tier".parse().ok(), ..Roles::default() };
        assert_eq!(["p", "d"].map(|tier| roles.of(&labels("tier", tier), "")), [Ok(Role::Prefill), Ok(Role::Decode)]);
        assert!(roles.of(&Labels::new(), "").is_err());
    }
}
