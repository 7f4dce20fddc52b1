//! What matters about a pod, and which endpoints it gives.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use k8s_openapi::{api::core::v1 as api, jiff::Timestamp};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Member, selector::Labels};

/// The first that is present wins.
const ACTIVE_PORTS: [&str; 2] = ["llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports"];

/// Which pods, and which of their ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    pub labels: String,
    pub ports: Vec<u16>,
}

impl Selection {
    pub fn new(labels: String, mut ports: Vec<u16>) -> Self {
        ports.sort_unstable();
        ports.dedup();
        Self { labels, ports }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub created: Option<Timestamp>,
    pub labels: Labels,
    ip: Option<IpAddr>,
    node: Option<Arc<str>>,
    incarnation: u64,
    unfit: Option<&'static str>,
    /// `None` means all.
    active_ports: Option<Vec<u16>>,
}

impl From<api::Pod> for Pod {
    fn from(api::Pod { metadata, spec, status }: api::Pod) -> Self {
        let status = status.unwrap_or_default();
        let ip = status.pod_ip.and_then(|ip| ip.parse().ok());
        let ready = status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True");
        let unfit = if metadata.deletion_timestamp.is_some() {
            Some("the pod is terminating")
        } else if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
            Some("the pod has stopped")
        } else if ip.is_none() {
            Some("the pod has no IP address")
        } else {
            (!ready).then_some("the pod is not ready")
        };
        let restarts = status.container_statuses.iter().flatten().map(|it| u64::from(it.restart_count.unsigned_abs()));
        let annotations = metadata.annotations.unwrap_or_default();
        let active_ports = ACTIVE_PORTS.iter().find_map(|&name| annotations.get(name));
        Self {
            created: metadata.creation_timestamp.map(|time| time.0),
            labels: metadata.labels.unwrap_or_default(),
            ip,
            node: spec.and_then(|spec| spec.node_name).map(Into::into),
            incarnation: xxh3_64_with_seed(metadata.uid.unwrap_or_default().as_bytes(), restarts.sum()),
            unfit,
            active_ports: active_ports
                .map(|list| list.split(',').filter_map(|port| port.trim().parse().ok()).collect()),
        }
    }
}

impl Pod {
    /// One member for each port.
    pub fn members(&self, name: &str, ports: &[u16]) -> impl Iterator<Item = Member> {
        let name = Arc::<str>::from(name);
        ports.iter().map(move |&port| {
            let inactive = self.active_ports.as_ref().is_some_and(|active| !active.contains(&port));
            let inactive = inactive.then(|| format!("port {port} is not in the pod's active-ports annotation"));
            Member {
                name: name.clone(),
                address: self.ip.map(|ip| SocketAddr::new(ip, port)),
                incarnation: self.incarnation,
                node: self.node.clone(),
                excluded: self.unfit.map(String::from).or(inactive),
                ..Member::default()
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A ready pod, with one field of its `metadata` or `status` replaced.
    fn pod(part: &str, field: &str, value: Value) -> Pod {
        let mut pod = json!({
            "metadata": {"uid": "1"},
            "status": {"podIP": "fd00::7", "conditions": [{"type": "Ready", "status": "True"}]},
        });
        pod[part][field] = value;
        serde_json::from_value::<api::Pod>(pod).unwrap().into()
    }

    #[test]
    fn only_a_ready_pod_with_an_address_that_is_staying_is_fit() {
        for (pod, unfit) in [
            (pod("status", "phase", json!("Running")), None),
            (pod("status", "phase", json!("Failed")), Some("the pod has stopped")),
            (pod("status", "podIP", json!("")), Some("the pod has no IP address")),
            (
                pod("status", "conditions", json!([{"type": "Ready", "status": "Unknown"}])),
                Some("the pod is not ready"),
            ),
            (pod("metadata", "deletionTimestamp", json!("2026-01-01T00:00:00Z")), Some("the pod is terminating")),
        ] {
            assert_eq!(pod.unfit, unfit);
        }
    }

    #[test]
    fn the_annotation_narrows_the_ports_and_its_new_name_wins() {
        let [new, old] = ACTIVE_PORTS;
        for (annotations, expected) in [
            (json!({}), &[1, 2][..]),
            (json!({old: "2, 3"}), &[2]),
            (json!({old: "2", new: "1,x"}), &[1]),
            (json!({old: "2", new: ""}), &[]),
        ] {
            let pod = pod("metadata", "annotations", annotations);
            let ports: Vec<_> = pod.members("llm/a", &[1, 2]).filter_map(|it| Some(it.eligible()?.port())).collect();
            assert_eq!(ports, expected);
        }
    }

    #[test]
    fn a_restart_or_a_namesake_is_another_incarnation() {
        let restarted = |count| pod("status", "containerStatuses", json!([{"restartCount": count}])).incarnation;
        assert_eq!(restarted(0), pod("metadata", "uid", json!("1")).incarnation);
        assert_ne!(restarted(0), pod("metadata", "uid", json!("2")).incarnation);
        assert_ne!(restarted(0), restarted(1));
    }
}
