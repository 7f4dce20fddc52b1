//! The endpoints.

mod absent;
mod ejection;
mod eligibility;
mod families;
mod models;

use std::{net::SocketAddr, sync::Arc};

use foldhash::{HashMap, HashSet};

pub(crate) use self::absent::Absent;
use self::families::Families;
use crate::{
    Endpoint, Output,
    catalog::Catalog,
    clock::Moment,
    endpoint::{EndpointId, EndpointState, FamilyId},
    estimates::PoolEstimates,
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
    /// An endpoint has served a name that it does not list, as llama.cpp does.
    pub any_name_will_do: bool,
    families: Families,
    absent: Arc<Absent>,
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
        self.with_estimates(*self.by_address.get(&address)?)
    }

    /// An endpoint, even if it has departed, unless another has taken its address.
    pub fn by_id(&mut self, id: EndpointId) -> Option<(&mut EndpointState, &mut PoolEstimates)> {
        self.with_estimates(*self.by_id.get(&id)?)
    }

    fn with_estimates(&mut self, position: usize) -> Option<(&mut EndpointState, &mut PoolEstimates)> {
        let endpoint = self.endpoints.get_mut(position)?;
        let estimates = self.families.get_mut(endpoint.family());
        Some((endpoint, estimates))
    }

    pub fn estimates(&self, family: FamilyId) -> &PoolEstimates {
        self.families.get(family)
    }

    pub fn estimates_mut(&mut self, family: FamilyId) -> &mut PoolEstimates {
        self.families.get_mut(family)
    }

    pub fn has_member_at(&self, address: SocketAddr) -> bool {
        self.by_address.get(&address).is_some_and(|&position| position < self.members)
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
                Arc::make_mut(&mut self.absent).note_arrival(endpoint.models());
                changed = true;
            }
            self.endpoints.push(endpoint);
        }
        for leaver in old[..self.members].iter().flatten() {
            self.catalog.remove(leaver.id(), leaver.models());
            Arc::make_mut(&mut self.absent).note_departure(leaver.models(), &self.catalog);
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
            self.families.count(&self.endpoints[..self.members]);
            self.models_changed(effects);
        }
    }

    pub fn avoid(&mut self, addresses: Vec<SocketAddr>) {
        self.avoided = addresses.into_iter().collect();
        for endpoint in &mut self.endpoints {
            endpoint.set_avoided(self.avoided.contains(&endpoint.address()));
        }
    }
}
