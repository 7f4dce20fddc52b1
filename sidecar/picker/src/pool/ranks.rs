//! The data-parallel engines behind one address. Each is an endpoint of its own, but they share their models and their health.

use std::net::SocketAddr;

use super::Pool;
use crate::{
    Effect,
    clock::Moment,
    endpoint::{EndpointId, EndpointState},
};

impl Pool {
    /// The position of a rank. Without one, or with one that the server lacks, that of its least busy.
    pub fn position_of(&self, address: SocketAddr, rank: Option<u16>) -> Option<usize> {
        let named = rank.and_then(|rank| self.positions(address).nth(rank.into()));
        named.or_else(|| self.positions(address).min_by_key(|&position| self.endpoints[position].load().requests))
    }

    /// The id of the first rank of the same server.
    pub fn server_of(&self, id: EndpointId) -> EndpointId {
        self.by_id
            .get(&id)
            .map_or(id, |&position| self.endpoints[position - usize::from(self.endpoints[position].rank())].id())
    }

    pub fn set_ranks(&mut self, address: SocketAddr, ranks: u16, now: Moment, effects: &mut Vec<Effect>) {
        let positions = self.positions(address);
        if positions.is_empty() || positions.len() == usize::from(ranks) || positions.start >= self.members {
            return;
        }
        let new_id = || {
            self.next_id += 1;
            EndpointId(self.next_id)
        };
        let others = self.endpoints[positions.start].split(ranks, new_id, now);
        others.iter().for_each(|rank| self.catalog.add(rank.id(), rank.models()));
        let gone: Vec<_> = self.endpoints.splice(positions.start + 1..positions.end, others).collect();
        gone.iter().for_each(|rank| self.catalog.remove(rank.id(), rank.models()));
        self.members = self.members + usize::from(ranks) - positions.len();
        self.reindex(true, effects);
    }

    /// Gives the health of the endpoint at `position` to the other ranks of its server.
    pub(super) fn share_health(&mut self, position: usize) {
        let endpoint: &EndpointState = &self.endpoints[position];
        if endpoint.ranks() > 1 {
            let (health, positions) = (endpoint.health().clone(), self.positions(endpoint.address()));
            self.endpoints[positions].iter_mut().for_each(|rank| rank.health_mut().clone_from(&health));
        }
    }
}
