//! Which members serve which models.

use std::{net::SocketAddr, sync::Arc};

use super::{Absent, Pool};
use crate::{
    Effect,
    endpoint::{FamilyId, ServedModels},
};

impl Pool {
    /// False when any endpoint will do for every model.
    pub fn routes_by_model(&self) -> bool {
        self.routes_by_model
    }

    /// Whether members differ in their models, or a new one may have a model that no member has.
    pub fn is_mixed(&self) -> bool {
        self.catalog.is_mixed() || self.absent.models().any(|(name, _)| self.catalog.get(name).is_none())
    }

    /// Whether a member lists the model, and not all that might serve it have denied it.
    pub fn serves(&self, model: &str) -> bool {
        self.serving(model).next().is_some()
    }

    /// A model that no member lists may be an adapter that is about to be loaded.
    pub fn may_be_adapter(&self, model: &str) -> bool {
        self.catalog.get(model).is_none_or(|entry| entry.is_adapter()) || !self.serves(model)
    }

    pub fn absent(&self) -> &Arc<Absent> {
        &self.absent
    }

    /// Whether the model exists, and no member lists it.
    pub fn is_absent(&self, model: &str) -> bool {
        self.catalog.get(model).is_none() && self.absent.contains(model)
    }

    pub fn name_models(&mut self, names: Vec<Arc<str>>, effects: &mut Vec<Effect>) {
        Arc::make_mut(&mut self.absent).named = names;
        self.models_changed(effects);
    }

    pub fn has_sound_endpoint_for(&self, model: &str) -> bool {
        let is_sound = |at: usize| self.endpoints[at].health().is_sound() && self.endpoints[at].role().decodes();
        match self.catalog.get(model) {
            Some(_) => self.serving(model).any(is_sound),
            None => !self.is_absent(model) && (0..self.members).any(is_sound),
        }
    }

    pub fn family_of(&self, model: Option<&str>) -> FamilyId {
        let of_adapter =
            |model| Some(self.endpoints[self.by_id[self.catalog.get(model)?.listed_by().first()?]].family().decoders());
        model.and_then(|model| self.families.named(model).or_else(|| of_adapter(model))).unwrap_or_default()
    }

    /// The name under which the members list what a request asks for, if that is not its `model`. SGLang takes an
    /// adapter as `base:adapter`, or in a field of its own.
    pub fn listed_name(&self, model: Option<&str>, adapter: Option<&Arc<str>>) -> Option<Arc<str>> {
        let unlisted = model.filter(|model| self.catalog.get(model).is_none() && !self.absent.contains(model));
        let splits = unlisted.into_iter().flat_map(|model| model.match_indices(':').map(|(at, _)| model.split_at(at)));
        let mut named = splits.filter(|(base, _)| self.families.named(base.trim()).is_some());
        let in_name = named.next().map(|(_, adapter)| adapter[1..].trim().into());
        in_name.or_else(|| adapter.filter(|adapter| self.catalog.get(adapter).is_some()).cloned())
    }

    /// Edits what the endpoint at `address` serves. `edit` returns whether it changed anything, and so does this.
    pub fn update_models(
        &mut self,
        address: SocketAddr,
        effects: &mut Vec<Effect>,
        mut edit: impl FnMut(&mut ServedModels) -> bool,
    ) -> bool {
        self.positions(address)
            .fold(false, |changed, position| self.update_models_at(position, effects, &mut edit) | changed)
    }

    fn update_models_at(
        &mut self,
        position: usize,
        effects: &mut Vec<Effect>,
        edit: impl FnOnce(&mut ServedModels) -> bool,
    ) -> bool {
        let endpoint = &mut self.endpoints[position];
        let before = endpoint.models().clone();
        let changed = edit(endpoint.models_mut());
        if changed && position < self.members {
            let (id, after) = (endpoint.id(), endpoint.models());
            if !after.has_names_of(&before) {
                self.catalog.remove(id, &before);
                self.catalog.add(id, after);
                Arc::make_mut(&mut self.absent).note_arrival(after);
            }
            if after.denied().len() > 0 {
                self.denying.insert(id);
            } else {
                self.denying.remove(&id);
            }
            if let Some(family) = self.families.of(after).filter(|&family| family != endpoint.family().decoders()) {
                endpoint.join(family);
                self.families.count(&self.endpoints[..self.members]);
            }
            self.models_changed(effects);
        }
        changed
    }

    pub(super) fn models_changed(&mut self, effects: &mut Vec<Effect>) {
        let mut denied = self.denying.iter().flat_map(|id| self.endpoints[self.by_id[id]].models().denied());
        let routes_by_model = self.is_mixed() || denied.any(|model| self.serves(model));
        if std::mem::replace(&mut self.routes_by_model, routes_by_model)
            || routes_by_model
            || self.members().iter().any(|it| it.role().prefills_for_others())
        {
            effects.push(Effect::ModelMapChanged);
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
