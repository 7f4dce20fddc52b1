//! Which members serve which models.

use std::net::SocketAddr;

use super::Pool;
use crate::{Effect, Output, endpoint::ServedModels};

impl Pool {
    /// False when any endpoint will do for every model.
    pub fn routes_by_model(&self) -> bool {
        self.routes_by_model
    }

    pub fn is_mixed(&self) -> bool {
        self.catalog.is_mixed()
    }

    /// Whether a member lists the model, and not all that might serve it have denied it.
    pub fn serves(&self, model: &str) -> bool {
        self.serving(model).next().is_some()
    }

    /// A model that no member lists may be an adapter that is about to be loaded.
    pub fn may_be_adapter(&self, model: &str) -> bool {
        self.catalog.get(model).is_none_or(|entry| entry.is_adapter()) || !self.serves(model)
    }

    /// Edits what the endpoint at `address` serves. `edit` returns whether it changed anything, and so does this.
    pub fn update_models(
        &mut self,
        address: SocketAddr,
        effects: &mut Vec<Output>,
        edit: impl FnOnce(&mut ServedModels) -> bool,
    ) -> bool {
        let Some(&position) = self.by_address.get(&address) else { return false };
        let endpoint = &mut self.endpoints[position];
        let before = endpoint.models().clone();
        let changed = edit(endpoint.models_mut());
        if changed && position < self.members {
            let (id, after) = (endpoint.id(), endpoint.models());
            if !after.has_names_of(&before) {
                self.catalog.remove(id, &before);
                self.catalog.add(id, after);
            }
            if after.denied().len() > 0 {
                self.denying.insert(id);
            } else {
                self.denying.remove(&id);
            }
            self.models_changed(effects);
        }
        changed
    }

    pub(super) fn models_changed(&mut self, effects: &mut Vec<Output>) {
        let mut denied = self.denying.iter().flat_map(|id| self.endpoints[self.by_id[id]].models().denied());
        let routes_by_model = self.is_mixed() || denied.any(|model| self.serves(model));
        if std::mem::replace(&mut self.routes_by_model, routes_by_model) || routes_by_model {
            effects.push(Effect::ModelMapChanged.into());
        }
    }

    /// The positions of the members that serve a listed model, in no order.
    pub(super) fn serving(&self, model: &str) -> impl Iterator<Item = usize> {
        let (entry, mixed) = (self.catalog.get(model), self.is_mixed());
        let listing = entry.into_iter().flat_map(|entry| entry.listed_by()).map(|id| self.by_id[id]);
        let some_are_silent = entry.is_some() && self.catalog.known_endpoints() < self.members;
        let others = 0..if some_are_silent { self.members } else { 0 };
        let silent = others.filter(move |&position| self.endpoints[position].models().may_serve_anything(mixed));
        listing.chain(silent).filter(move |&position| !self.endpoints[position].models().denies(model))
    }
}
