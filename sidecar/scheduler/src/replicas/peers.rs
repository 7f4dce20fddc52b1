//! The other replicas' open requests. It turns their batches into the picker's events.
//!
//! No clocks are compared. A request that is read from the stream's past is kept from the picker until it has ended,
//! and then leaves only its prefix, or until a new heartbeat shows that it is still open.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use usher_picker::{Event, Outcome, Prompt, Request, RequestId, Slo};

use super::batch::{self, Batch, Change, HEARTBEAT_PERIOD, Load, Note};

/// A replica that is silent for this long is gone.
const SILENCE: Duration = HEARTBEAT_PERIOD.saturating_mul(5);
/// Past this weight, more requests are ignored. It is room for 30,000 prompts of 32,000 tokens.
const MAX_WEIGHT: usize = 128 << 20;

/// The incarnation of the server at each address.
pub type Incarnations = HashMap<SocketAddr, u64>;

#[derive(Clone, Copy, Debug)]
pub enum Age<'a> {
    /// Written while this replica was not reading, perhaps before some of these servers started.
    Past(&'a Incarnations),
    Fresh,
}

#[derive(Debug, Default)]
pub struct Peers {
    /// Only the replicas that have open requests.
    by_replica: BTreeMap<u64, Peer>,
    weight: usize,
}

#[derive(Debug)]
struct Peer {
    last_heard: Instant,
    requests: BTreeMap<u64, Open>,
}

#[derive(Debug)]
struct Open {
    load: Load,
    request: Request,
    /// Whether the picker has been told of the request.
    counted: bool,
}

impl Peers {
    pub fn receive(&mut self, batch: Batch, age: Age<'_>, now: Instant) -> Vec<Event> {
        let requests = self.by_replica.remove(&batch.replica).map(|peer| peer.requests).unwrap_or_default();
        let mut by_request = HashMap::<_, Vec<_>>::default();
        batch.extras.notes.into_iter().for_each(|(id, note)| by_request.entry(id).or_default().push(note));
        let mut update = Update {
            replica: batch.replica,
            requests,
            notes: by_request,
            paces: batch.extras.paces.into_iter().collect(),
            weight: &mut self.weight,
            age,
            events: Vec::new(),
        };
        batch.changes.into_iter().for_each(|change| update.change(change));
        batch.in_flight.into_iter().for_each(|in_flight| update.in_flight(in_flight));
        let Update { requests, events, .. } = update;
        if !requests.is_empty() {
            self.by_replica.insert(batch.replica, Peer { last_heard: now, requests });
        }
        events
    }

    pub fn next_sweep(&self) -> Option<Instant> {
        self.by_replica.values().map(|peer| peer.last_heard + SILENCE).min()
    }

    /// Releases the requests of the replicas that have fallen silent.
    pub fn sweep(&mut self, now: Instant) -> Vec<Event> {
        let silent = self.by_replica.iter().filter(|(_, peer)| now >= peer.last_heard + SILENCE);
        let farewell = |(&replica, _)| Batch { replica, in_flight: Some(Vec::new()), ..Batch::default() };
        let farewells: Vec<_> = silent.map(farewell).collect();
        farewells.into_iter().flat_map(|batch| self.receive(batch, Age::Fresh, now)).collect()
    }
}

/// One batch being applied to its replica's requests.
struct Update<'a> {
    replica: u64,
    requests: BTreeMap<u64, Open>,
    notes: HashMap<u64, Vec<Note>>,
    paces: HashMap<u64, Duration>,
    weight: &'a mut usize,
    age: Age<'a>,
    events: Vec<Event>,
}

impl Update<'_> {
    fn change(&mut self, change: Change) {
        match change {
            Change::Assigned { load, prompt, incarnation } => {
                let current = if let Age::Past(servers) = self.age { servers.get(&load.address) } else { None };
                let cache_is_gone = current.zip(incarnation).is_some_and(|(&now, then)| now != then);
                self.assign(load, Some(prompt).filter(|_| !cache_is_gone));
            }
            Change::FirstByte { id } => {
                if let Some(open) = self.requests.get(&id) {
                    self.assign(Load { answered: true, ..open.load }, None);
                }
            }
            Change::Ended { id, ending, usage } => {
                let called_tool = self.notes.get(&id).is_some_and(|notes| notes.contains(&Note::CalledTool));
                self.end(id, Outcome { ending, usage, called_tool, ..Outcome::default() });
            }
        }
    }

    fn in_flight(&mut self, in_flight: Vec<Load>) {
        let listed: HashSet<u64> = in_flight.iter().map(|load| load.id).collect();
        let ended: Vec<u64> = self.requests.keys().copied().filter(|id| !listed.contains(id)).collect();
        ended.into_iter().for_each(|id| self.end(id, Outcome::default()));
        in_flight.into_iter().for_each(|load| self.assign(load, None));
    }

    /// Records a request or its progress. The request keeps the prompt that it had at first.
    fn assign(&mut self, load: Load, prompt: Option<Arc<Prompt>>) {
        let id = self.name(load.id);
        if !self.requests.contains_key(&load.id) {
            let prompt = prompt.unwrap_or_default();
            if *self.weight + batch::weight(&prompt) > MAX_WEIGHT {
                return;
            }
            *self.weight += batch::weight(&prompt);
            let slo = self.paces.get(&load.id).map(|&tpot| Slo { tpot, ..Slo::LOOSEST });
            let mut request = Request { prompt, body_bytes: load.body_bytes, slo, ..Request::default() };
            for &note in self.notes.get(&load.id).into_iter().flatten() {
                match note {
                    Note::Rank(rank) => request.rank = Some(rank),
                    Note::Conversation { name, priority } => {
                        request = Request { conversation: name, priority, ..request }
                    }
                    Note::CalledTool => {}
                }
            }
            self.requests.insert(load.id, Open { load, request, counted: false });
        }
        let Some(open) = self.requests.get_mut(&load.id) else { return };
        let changed = std::mem::replace(&mut open.load, load) != load;
        let is_news = if open.counted { changed } else { matches!(self.age, Age::Fresh) };
        if is_news {
            open.counted = true;
            self.events.extend(open.events(id));
        }
    }

    fn end(&mut self, serial: u64, mut outcome: Outcome) {
        let Some(open) = self.requests.remove(&serial) else { return };
        *self.weight -= batch::weight(&open.request.prompt);
        let id = self.name(serial);
        if !open.counted {
            self.events.extend(open.events(id));
            // The request's count of cached tokens speaks of a cache that has changed since.
            outcome.usage.cached_tokens = None;
        }
        self.events.push(Event::End { id, outcome });
    }

    fn name(&self, serial: u64) -> RequestId {
        RequestId { origin: self.replica, serial }
    }
}

impl Open {
    /// All that is known of the request. The picker ignores what it has been told before.
    fn events(&self, id: RequestId) -> impl Iterator<Item = Event> {
        let first_byte = self.load.answered.then_some(Event::FirstByte { id, after: None });
        std::iter::once(Event::Adopt { id, address: self.load.address, request: self.request.clone(), is_remote: true })
            .chain(first_byte)
    }
}

#[cfg(test)]
mod tests;
