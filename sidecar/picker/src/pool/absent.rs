//! The models that exist although no member lists them. Their requests wait for a pod, or get 503, and not another
//! model's 404.

use std::{collections::BTreeMap, sync::Arc};

use crate::{catalog::Catalog, endpoint::ServedModels};

const MAX_REMEMBERED: usize = 4096;

#[derive(Clone, Debug, Default)]
pub(crate) struct Absent {
    /// The models whose last endpoint has left, each with its base model.
    departed: BTreeMap<Arc<str>, Arc<str>>,
    pub named: Vec<Arc<str>>,
}

impl Absent {
    pub fn contains(&self, model: &str) -> bool {
        self.departed.contains_key(model) || self.named.iter().any(|name| **name == *model)
    }

    /// Each name, with its base model. A member may list a named one.
    pub fn models(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<str>)> {
        self.departed.iter().chain(self.named.iter().map(|name| (name, name)))
    }

    /// An endpoint with these `models` has been taken out of the `catalog`.
    pub fn note_departure(&mut self, models: &ServedModels, catalog: &Catalog) {
        // Any pod of its base model may be able to load an adapter.
        let gone = models.with_bases().filter(|(name, base)| catalog.get(name).or(catalog.get(base)).is_none());
        let room = MAX_REMEMBERED - self.departed.len();
        self.departed.extend(gone.take(room).map(|(name, base)| (name.clone(), base.clone())));
    }

    pub fn note_arrival(&mut self, models: &ServedModels) {
        if !self.departed.is_empty() {
            // An adapter that its returning server does not list is not waiting for a pod.
            self.departed.retain(|name, base| models.names().all(|listed| listed != name && listed != base));
        }
    }
}
