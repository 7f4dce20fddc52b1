//! The pods, and which of them a request may go to.

use std::net::SocketAddr;

use foldhash::{HashMap, HashSet};

use crate::{
    Effect, Endpoint, Request,
    catalog::Catalog,
    clock::Moment,
    engine::Norms,
    pod::{Pod, PodId},
};

/// A pod that fails a readiness probe is often back soon, with its requests and its cache. So many are remembered.
const MAX_DEPARTED: usize = 32;

#[derive(Debug, Default)]
pub(crate) struct Pool {
    /// The members in order of address, then the departed, latest first.
    pods: Vec<Pod>,
    members: usize,
    positions: HashMap<SocketAddr, usize>,
    next_id: u64,
    avoided: HashSet<SocketAddr>,
    pub catalog: Catalog,
    pub norms: Norms,
}

impl Pool {
    pub fn members(&self) -> &[Pod] {
        &self.pods[..self.members]
    }

    pub fn members_mut(&mut self) -> &mut [Pod] {
        &mut self.pods[..self.members]
    }

    /// The pod at an address, even if it has departed.
    pub fn at(&mut self, address: SocketAddr) -> Option<(&mut Pod, &mut Norms)> {
        Some((self.pods.get_mut(*self.positions.get(&address)?)?, &mut self.norms))
    }

    pub fn replace(&mut self, mut endpoints: Vec<Endpoint>, now: Moment) {
        endpoints.sort_by_key(|endpoint| endpoint.address);
        endpoints.dedup_by_key(|endpoint| endpoint.address);
        let ease_in_from = self.members().iter().any(|pod| pod.load.requests > 0).then_some(now);
        let mut old: Vec<_> = self.pods.drain(..).map(Some).collect();
        for endpoint in endpoints {
            let known = self.positions.get(&endpoint.address).and_then(|&position| old[position].take());
            let mut pod = match known.filter(|pod| pod.endpoint.incarnation == endpoint.incarnation) {
                Some(mut pod) => {
                    pod.endpoint = endpoint;
                    pod
                }
                None => {
                    self.next_id += 1;
                    Pod::new(PodId(self.next_id), endpoint, ease_in_from)
                }
            };
            pod.avoided = self.avoided.contains(&pod.endpoint.address);
            self.pods.push(pod);
        }
        self.members = self.pods.len();
        self.pods.extend(old.into_iter().flatten().take(MAX_DEPARTED));
        self.positions = self.pods.iter().enumerate().map(|(position, pod)| (pod.endpoint.address, position)).collect();
    }

    pub fn avoid(&mut self, addresses: Vec<SocketAddr>) {
        self.avoided = addresses.into_iter().collect();
        for pod in &mut self.pods {
            pod.avoided = self.avoided.contains(&pod.endpoint.address);
        }
    }

    pub fn rebuild_catalog(&mut self, effects: &mut Vec<Effect>) {
        if self.catalog.rebuild(&self.pods[..self.members]) {
            effects.push(Effect::ModelMapChanged);
        }
    }

    /// Ejects or restores a pod whose health has changed. A fault that all pods share is no reason to eject one.
    pub fn review(&mut self, address: SocketAddr, now: Moment, effects: &mut Vec<Effect>) {
        let Some(&position) = self.positions.get(&address).filter(|&&position| position < self.members) else { return };
        let health = &self.pods[position].health;
        if !health.deserves_ejection() {
            self.restore(position, now, effects);
        } else if !health.is_ejected() && self.members().iter().any(|pod| pod.health.is_sound()) {
            let pod = &mut self.pods[position];
            effects.push(Effect::Ejected { name: pod.endpoint.name.clone(), address, reason: pod.health.eject(now) });
        }
    }

    /// Ends all ejections if the pods that were left to do the work have gone.
    pub fn review_all(&mut self, now: Moment, effects: &mut Vec<Effect>) {
        if self.members().iter().all(|pod| pod.health.is_ejected()) {
            (0..self.members).for_each(|position| self.restore(position, now, effects));
        }
    }

    fn restore(&mut self, position: usize, now: Moment, effects: &mut Vec<Effect>) {
        let Pod { health, endpoint, .. } = &mut self.pods[position];
        if let Some(after) = health.restore(now) {
            effects.push(Effect::Restored { name: endpoint.name.clone(), address: endpoint.address, after });
        }
    }

    /// Fills `eligible` with the positions of the pods that may serve a request.
    ///
    /// Only the subset is binding. Every other condition gives way rather than leave the request with no pod.
    pub fn eligible(&self, request: &Request, now: Moment, eligible: &mut Vec<usize>) {
        let pods = self.members();
        let allowed = |position: &usize| {
            let address = pods[*position].endpoint.address;
            let covers = |given: &SocketAddr| given.ip() == address.ip() && [0, address.port()].contains(&given.port());
            request.subset.as_ref().is_none_or(|subset| subset.iter().any(covers))
        };
        eligible.clear();
        if let Some(entry) = request.model.as_ref().and_then(|model| self.catalog.get(model)) {
            eligible.extend(entry.pods.iter().copied().filter(allowed));
        }
        if eligible.is_empty() {
            eligible.extend((0..pods.len()).filter(allowed));
            if let Some(model) = &request.model {
                prefer(eligible, |position| !pods[position].repertoire.denies(model));
            }
        }
        if eligible.iter().any(|&position| pods[position].health.is_ejected() || pods[position].avoided) {
            prefer(eligible, |at| !pods[at].health.is_ejected() || pods[at].health.wants_probe(now));
            prefer(eligible, |position| !pods[position].avoided);
        }
    }
}

fn prefer(positions: &mut Vec<usize>, is_good: impl Fn(usize) -> bool) {
    if positions.iter().any(|&position| is_good(position)) {
        positions.retain(|&position| is_good(position));
    }
}
