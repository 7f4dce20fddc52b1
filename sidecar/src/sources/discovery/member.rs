//! What a source says about the pool.

use std::{net::SocketAddr, sync::Arc};

use usher_picker::Role;

use super::selector::Labels;

/// A DisaggregatedSet gives all the pods of one rollout the same.
const REVISION_LABEL: &str = "disaggregatedset.x-k8s.io/revision";

/// Everything that a source knows at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    /// `None` until the first complete list. Sorted by name and address; no two eligible members share an address.
    pub members: Option<Vec<Member>>,
    /// What is keeping the list incomplete, empty or stale, in words for `/readyz` and the debug endpoint.
    pub problem: Option<String>,
}

/// One port of one pod, or one address of a list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Member {
    /// `namespace/name` for a pod, else the entry as the user wrote it.
    pub name: Arc<str>,
    pub address: Option<SocketAddr>,
    /// Changes when the pod is replaced or one of its containers restarts.
    pub incarnation: u64,
    pub node: Option<Arc<str>>,
    /// Why the member may get no requests. Always set if there is no address.
    pub excluded: Option<String>,
    /// Which of the gateway's sources lists it.
    pub source: usize,
    pub role: Role,
    pub revision: Option<Arc<str>>,
}

impl Member {
    /// Gives it a role, or excludes it for having none, and the revision that its labels name.
    pub(super) fn cast(self, role: Result<Role, &str>, labels: &Labels) -> Self {
        let revision = labels.get(REVISION_LABEL).map(|revision| revision.as_str().into());
        Self {
            revision,
            role: role.unwrap_or_default(),
            excluded: role.err().map(Into::into).or(self.excluded),
            ..self
        }
    }

    /// The member's address, if it may get requests.
    pub fn eligible(&self) -> Option<SocketAddr> {
        self.address.filter(|_| self.excluded.is_none())
    }
}
