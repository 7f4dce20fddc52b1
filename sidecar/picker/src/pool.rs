//! The endpoints, and which of them a request may go to.

use std::net::SocketAddr;

use foldhash::{HashMap, HashSet};

use crate::{
    Effect, Endpoint, Request,
    catalog::Catalog,
    clock::Moment,
    endpoint::{EndpointId, EndpointState},
    engine::PoolEstimates,
};

/// An endpoint that fails a readiness probe is often back soon, with its requests and its cache. So many are remembered.
const MAX_DEPARTED: usize = 32;

#[derive(Debug, Default)]
pub(crate) struct Pool {
    /// The members in order of address, then the departed, latest first.
    endpoints: Vec<EndpointState>,
    members: usize,
    positions: HashMap<SocketAddr, usize>,
    next_id: u64,
    avoided: HashSet<SocketAddr>,
    pub catalog: Catalog,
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
        Some((self.endpoints.get_mut(*self.positions.get(&address)?)?, &mut self.estimates))
    }

    pub fn replace(&mut self, mut identities: Vec<Endpoint>, now: Moment) {
        identities.sort_by_key(|identity| identity.address);
        identities.dedup_by_key(|identity| identity.address);
        let ease_in_from = self.members().iter().any(|endpoint| endpoint.load.requests > 0).then_some(now);
        let mut old: Vec<_> = self.endpoints.drain(..).map(Some).collect();
        for identity in identities {
            let known = self.positions.get(&identity.address).and_then(|&position| old[position].take());
            let mut endpoint = match known.filter(|endpoint| endpoint.identity.incarnation == identity.incarnation) {
                Some(mut endpoint) => {
                    endpoint.identity = identity;
                    endpoint
                }
                None => {
                    self.next_id += 1;
                    EndpointState::new(EndpointId(self.next_id), identity, ease_in_from)
                }
            };
            endpoint.avoided = self.avoided.contains(&endpoint.identity.address);
            self.endpoints.push(endpoint);
        }
        self.members = self.endpoints.len();
        self.endpoints.extend(old.into_iter().flatten().take(MAX_DEPARTED));
        self.positions = self
            .endpoints
            .iter()
            .enumerate()
            .map(|(position, endpoint)| (endpoint.identity.address, position))
            .collect();
    }

    pub fn avoid(&mut self, addresses: Vec<SocketAddr>) {
        self.avoided = addresses.into_iter().collect();
        for endpoint in &mut self.endpoints {
            endpoint.avoided = self.avoided.contains(&endpoint.identity.address);
        }
    }

    pub fn rebuild_catalog(&mut self, effects: &mut Vec<Effect>) {
        if self.catalog.rebuild(&self.endpoints[..self.members]) {
            effects.push(Effect::ModelMapChanged);
        }
    }

    /// Ejects or restores an endpoint whose health has changed. A fault that all endpoints share is no reason to eject one.
    pub fn review(&mut self, address: SocketAddr, now: Moment, effects: &mut Vec<Effect>) {
        let Some(&position) = self.positions.get(&address).filter(|&&position| position < self.members) else { return };
        let health = &self.endpoints[position].health;
        if !health.deserves_ejection() {
            self.restore(position, now, effects);
        } else if !health.is_ejected() && self.members().iter().any(|endpoint| endpoint.health.is_sound()) {
            let endpoint = &mut self.endpoints[position];
            effects.push(Effect::Ejected {
                name: endpoint.identity.name.clone(),
                address,
                reason: endpoint.health.eject(now),
            });
        }
    }

    /// Ends all ejections if the endpoints that were left to do the work have gone.
    pub fn review_all(&mut self, now: Moment, effects: &mut Vec<Effect>) {
        if self.members().iter().all(|endpoint| endpoint.health.is_ejected()) {
            (0..self.members).for_each(|position| self.restore(position, now, effects));
        }
    }

    fn restore(&mut self, position: usize, now: Moment, effects: &mut Vec<Effect>) {
        let EndpointState { health, identity, .. } = &mut self.endpoints[position];
        if let Some(after) = health.restore(now) {
            effects.push(Effect::Restored { name: identity.name.clone(), address: identity.address, after });
        }
    }

    /// Fills `eligible` with the positions of the endpoints that may serve a request.
    ///
    /// Only the subset is binding. Every other condition gives way rather than leave the request with no endpoint.
    pub fn eligible(&self, request: &Request, now: Moment, eligible: &mut Vec<usize>) {
        let endpoints = self.members();
        let allowed = |position: &usize| {
            let address = endpoints[*position].identity.address;
            let covers = |given: &SocketAddr| given.ip() == address.ip() && [0, address.port()].contains(&given.port());
            request.subset.as_ref().is_none_or(|subset| subset.iter().any(covers))
        };
        eligible.clear();
        if let Some(entry) = request.model.as_ref().and_then(|model| self.catalog.get(model)) {
            eligible.extend(entry.endpoints.iter().copied().filter(allowed));
        }
        if eligible.is_empty() {
            eligible.extend((0..endpoints.len()).filter(allowed));
            if let Some(model) = &request.model {
                prefer(eligible, |position| !endpoints[position].models.denies(model));
            }
        }
        if eligible.iter().any(|&position| endpoints[position].health.is_ejected() || endpoints[position].avoided) {
            prefer(eligible, |at| !endpoints[at].health.is_ejected() || endpoints[at].health.wants_probe(now));
            prefer(eligible, |position| !endpoints[position].avoided);
        }
    }
}

fn prefer(positions: &mut Vec<usize>, is_good: impl Fn(usize) -> bool) {
    if positions.iter().any(|&position| is_good(position)) {
        positions.retain(|&position| is_good(position));
    }
}
