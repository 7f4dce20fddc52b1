//! Which endpoints list which models. A change costs as much as one endpoint's list, however large the pool is.

use std::sync::Arc;

use foldhash::HashMap;

use crate::endpoint::{EndpointId, ServedModels};

#[derive(Debug, Default)]
pub(crate) struct Entry {
    /// In order.
    listed_by: Vec<EndpointId>,
    /// How many lists call the model an adapter.
    as_adapter: usize,
}

impl Entry {
    pub fn listed_by(&self) -> &[EndpointId] {
        &self.listed_by
    }

    pub fn is_adapter(&self) -> bool {
        self.as_adapter > 0
    }
}

#[derive(Debug, Default)]
pub(crate) struct Catalog {
    entries: HashMap<Arc<str>, Entry>,
    /// How many endpoints have said what they serve.
    known: usize,
    /// The length of all entries' `listed_by`, together.
    listings: usize,
}

impl Catalog {
    pub fn get(&self, model: &str) -> Option<&Entry> {
        self.entries.get(model)
    }

    pub fn known_endpoints(&self) -> usize {
        self.known
    }

    /// Whether one endpoint lacks a model that another lists.
    pub fn is_mixed(&self) -> bool {
        self.listings < self.entries.len() * self.known
    }

    pub fn add(&mut self, endpoint: EndpointId, models: &ServedModels) {
        self.known += usize::from(models.is_known());
        for (name, is_adapter) in models.entries() {
            let entry = self.entries.entry(name.clone()).or_default();
            entry.as_adapter += usize::from(is_adapter);
            if let Err(position) = entry.listed_by.binary_search(&endpoint) {
                entry.listed_by.insert(position, endpoint);
                self.listings += 1;
            }
        }
    }

    /// Undoes [`Self::add`] of the same `models`.
    pub fn remove(&mut self, endpoint: EndpointId, models: &ServedModels) {
        self.known -= usize::from(models.is_known());
        for (name, is_adapter) in models.entries() {
            let Some(entry) = self.entries.get_mut(name) else { continue };
            entry.as_adapter -= usize::from(is_adapter);
            if let Ok(position) = entry.listed_by.binary_search(&endpoint) {
                entry.listed_by.remove(position);
                self.listings -= 1;
            }
            if entry.listed_by.is_empty() {
                self.entries.remove(name);
            }
        }
    }
}
