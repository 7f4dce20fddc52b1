//! The InferencePool resource. It is only read: its status belongs to gateway controllers.

use std::collections::BTreeMap;

use kube::api::{ApiResource, GroupVersionKind};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::pod::Selection;

const STABLE: &str = "inference.networking.k8s.io";
const EXPERIMENTAL: &str = "inference.networking.x-k8s.io";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(into = "&str")]
pub enum Group {
    #[default]
    #[value(name = STABLE)]
    Stable,
    #[value(name = EXPERIMENTAL)]
    Experimental,
}

impl From<Group> for &str {
    fn from(group: Group) -> Self {
        group.name()
    }
}

type Labels = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct V1 {
    selector: V1Selector,
    target_ports: Vec<V1Port>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct V1Selector {
    match_labels: Labels,
}

#[derive(Deserialize)]
struct V1Port {
    number: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct V1Alpha2 {
    selector: Labels,
    target_port_number: u16,
}

impl Group {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stable => STABLE,
            Self::Experimental => EXPERIMENTAL,
        }
    }

    pub fn resource(self) -> ApiResource {
        let version = match self {
            Self::Stable => "v1",
            Self::Experimental => "v1alpha2",
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(self.name(), version, "InferencePool"))
    }

    /// What a pool's `spec` selects, or what is wrong with it.
    pub fn selection(self, spec: &Value) -> Result<Selection, String> {
        let (labels, ports) = match self {
            Self::Stable => V1::deserialize(spec)
                .map(|spec| (spec.selector.match_labels, spec.target_ports.iter().map(|port| port.number).collect())),
            Self::Experimental => {
                V1Alpha2::deserialize(spec).map(|spec| (spec.selector, vec![spec.target_port_number]))
            }
        }
        .map_err(|error| error.to_string())?;
        if labels.is_empty() || ports.is_empty() {
            return Err("it needs at least one label and one target port".into());
        }
        let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        Ok(Selection::new(labels.join(","), ports))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_versions_give_a_selection() {
        let labels = json!({"b": "2", "a": "1"});
        let v1 = json!({"selector": {"matchLabels": labels}, "targetPorts": [{"number": 81}, {"number": 80}]});
        assert_eq!(Group::Stable.selection(&v1), Ok(Selection::new("a=1,b=2".into(), vec![80, 81])));
        let old = json!({"selector": labels, "targetPortNumber": 80});
        assert_eq!(Group::Experimental.selection(&old), Ok(Selection::new("a=1,b=2".into(), vec![80])));
    }

    #[test]
    fn an_empty_selector_does_not_select_every_pod() {
        let spec = json!({"selector": {}, "targetPortNumber": 80});
        assert!(Group::Experimental.selection(&spec).unwrap_err().contains("at least one label"));
    }
}
