//! What the endpoints have of a prompt, and what their engines' events change in that.

use std::{net::SocketAddr, time::Duration};

use super::Pool;
use crate::{
    Prompt,
    clock::Moment,
    endpoint::{EndpointId, Match},
    kv::{Anchor, News},
};

const PRUNE_PERIOD: Duration = Duration::from_secs(10);

/// A prompt, ready to be looked for on any endpoint.
pub(crate) struct Search<'a> {
    pool: &'a Pool,
    prompt: &'a Prompt,
    marks: Vec<(EndpointId, Anchor)>,
}

impl Search<'_> {
    #[inline]
    pub fn on(&self, position: usize) -> Match {
        let endpoint = &self.pool.endpoints[position];
        let marks = self.marks[self.marks.partition_point(|&(id, _)| id < endpoint.id())..].iter();
        let own = marks.take_while(|&&(id, _)| id == endpoint.id()).map(|(_, anchor)| anchor);
        endpoint.cache().find(self.prompt, own, self.pool.estimates(endpoint.family()))
    }
}

impl Pool {
    pub fn search<'a>(&'a self, prompt: &'a Prompt) -> Search<'a> {
        Search { pool: self, prompt, marks: self.marks.of(prompt) }
    }

    pub fn hear(&mut self, address: SocketAddr, rank: u16, news: News, now: Moment) {
        let position = self.positions(address).nth(rank.into());
        let Some((endpoint, estimates)) = position.and_then(|position| self.with_estimates(position)) else { return };
        let (id, marks) = (endpoint.id(), endpoint.cache_mut().hear(news, estimates, now));
        marks.into_iter().for_each(|(hash, anchor)| self.marks.insert(hash, id, anchor));
    }

    pub(super) fn prune_marks(&mut self, now: Moment) {
        if now >= self.marks_pruned + PRUNE_PERIOD {
            self.marks_pruned = now;
            self.marks.retain(|id, anchor| {
                self.by_id.get(&id).is_some_and(|&at| self.endpoints[at].cache().feed.holds(anchor))
            });
        }
    }
}
