//! What one server has said of its models.

use std::{sync::Arc, time::Duration};

use crate::base::{Model, Moment};

/// Clients choose the names that are not found, so only so many are remembered, and only names of a sane length.
const MAX_DENIALS: usize = 32;
const MAX_NAME_BYTES: usize = 1024;
const DENIAL_LIFE: Duration = Duration::from_secs(60);

/// Cheap to clone, however many adapters it lists.
#[derive(Clone, Debug, Default)]
pub struct ServedModels {
    /// The server's `/v1/models`, which is complete.
    list: Option<Arc<[Model]>>,
    /// The longest that the list gives.
    pub context_length: Option<u32>,
    /// The names on its metrics, which stand in for a list.
    labels: Arc<[Arc<str>]>,
    /// When the server last answered a request for its list, with or without one.
    pub(crate) answered: Option<Moment>,
    /// Names that the server answered "not found" to, and when to try them again.
    denials: Vec<(Arc<str>, Moment)>,
}

impl ServedModels {
    pub fn has_list(&self) -> bool {
        self.list.is_some()
    }

    pub fn is_known(&self) -> bool {
        self.has_list() || !self.labels.is_empty()
    }

    /// A server that does not say what it serves may serve anything. Where servers have different models, that
    /// holds only `once_asked`.
    pub fn may_serve_anything(&self, once_asked: bool) -> bool {
        !self.is_known() && (!once_asked || self.answered.is_some())
    }

    pub fn names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.with_bases().map(|(name, _)| name)
    }

    /// The names that are not those of adapters.
    pub fn bases(&self) -> impl Iterator<Item = &Arc<str>> {
        self.with_bases().filter(|(name, base)| name == base).map(|(name, _)| name)
    }

    /// Each name, with the model that it adapts, or else with itself.
    pub fn with_bases(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<str>)> {
        let labels = if self.has_list() { &[][..] } else { &self.labels };
        let listed = self.list.iter().flat_map(|list| list.iter());
        let listed = listed.map(|model| (&model.name, model.parent.as_ref().unwrap_or(&model.name)));
        listed.chain(labels.iter().map(|name| (name, name)))
    }

    /// Whether `earlier`, a clone of this, has the same names.
    pub fn has_names_of(&self, earlier: &Self) -> bool {
        match (&self.list, &earlier.list) {
            (Some(list), Some(earlier)) => Arc::ptr_eq(list, earlier),
            (None, None) => self.labels == earlier.labels,
            _ => false,
        }
    }

    pub fn denied(&self) -> impl ExactSizeIterator<Item = &Arc<str>> {
        self.denials.iter().map(|(name, _)| name)
    }

    pub fn denies(&self, model: &str) -> bool {
        self.denied().any(|name| **name == *model)
    }

    /// Like the other setters, returns whether anything changed.
    pub(crate) fn set_list(&mut self, list: Option<Vec<Model>>, now: Moment) -> bool {
        let list = list.filter(|list| !list.is_empty());
        let changed = self.answered.replace(now).is_none() || self.list.as_deref() != list.as_deref();
        if changed {
            self.context_length = list.iter().flatten().filter_map(|model| model.context_length).max();
            self.list = list.map(Arc::from);
            self.denials.clear();
        }
        changed
    }

    pub fn set_labels(&mut self, labels: &[Arc<str>]) -> bool {
        let changed = !labels.is_empty() && *self.labels != *labels;
        if changed {
            self.labels = labels.into();
        }
        changed
    }

    pub(crate) fn deny(&mut self, model: &Arc<str>, now: Moment) -> bool {
        if model.len() > MAX_NAME_BYTES || self.denies(model) {
            return false;
        }
        if self.denials.len() == MAX_DENIALS {
            self.denials.remove(0);
        }
        self.denials.push((model.clone(), now + DENIAL_LIFE));
        true
    }

    pub(crate) fn expire_denials(&mut self, now: Moment) -> bool {
        self.denials.extract_if(.., |(_, until)| now >= *until).count() > 0
    }
}
