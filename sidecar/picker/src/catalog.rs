//! Which endpoints serve which models.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use crate::{Model, clock::Moment, endpoint::EndpointState};

/// Clients choose the names that are not found, so only so many are remembered, and only names of a sane length.
const MAX_DENIALS: usize = 32;
const MAX_NAME_BYTES: usize = 1024;
const DENIAL_LIFE: Duration = Duration::from_secs(60);

/// What one endpoint has said of its models.
#[derive(Debug, Default)]
pub(crate) struct ServedModels {
    /// Its `/v1/models`, which is complete.
    list: Option<Vec<Model>>,
    /// The names on its metrics, which stand in for a list.
    labels: Vec<Arc<str>>,
    /// Whether it has been asked for a list yet, and when it last answered.
    pub answered: Option<Moment>,
    /// Names that it replied "not found" to, and when to try them again.
    denials: Vec<(Arc<str>, Moment)>,
}

impl ServedModels {
    pub fn has_list(&self) -> bool {
        self.list.is_some()
    }

    pub fn is_known(&self) -> bool {
        self.has_list() || !self.labels.is_empty()
    }

    pub fn names(&self) -> impl Iterator<Item = &Arc<str>> {
        let labels = if self.has_list() { &[][..] } else { &self.labels };
        self.list.iter().flatten().map(|model| &model.name).chain(labels)
    }

    pub fn denies(&self, model: &str) -> bool {
        self.denials.iter().any(|(name, _)| **name == *model)
    }

    /// Like the other setters, returns whether anything changed.
    pub fn set_list(&mut self, list: Option<Vec<Model>>, now: Moment) -> bool {
        let list = list.filter(|list| !list.is_empty());
        let changed = self.answered.replace(now).is_none() || self.list != list;
        if changed {
            self.list = list;
            self.denials.clear();
        }
        changed
    }

    pub fn set_labels(&mut self, labels: &[Arc<str>]) -> bool {
        let changed = !labels.is_empty() && self.labels != labels;
        if changed {
            self.labels = labels.to_vec();
        }
        changed
    }

    pub fn deny(&mut self, model: &Arc<str>, now: Moment) -> bool {
        if model.len() > MAX_NAME_BYTES || self.denies(model) {
            return false;
        }
        if self.denials.len() == MAX_DENIALS {
            self.denials.remove(0);
        }
        self.denials.push((model.clone(), now + DENIAL_LIFE));
        true
    }

    pub fn expire_denials(&mut self, now: Moment) -> bool {
        let before = self.denials.len();
        self.denials.retain(|&(_, until)| now < until);
        self.denials.len() < before
    }
}

#[derive(Debug, Default)]
pub(crate) struct Entry {
    /// Positions in the pool, in order.
    pub endpoints: Vec<usize>,
    pub is_adapter: bool,
}

/// The pool's served models, by model.
#[derive(Debug, Default)]
pub(crate) struct Catalog {
    entries: BTreeMap<Arc<str>, Entry>,
    map: Vec<(Arc<str>, Vec<SocketAddr>)>,
}

impl Catalog {
    pub fn get(&self, model: &str) -> Option<&Entry> {
        self.entries.get(model)
    }

    /// Empty when any endpoint will do for every model.
    pub fn map(&self) -> &[(Arc<str>, Vec<SocketAddr>)] {
        &self.map
    }

    /// Returns whether the map changed.
    pub fn rebuild(&mut self, endpoints: &[EndpointState]) -> bool {
        self.entries.clear();
        for (position, endpoint) in endpoints.iter().enumerate() {
            for name in endpoint.models.names() {
                self.entries.entry(name.clone()).or_default().endpoints.push(position);
            }
            for adapter in endpoint.models.list.iter().flatten().filter(|model| model.parent.is_some()) {
                self.entries.entry(adapter.name.clone()).or_default().is_adapter = true;
            }
        }
        // An endpoint that does not say may serve anything. But where models differ, a new endpoint is asked before it is tried.
        let known = endpoints.iter().filter(|endpoint| endpoint.models.is_known()).count();
        let mixed = self.entries.values().any(|entry| entry.endpoints.len() < known);
        let silent =
            |endpoint: &EndpointState| !endpoint.models.is_known() && (!mixed || endpoint.models.answered.is_some());
        let silent: Vec<_> = (0..endpoints.len()).filter(|&position| silent(&endpoints[position])).collect();
        for (name, entry) in &mut self.entries {
            entry.endpoints.extend(&silent);
            entry.endpoints.sort_unstable();
            entry.endpoints.dedup();
            entry.endpoints.retain(|&position| !endpoints[position].models.denies(name));
        }
        self.entries.retain(|_, entry| !entry.endpoints.is_empty());

        let mut map = Vec::new();
        if self.entries.values().any(|entry| entry.endpoints.len() < endpoints.len()) {
            let addresses = |entry: &Entry| entry.endpoints.iter().map(|&at| endpoints[at].identity.address).collect();
            map.extend(self.entries.iter().map(|(name, entry)| (name.clone(), addresses(entry))));
        }
        let changed = map != self.map;
        self.map = map;
        changed
    }
}
