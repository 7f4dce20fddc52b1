//! The servers of one pool, and what is learnt of them as a whole.

use std::{cmp::Reverse, collections::BTreeSet, net::SocketAddr, sync::Arc, time::Duration};

use foldhash::HashMap;

use super::{estimates::Estimates, rank::Rank, state::Server};
use crate::{
    base::{Endpoint, Metrics, Moment, Prompt, RankId, Request, Role},
    cache::{Conversations, Holders, Marks, Match, News},
    health::{Retries, ServerChange},
    models::Serving,
};

/// A server that fails a readiness probe is often back soon, with its requests and its cache. So many are kept.
const MAX_DEPARTED: usize = 32;

#[derive(Debug, Default)]
pub(crate) struct Fleet {
    /// The members in order of address, then the departed, latest first.
    pub(super) servers: Vec<Server>,
    pub(super) members: usize,
    by_address: HashMap<SocketAddr, usize>,
    pub(super) by_id: HashMap<RankId, usize>,
    /// Of the servers that decode, and of those that only prefill. The two differ in their traffic, and are not peers.
    pub(super) by_role: [Estimates; 2],
    /// Those of the members, each once.
    pub revisions: BTreeSet<Arc<str>>,
    pub conversations: Conversations,
    pub(super) marks: Marks,
    pub(super) holders: Holders,
    /// For each server, the kilobytes of prompts in flight on its lightest rank. They lie together for a quick search.
    loads: Vec<u32>,
    pub retries: Retries,
    /// What has yet to be told to the operator.
    pub changes: Vec<(Endpoint, ServerChange)>,
}

impl Fleet {
    pub fn members(&self) -> &[Server] {
        &self.servers[..self.members]
    }

    pub fn members_mut(&mut self) -> &mut [Server] {
        &mut self.servers[..self.members]
    }

    /// In the order of the members.
    pub fn loads(&self) -> &[u32] {
        &self.loads[..self.members]
    }

    pub(super) fn note_load(&mut self, id: RankId) {
        self.by_id.get(&id).into_iter().for_each(|&at| self.loads[at] = load_of(&self.servers[at]));
    }

    /// Members and departed alike.
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.by_address.keys().copied()
    }

    pub fn member(&self, address: SocketAddr) -> Option<&Server> {
        self.members().get(*self.by_address.get(&address)?)
    }

    pub fn member_mut(&mut self, address: SocketAddr) -> Option<&mut Server> {
        self.servers[..self.members].get_mut(*self.by_address.get(&address)?)
    }

    pub fn ranks(&self) -> impl Iterator<Item = &Rank> {
        self.members().iter().flat_map(|server| &server.ranks)
    }

    pub fn ranks_mut(&mut self) -> impl Iterator<Item = &mut Rank> {
        self.members_mut().iter_mut().flat_map(|server| &mut server.ranks)
    }

    /// Whether it has no members, and no requests on those that have departed.
    pub fn is_deserted(&self) -> bool {
        self.members == 0 && self.servers.iter().all(|server| server.requests() == 0)
    }

    pub fn is_member(&self, id: RankId) -> bool {
        self.by_id.get(&id).is_some_and(|&position| position < self.members)
    }

    pub fn has_prefillers(&self) -> bool {
        self.estimates(Role::Prefill).peers.ranks > 0
    }

    pub fn estimates(&self, role: Role) -> &Estimates {
        &self.by_role[peer_set(role)]
    }

    /// The server that has a rank, even if it has departed, unless another has taken its address.
    pub fn server(&mut self, id: RankId) -> Option<(&mut Server, &mut Estimates)> {
        let server = &mut self.servers[*self.by_id.get(&id)?];
        let estimates = &mut self.by_role[peer_set(server.endpoint.role)];
        Some((server, estimates))
    }

    pub fn rank(&mut self, id: RankId) -> Option<(&mut Rank, &mut Estimates)> {
        self.server(id).map(|(server, estimates)| (&mut server.ranks[usize::from(id.index)], estimates))
    }

    /// The rank with this `index`. Without one, or with one that the server lacks, its least busy.
    pub fn rank_at(&self, address: SocketAddr, index: Option<u16>) -> Option<RankId> {
        let ranks = &self.servers[*self.by_address.get(&address)?].ranks;
        let named = index.and_then(|index| ranks.get(usize::from(index)));
        named.or_else(|| ranks.iter().min_by_key(|rank| rank.load.requests)).map(|rank| rank.id)
    }

    /// The members that may get a request for `model`.
    pub fn serving<'a>(&'a self, serving: Serving<'a>, model: &'a str) -> impl Iterator<Item = &'a Server> {
        let (all, listing, of_base, silent_once_asked) = match serving {
            Serving::Any => (self.members(), &[][..], &[][..], None),
            Serving::Listed { by, of_base, silent_once_asked } => (&[][..], by, of_base, silent_once_asked),
        };
        let silent = silent_once_asked.into_iter().flat_map(|once_asked| {
            self.members().iter().filter(move |server| server.models.may_serve_anything(once_asked))
        });
        let listed = listing.iter().filter_map(|&address| self.member(address));
        let others = of_base.iter().filter(|address| listing.binary_search(address).is_err());
        let loading = others.filter_map(|&address| self.member(address)).filter(|server| server.abilities.checks_model);
        all.iter().chain(listed.chain(loading).chain(silent).filter(|server| !server.models.denies(model)))
    }

    /// Gives a function that says how much of a prompt any rank has.
    pub fn search<'a>(&'a self, prompt: &'a Prompt) -> impl Fn(&Server, &Rank) -> Match {
        let marks = self.marks.of(prompt);
        move |server, rank| {
            if !rank.keeps_prefixes() {
                return Match::default();
            }
            let own =
                marks[marks.partition_point(|&(id, _)| id < rank.id)..].iter().take_while(|(id, _)| *id == rank.id);
            rank.cache.find(prompt, own.map(|(_, anchor)| anchor), &self.estimates(server.endpoint.role).reuse)
        }
    }

    /// The members that may have a part of the request's prompt, the likeliest first. One may come several times.
    pub fn likely_holders(&self, request: &Request) -> impl Iterator<Item = &Server> {
        let mut marks = self.marks.of(&request.prompt);
        marks.sort_by_key(|(_, anchor)| Reverse(anchor.bytes));
        let marked = marks.into_iter().map(|(id, _)| id).take(2);
        let ids = self.conversations.rank_of(request).into_iter().chain(marked).chain(self.holders.of(&request.prompt));
        ids.filter_map(|id| self.members().get(*self.by_id.get(&id)?))
    }

    /// A prompt that only its tag had shown is now in a rank's index, which must not take it to last for ever.
    pub(super) fn adopt_marks(&mut self, id: RankId, prompt: &Prompt) {
        let marks = self.marks.of(prompt).into_iter().filter(|&(rank, _)| rank == id);
        if let Some(((_, deepest), (rank, _))) = marks.max_by_key(|(_, anchor)| anchor.bytes).zip(self.rank(id)) {
            rank.cache.adopt(prompt, deepest);
        }
    }

    /// Takes out the server at an address, even if it has departed. Call [`Self::settle`] before any other use.
    pub fn take(&mut self, address: SocketAddr) -> Option<Server> {
        let position = self.servers.iter().position(|server| server.endpoint.address == address)?;
        self.members -= usize::from(position < self.members);
        Some(self.servers.remove(position))
    }

    /// Adds a member. Call [`Self::settle`] before any other use.
    pub fn insert(&mut self, server: Server) {
        let position = self.members().partition_point(|member| member.endpoint.address < server.endpoint.address);
        self.servers.insert(position, server);
        self.members += 1;
    }

    /// The members that do not stay become the latest of the departed. Returns them.
    pub fn dismiss(&mut self, stays: impl Fn(&Server) -> bool) -> &[Server] {
        let before = self.members;
        self.servers[..before].sort_by_key(|server| !stays(server));
        self.members = self.members().partition_point(stays);
        &self.servers[self.members..before]
    }

    pub fn settle(&mut self) {
        self.servers.truncate(self.members + MAX_DEPARTED);
        let positions = || self.servers.iter().zip(0..);
        self.by_address = positions().map(|(server, at)| (server.endpoint.address, at)).collect();
        self.by_id = positions().flat_map(|(server, at)| server.ranks.iter().map(move |rank| (rank.id, at))).collect();
        self.loads = self.servers.iter().map(load_of).collect();
        self.holders.reserve(self.by_id.len());
        self.revisions = self.members().iter().filter_map(|server| server.endpoint.revision.clone()).collect();
        self.conversations.retain_running_on(|id| self.by_id.contains_key(&id));
        for (estimates, decodes) in self.by_role.iter_mut().zip([true, false]) {
            let peers = self.servers[..self.members].iter().filter(|server| server.endpoint.role.decodes() == decodes);
            estimates.peers.ranks = peers.map(|server| server.ranks.len()).sum();
        }
    }

    /// `serial` is as for [`Server::new`].
    pub fn set_ranks(&mut self, address: SocketAddr, count: u16, serial: u64, now: Moment) {
        self.member_mut(address).into_iter().for_each(|server| server.set_ranks(count, serial, now));
        self.settle();
    }

    pub fn scraped(&mut self, id: RankId, pages: Vec<Metrics>, now: Moment, staleness: Duration) {
        if let Some((server, estimates)) = self.server(id) {
            server.scraped(pages, estimates, now, staleness);
        }
        self.note_load(id);
        self.review(id, now);
    }

    pub fn set_refusing(&mut self, address: SocketAddr, is_refusing: bool, now: Moment) {
        let Some(server) = self.member_mut(address) else { return };
        server.set_refusing(is_refusing, now);
        let id = server.id();
        self.review(id, now);
    }

    pub fn hear(&mut self, address: SocketAddr, index: u16, news: News, now: Moment) {
        let id = self.rank_at(address, Some(index)).filter(|id| id.index == index);
        let Some((rank, estimates)) = id.and_then(|id| self.rank(id)) else { return };
        let id = rank.id;
        for (hash, anchor) in rank.cache.hear(news, &estimates.reuse, now) {
            self.marks.insert(hash, id, anchor);
        }
    }

    /// Finds what only time shows.
    pub fn sweep(&mut self, now: Moment) {
        let rank = |id: RankId| Some(&self.servers[*self.by_id.get(&id)?].ranks[usize::from(id.index)]);
        self.marks.prune(|id, anchor| rank(id).is_some_and(|rank| rank.cache.feed.mirror.holds(anchor)), now);
        self.conversations.settle(now);
        for server in self.servers.iter_mut().filter(|server| server.ranks[0].own_timing.is_some()) {
            server.retime(&self.by_role[peer_set(server.endpoint.role)]);
        }
        self.count_lost_requests(now);
        self.retries.expire(now);
    }
}

fn load_of(server: &Server) -> u32 {
    /// What a request of another sender is taken to have.
    const OTHERS_KILOBYTES: u32 = 16;
    let load = |rank: &Rank| {
        (rank.load.context.0.div_ceil(1024) as u32)
            .saturating_add(rank.gauges.external_requests.saturating_mul(OTHERS_KILOBYTES))
    };
    server.ranks.iter().map(load).min().unwrap_or(0)
}

/// The place in [`Fleet::by_role`] of the servers with a role.
pub(super) fn peer_set(role: Role) -> usize {
    usize::from(!role.decodes())
}
