//! The endpoints, and which of them a request may go to.

use std::net::SocketAddr;

use foldhash::{HashMap, HashSet};

use crate::{
    Effect, Endpoint, Output, Request,
    catalog::Catalog,
    clock::Moment,
    endpoint::{EndpointId, EndpointState, ServedModels},
    engine::PoolEstimates,
};

/// An endpoint that fails a readiness probe is often back soon, with its requests and its cache. So many are kept.
const MAX_DEPARTED: usize = 32;

#[derive(Debug, Default)]
pub(crate) struct Pool {
    /// The members in order of address, then the departed, latest first.
    endpoints: Vec<EndpointState>,
    members: usize,
    by_address: HashMap<SocketAddr, usize>,
    by_id: HashMap<EndpointId, usize>,
    next_id: u64,
    avoided: HashSet<SocketAddr>,
    /// The members' models.
    catalog: Catalog,
    /// The members that have answered "not found" for some model lately.
    denying: HashSet<EndpointId>,
    routes_by_model: bool,
    pub estimates: PoolEstimates,
}

impl Pool {
    pub fn members(&self) -> &[EndpointState] {
        &self.endpoints[..self.members]
    }

    pub fn members_mut(&mut self) -> &mut [EndpointState] {
        &mut self.endpoints[..self.members]
    }

    /// The endpoint at an address, even if it has departed.
    pub fn at(&mut self, address: SocketAddr) -> Option<(&mut EndpointState, &mut PoolEstimates)> {
        Some((self.endpoints.get_mut(*self.by_address.get(&address)?)?, &mut self.estimates))
    }

    /// An endpoint, even if it has departed, unless another has taken its address.
    pub fn by_id(&mut self, id: EndpointId) -> Option<(&mut EndpointState, &mut PoolEstimates)> {
        Some((self.endpoints.get_mut(*self.by_id.get(&id)?)?, &mut self.estimates))
    }

    pub fn is_member(&self, id: EndpointId) -> bool {
        self.by_id.get(&id).is_some_and(|&position| position < self.members)
    }

    pub fn replace(&mut self, mut identities: Vec<Endpoint>, now: Moment, effects: &mut Vec<Output>) {
        identities.sort_by_key(|identity| identity.address);
        identities.dedup_by_key(|identity| identity.address);
        let ease_in_from = self.members().iter().any(|endpoint| endpoint.load().requests > 0).then_some(now);
        let mut old: Vec<_> = self.endpoints.drain(..).map(Some).collect();
        let mut changed = false;
        for identity in identities {
            let position = self.by_address.get(&identity.address).copied();
            let same_server = |endpoint: &mut EndpointState| endpoint.identity().incarnation == identity.incarnation;
            let known = position.and_then(|position| old[position].take_if(same_server));
            let stays = known.is_some() && position < Some(self.members);
            let mut endpoint = known.unwrap_or_else(|| {
                self.next_id += 1;
                EndpointState::new(EndpointId(self.next_id), identity.clone(), ease_in_from)
            });
            endpoint.rename(identity.name);
            endpoint.set_avoided(self.avoided.contains(&identity.address));
            if !stays {
                self.catalog.add(endpoint.id(), endpoint.models());
                changed = true;
            }
            self.endpoints.push(endpoint);
        }
        for leaver in old[..self.members].iter().flatten() {
            self.catalog.remove(leaver.id(), leaver.models());
            changed = true;
        }

        self.members = self.endpoints.len();
        self.by_address = self.endpoints.iter().map(EndpointState::address).zip(0..).collect();
        let departed = old.into_iter().flatten().filter(|endpoint| !self.by_address.contains_key(&endpoint.address()));
        self.endpoints.extend(departed.take(MAX_DEPARTED));
        self.by_address.extend(self.endpoints.iter().map(EndpointState::address).zip(0..).skip(self.members));
        self.by_id = self.endpoints.iter().map(EndpointState::id).zip(0..).collect();
        let denying = self.members().iter().filter(|endpoint| endpoint.models().denied().len() > 0);
        self.denying = denying.map(EndpointState::id).collect();
        if changed {
            self.models_changed(effects);
        }
    }

    pub fn avoid(&mut self, addresses: Vec<SocketAddr>) {
        self.avoided = addresses.into_iter().collect();
        for endpoint in &mut self.endpoints {
            endpoint.set_avoided(self.avoided.contains(&endpoint.address()));
        }
    }

    /// Ejects or restores an endpoint whose health has changed. A fault that all endpoints share ejects none.
    pub fn review(&mut self, address: SocketAddr, now: Moment, effects: &mut Vec<Output>) {
        let Some(&position) = self.by_address.get(&address).filter(|&&position| position < self.members) else {
            return;
        };
        let health = self.endpoints[position].health();
        if !health.deserves_ejection() {
            self.restore(position, now, effects);
        } else if !health.is_ejected() && self.members().iter().any(|endpoint| endpoint.health().is_sound()) {
            let endpoint = &mut self.endpoints[position];
            let reason = endpoint.health_mut().eject(now);
            effects.push(Effect::Ejected { name: endpoint.identity().name.clone(), address, reason }.into());
        }
    }

    /// Ends all ejections if the endpoints that were left to do the work have gone.
    pub fn review_all(&mut self, now: Moment, effects: &mut Vec<Output>) {
        if self.members().iter().all(|endpoint| endpoint.health().is_ejected()) {
            (0..self.members).for_each(|position| self.restore(position, now, effects));
        }
    }

    fn restore(&mut self, position: usize, now: Moment, effects: &mut Vec<Output>) {
        let endpoint = &mut self.endpoints[position];
        if let Some(after) = endpoint.health_mut().restore(now) {
            effects.push(
                Effect::Restored { name: endpoint.identity().name.clone(), address: endpoint.address(), after }.into(),
            );
        }
    }

    /// Fills `eligible` with the positions of the endpoints that may serve a request, in order.
    ///
    /// Only the subset is binding. Every other condition gives way rather than leave the request with no endpoint.
    pub fn eligible(&self, request: &Request, now: Moment, eligible: &mut Vec<usize>) {
        let endpoints = self.members();
        let allowed = |position: &usize| {
            let address = endpoints[*position].address();
            let covers = |given: &SocketAddr| given.ip() == address.ip() && [0, address.port()].contains(&given.port());
            request.subset.as_ref().is_none_or(|subset| subset.iter().any(covers))
        };
        eligible.clear();
        if let Some(model) = request.model.as_ref().filter(|_| self.routes_by_model) {
            eligible.extend(self.serving(model).filter(allowed));
            eligible.sort_unstable();
        }
        if eligible.is_empty() {
            eligible.extend((0..endpoints.len()).filter(allowed));
            if let Some(model) = request.model.as_ref().filter(|_| !self.denying.is_empty()) {
                prefer(eligible, |position| !endpoints[position].models().denies(model));
            }
        }
        if eligible.iter().any(|&at| endpoints[at].health().is_ejected() || endpoints[at].is_avoided()) {
            prefer(eligible, |at| !endpoints[at].health().is_ejected() || endpoints[at].health().wants_probe(now));
            prefer(eligible, |at| !endpoints[at].is_avoided());
        }
    }
}

/// Which members serve which models.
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

    fn models_changed(&mut self, effects: &mut Vec<Output>) {
        let mut denied = self.denying.iter().flat_map(|id| self.endpoints[self.by_id[id]].models().denied());
        let routes_by_model = self.is_mixed() || denied.any(|model| self.serves(model));
        if std::mem::replace(&mut self.routes_by_model, routes_by_model) || routes_by_model {
            effects.push(Effect::ModelMapChanged.into());
        }
    }

    /// The positions of the members that serve a listed model, in no order.
    fn serving(&self, model: &str) -> impl Iterator<Item = usize> {
        let (entry, mixed) = (self.catalog.get(model), self.is_mixed());
        let listing = entry.into_iter().flat_map(|entry| entry.listed_by()).map(|id| self.by_id[id]);
        let some_are_silent = entry.is_some() && self.catalog.known_endpoints() < self.members;
        let others = 0..if some_are_silent { self.members } else { 0 };
        let silent = others.filter(move |&position| self.endpoints[position].models().may_serve_anything(mixed));
        listing.chain(silent).filter(move |&position| !self.endpoints[position].models().denies(model))
    }
}

fn prefer(positions: &mut Vec<usize>, is_good: impl Fn(usize) -> bool) {
    if positions.iter().any(|&position| is_good(position)) {
        positions.retain(|&position| is_good(position));
    }
}
