//! Which pool a server belongs to, and which pool takes a request.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use foldhash::{HashMap, HashSet};

use super::pool::ModelPool;
use crate::{
    base::{Endpoint, Moment, Request},
    models::{Catalog, ServedModels, Serving},
    server::{Fleet, Server},
};

/// A pool remembers so many names of its base model.
const MAX_NAMES: usize = 256;

#[derive(Debug)]
pub(super) struct Pools {
    /// Never empty. The first also has the servers that have not said what they serve.
    pub all: Vec<ModelPool>,
    pub catalog: Catalog,
    /// Whether [`Snapshot::model_map`](crate::Snapshot::model_map) may have changed since that was last told.
    pub map_has_changed: bool,
    /// The pool of each server, even of one that has departed.
    homes: HashMap<SocketAddr, usize>,
    avoided: HashSet<SocketAddr>,
    last_serial: u64,
}

impl Pools {
    pub fn new() -> Self {
        Self {
            all: vec![ModelPool::default()],
            catalog: Catalog::default(),
            map_has_changed: false,
            homes: HashMap::default(),
            avoided: HashSet::default(),
            last_serial: 0,
        }
    }

    pub fn members(&self) -> impl Iterator<Item = &Server> {
        self.all.iter().flat_map(|pool| pool.fleet.members())
    }

    /// The pool of the server at an address. For an unknown address it is the first, which then has no such server.
    pub fn at(&mut self, address: SocketAddr) -> &mut ModelPool {
        &mut self.all[self.homes.get(&address).copied().unwrap_or(0)]
    }

    pub fn fleet(&mut self, address: SocketAddr) -> &mut Fleet {
        &mut self.at(address).fleet
    }

    /// The servers that take clients' requests for a model, each with its pool.
    pub fn serving<'a>(&'a self, model: Option<&'a str>) -> impl Iterator<Item = (usize, &'a Server)> {
        let serving = self.catalog.serving(model);
        let of_pool = move |(pool, at): (&'a ModelPool, usize)| {
            pool.fleet.serving(serving, model.unwrap_or_default()).map(move |it| (at, it))
        };
        self.all.iter().zip(0..).flat_map(of_pool).filter(|(_, server)| server.endpoint.role.decodes())
    }

    /// The servers of most requests are all in one pool. Otherwise it is the pool of the least busy of them.
    pub fn for_request(&self, request: &Request) -> usize {
        if self.all.len() == 1 {
            return 0;
        }
        let model = request.model.as_deref();
        if let Serving::Listed { by: [first, rest @ ..], silent_once_asked: None, .. } = self.catalog.serving(model)
            && rest.iter().all(|other| self.homes[other] == self.homes[first])
        {
            return self.homes[first];
        }
        let denies = |server: &Server| model.is_some_and(|model| server.models.denies(model));
        let allowed = self.serving(model).filter(|(_, server)| request.allows(server.endpoint.address));
        let best = allowed.min_by_key(|(_, server)| (denies(server), !server.health.is_sound(), server.requests()));
        best.map(|(at, _)| at).or_else(|| self.named(model?)).unwrap_or(0)
    }

    pub fn replace(&mut self, endpoints: Vec<Endpoint>, now: Moment) {
        let mut newcomers: BTreeMap<_, _> = endpoints.into_iter().rev().map(|it| (it.address, it)).collect();
        let is_same = |new: &Endpoint, old: &Server| new.incarnation == old.endpoint.incarnation;
        let mut leavers = Vec::new();
        for ModelPool { fleet, .. } in &mut self.all {
            for leaver in fleet.dismiss(|old| newcomers.get(&old.endpoint.address).is_some_and(|new| is_same(new, old)))
            {
                self.catalog.update(leaver.endpoint.address, Some(&leaver.models), None);
                leavers.push(leaver.models.clone());
            }
            for member in fleet.members_mut() {
                newcomers.remove(&member.endpoint.address).into_iter().for_each(|endpoint| member.describe(endpoint));
            }
        }
        for (address, endpoint) in newcomers {
            let home = self.homes.get(&address).copied();
            let returning =
                home.and_then(|home| self.all[home].fleet.take(address)).filter(|old| is_same(&endpoint, old));
            let home = home.filter(|_| returning.is_some()).unwrap_or(0);
            self.last_serial += 1;
            let mut server = returning.unwrap_or_else(|| Server::new(endpoint.clone(), self.last_serial));
            server.describe(endpoint);
            server.is_avoided = self.avoided.contains(&address);
            self.catalog.update(address, None, Some(&server.models));
            self.all[home].fleet.insert(server);
        }
        leavers.iter().for_each(|models| self.catalog.note_departure(models.with_bases(), now));
        self.all.iter_mut().for_each(|pool| pool.fleet.settle());
        self.homes =
            self.all.iter().zip(0..).flat_map(|(pool, at)| pool.fleet.addresses().map(move |it| (it, at))).collect();
        self.all.iter_mut().for_each(|pool| pool.fleet.review_all(now));
        self.settle(now);
    }

    /// A pool whose model no longer exists is emptied, and the next new model takes its place.
    pub fn sweep(&mut self, now: Moment) {
        if self.catalog.retire(now) {
            self.settle(now);
        }
        for pool in &mut self.all {
            pool.fleet.sweep(now);
            let is_unused = pool.fleet.is_deserted() && pool.queue.is_empty();
            if is_unused && !pool.names.is_empty() && !pool.names.iter().any(|name| self.catalog.exists(name)) {
                *pool = ModelPool::default();
            }
        }
    }

    pub fn avoid(&mut self, addresses: Vec<SocketAddr>) {
        self.avoided = addresses.into_iter().collect();
        for server in self.all.iter_mut().flat_map(|pool| pool.fleet.members_mut()) {
            server.is_avoided = self.avoided.contains(&server.endpoint.address);
        }
    }

    pub fn name_models(&mut self, names: Vec<Arc<str>>, now: Moment) {
        Arc::make_mut(&mut self.catalog.absent).named = names;
        self.settle(now);
    }

    pub fn recall_models(&mut self, models: &BTreeMap<Arc<str>, Arc<str>>, now: Moment) {
        self.catalog.note_departure(models.iter(), now);
        self.settle(now);
    }

    pub fn set_ranks(&mut self, address: SocketAddr, count: u16, now: Moment) {
        self.last_serial += 1;
        let serial = self.last_serial;
        self.fleet(address).set_ranks(address, count, serial, now);
        self.map_has_changed |= self.fleet(address).has_prefillers();
        self.reconsider_stranded(now);
    }

    /// Edits what a member serves. `edit` returns whether it changed anything, and so does this.
    pub fn update_models(
        &mut self,
        address: SocketAddr,
        now: Moment,
        edit: impl FnOnce(&mut ServedModels) -> bool,
    ) -> bool {
        let Some(server) = self.fleet(address).member_mut(address) else { return false };
        let before = server.models.clone();
        if !edit(&mut server.models) {
            return false;
        }
        let after = server.models.clone();
        self.catalog.update(address, Some(&before), Some(&after));
        if !after.has_names_of(&before) && after.bases().next().is_some() {
            self.rehome(address, &after);
        }
        self.settle(now);
        true
    }

    /// Moves a server to the first pool that has one of its base models, which is founded if need be.
    fn rehome(&mut self, address: SocketAddr, models: &ServedModels) {
        let unnamed = || self.all.iter().position(|pool| pool.names.is_empty());
        let home = models.bases().find_map(|name| self.named(name)).or_else(unnamed).unwrap_or(self.all.len());
        self.all.resize_with(self.all.len().max(home + 1), ModelPool::default);
        let new_names: Vec<_> = models.bases().filter(|name| self.named(name).is_none()).cloned().collect();
        self.all[home].names.extend(new_names);
        self.all[home].names.truncate(MAX_NAMES);
        if let Some(old) = self.homes.insert(address, home).filter(|&old| old != home)
            && let Some(mut server) = self.all[old].fleet.take(address)
        {
            // What was found against the server was measured by its old peers.
            server.health.start_afresh();
            self.all[home].fleet.insert(server);
            [old, home].into_iter().for_each(|at| self.all[at].fleet.settle());
        }
    }

    fn named(&self, model: &str) -> Option<usize> {
        self.all.iter().position(|pool| pool.names.iter().any(|name| **name == *model))
    }

    fn settle(&mut self, now: Moment) {
        self.map_has_changed |= self.catalog.settle() || self.all.iter().any(|pool| pool.fleet.has_prefillers());
        self.reconsider_stranded(now);
    }

    /// The requests that wait for a rank which has left their pool, or for any rank at all, need another look.
    pub fn reconsider_stranded(&mut self, now: Moment) {
        for pool in &mut self.all {
            pool.queue.expedite(|target| !pool.fleet.is_member(target), now);
            pool.next_pass = Some(now);
        }
    }
}
