//! The endpoints.

mod absent;
mod caches;
mod conversations;
mod ejection;
mod eligibility;
mod families;
mod models;
mod ranks;
mod turns;

use std::{net::SocketAddr, ops::Range, sync::Arc};

use foldhash::{HashMap, HashSet};

pub(crate) use self::{
    absent::Absent,
    conversations::{Lineage, Turn},
    eligibility::Wanted,
};
use self::{conversations::Conversations, families::Families};
use crate::{
    Effect, Endpoint,
    catalog::Catalog,
    clock::Moment,
    endpoint::{EndpointId, EndpointState, FamilyId},
    estimates::PoolEstimates,
    kv::Marks,
};

/// An endpoint that fails a readiness probe is often back soon, with its requests and its cache. So many are kept.
const MAX_DEPARTED: usize = 32;

#[derive(Debug, Default)]
pub(crate) struct Pool {
    /// The members in order of address and rank, then the departed, latest first.
    endpoints: Vec<EndpointState>,
    members: usize,
    /// The position of the first rank.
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
    marks: Marks<EndpointId>,
    marks_pruned: Moment,
    conversations: Conversations,
}

impl Pool {
    pub fn members(&self) -> &[EndpointState] {
        &self.endpoints[..self.members]
    }

    pub fn members_mut(&mut self) -> &mut [EndpointState] {
        &mut self.endpoints[..self.members]
    }

    /// The positions of the ranks at an address, even if they have departed.
    pub fn positions(&self, address: SocketAddr) -> Range<usize> {
        self.by_address.get(&address).map_or(0..0, |&first| first..first + usize::from(self.endpoints[first].ranks()))
    }

    /// An endpoint, even if it has departed, unless another has taken its address.
    pub fn by_id(&mut self, id: EndpointId) -> Option<(&mut EndpointState, &mut PoolEstimates)> {
        self.with_estimates(*self.by_id.get(&id)?)
    }

    pub fn with_estimates(&mut self, position: usize) -> Option<(&mut EndpointState, &mut PoolEstimates)> {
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

    pub fn is_member(&self, id: EndpointId) -> bool {
        self.by_id.get(&id).is_some_and(|&position| position < self.members)
    }

    pub fn replace(&mut self, mut identities: Vec<Endpoint>, now: Moment, effects: &mut Vec<Effect>) {
        identities.sort_by_key(|identity| identity.address);
        identities.dedup_by_key(|identity| identity.address);
        let ease_in_from = self.members().iter().any(|endpoint| endpoint.load().requests > 0).then_some(now);
        let known: Vec<_> = identities.iter().map(|identity| self.positions(identity.address)).collect();
        let mut old: Vec<_> = self.endpoints.drain(..).map(Some).collect();
        let mut changed = false;
        for (identity, positions) in identities.into_iter().zip(known) {
            let same_server = |endpoint: &mut EndpointState| endpoint.identity().incarnation == identity.incarnation;
            let (was_member, first) = (positions.start < self.members, self.endpoints.len());
            self.endpoints.extend(positions.filter_map(|position| old[position].take_if(same_server)));
            let stays = was_member && self.endpoints.len() > first;
            if self.endpoints.len() == first {
                self.next_id += 1;
                self.endpoints.push(EndpointState::new(EndpointId(self.next_id), identity.clone(), ease_in_from));
            }
            for endpoint in &mut self.endpoints[first..] {
                endpoint.rename(identity.name.clone());
                endpoint.set_avoided(self.avoided.contains(&identity.address));
                changed |= endpoint.role() != identity.role;
                endpoint.set_role(identity.role);
                if !stays {
                    self.catalog.add(endpoint.id(), endpoint.models());
                    Arc::make_mut(&mut self.absent).note_arrival(endpoint.models());
                    changed = true;
                }
            }
        }
        let leavers = || old[..self.members].iter().flatten();
        leavers().for_each(|leaver| self.catalog.remove(leaver.id(), leaver.models()));
        for leaver in leavers() {
            Arc::make_mut(&mut self.absent).note_departure(leaver.models(), &self.catalog);
            changed = true;
        }

        self.members = self.endpoints.len();
        let taken: HashSet<_> = self.endpoints.iter().map(EndpointState::address).collect();
        let departed = old.into_iter().flatten().filter(|endpoint| !taken.contains(&endpoint.address()));
        let mut pods = 0;
        self.endpoints.extend(departed.take_while(|endpoint| {
            pods += usize::from(endpoint.rank() == 0);
            pods <= MAX_DEPARTED
        }));
        self.reindex(changed, effects);
    }

    fn reindex(&mut self, has_other_members: bool, effects: &mut Vec<Effect>) {
        let first_ranks = self.endpoints.iter().zip(0..).filter(|(endpoint, _)| endpoint.rank() == 0);
        self.by_address = first_ranks.map(|(endpoint, position)| (endpoint.address(), position)).collect();
        self.by_id = self.endpoints.iter().map(EndpointState::id).zip(0..).collect();
        let denying = self.members().iter().filter(|endpoint| endpoint.models().denied().len() > 0);
        self.denying = denying.map(EndpointState::id).collect();
        if has_other_members {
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
