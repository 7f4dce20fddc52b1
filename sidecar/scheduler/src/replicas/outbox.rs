//! What this replica has yet to tell the others.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use usher_picker::{Outcome, Request, RequestId, Usage};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::batch::{self, Batch, Change, Extras, HEARTBEAT_PERIOD, Load, Note, Stored};
use crate::{request::RequestState, stored::StoredResponse};

/// The least time between two batches. A change that comes after a pause leaves at once.
const BATCH_PERIOD: Duration = Duration::from_millis(5);
/// Past this weight the oldest changes are dropped. With the largest heartbeat, a batch still fits in an entry.
const MAX_WEIGHT: usize = batch::MAX_BYTES / 2;
const MAX_IN_FLIGHT: usize = 100_000;
/// Past this, other replicas are not told of a stored response, and have to search for it.
const MAX_EXTRAS_WEIGHT: usize = 512 << 10;
/// A heavier prompt, which has over 30 MB of text or 60,000 messages, is shared as load alone.
const MAX_PROMPT_WEIGHT: usize = 1 << 20;

#[derive(Debug)]
pub struct Outbox {
    pub replica: u64,
    changes: VecDeque<Change>,
    weight: usize,
    extras: Extras,
    extras_weight: usize,
    /// The requests that are on an endpoint, by alias.
    in_flight: BTreeMap<u64, Load>,
    next_batch: Instant,
    next_heartbeat: Instant,
    /// Whether the caller has been told that a batch is due, and has yet to take it.
    is_announced: bool,
}

impl Outbox {
    pub fn new(replica: u64, now: Instant) -> Self {
        Self {
            replica,
            changes: VecDeque::new(),
            weight: 0,
            extras: Extras::default(),
            extras_weight: 0,
            in_flight: BTreeMap::new(),
            next_batch: now,
            next_heartbeat: now,
            is_announced: false,
        }
    }

    /// When the next batch is due. An idle replica writes none, so that it does not push older ones out of the stream.
    pub fn next_due(&self) -> Option<Instant> {
        let has_news = !self.changes.is_empty() || !self.extras.is_empty();
        let heartbeat = (!self.in_flight.is_empty()).then_some(self.next_heartbeat);
        has_news.then_some(self.next_batch).or(heartbeat).filter(|_| !self.is_announced)
    }

    /// True once for each batch that falls due.
    pub fn announce(&mut self, now: Instant) -> bool {
        let is_due = self.next_due().is_some_and(|due| due <= now);
        self.is_announced |= is_due;
        is_due
    }

    pub fn take(&mut self, now: Instant) -> Batch {
        let mut in_flight = None;
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + HEARTBEAT_PERIOD;
            in_flight = Some(self.in_flight.values().take(MAX_IN_FLIGHT).copied().collect());
        }
        self.next_batch = now + BATCH_PERIOD;
        self.is_announced = false;
        self.weight = 0;
        self.extras_weight = 0;
        let changes = self.changes.drain(..).collect();
        Batch { replica: self.replica, changes, in_flight, extras: std::mem::take(&mut self.extras) }
    }

    /// A batch could not be sent. It is older than what is pending, and so is the first to go if there is no room.
    pub fn put_back(&mut self, batch: Batch, now: Instant) {
        self.next_heartbeat = now;
        batch.extras.stored.into_iter().for_each(|response| self.store(response));
        batch.extras.notes.into_iter().for_each(|(id, note)| self.note(id, note));
        batch.extras.paces.into_iter().for_each(|(id, tpot)| self.pace(id, tpot));
        for change in batch.changes.into_iter().rev() {
            if self.weight + change.weight() > MAX_WEIGHT {
                break;
            }
            self.weight += change.weight();
            self.changes.push_front(change);
        }
    }

    fn note(&mut self, id: u64, note: Note) {
        if self.make_room_for(size_of::<(u64, Note)>()) {
            self.extras.notes.push((id, note));
        }
    }

    fn pace(&mut self, id: u64, tpot: Duration) {
        if self.make_room_for(size_of::<(u64, Duration)>()) {
            self.extras.paces.push((id, tpot));
        }
    }

    fn store(&mut self, response: Stored) {
        if self.make_room_for(batch::weight(&response.prompt)) {
            self.extras.stored.push(response);
        }
    }

    /// Counts an extra of this `weight`, if it fits.
    fn make_room_for(&mut self, weight: usize) -> bool {
        let fits = self.extras_weight + weight <= MAX_EXTRAS_WEIGHT;
        self.extras_weight += if fits { weight } else { 0 };
        fits
    }

    fn push(&mut self, change: Change) {
        match &change {
            Change::Assigned { load, .. } => _ = self.in_flight.insert(load.id, *load),
            Change::FirstByte { id } => _ = self.in_flight.entry(*id).and_modify(|load| load.answered = true),
            Change::Ended { id, .. } => _ = self.in_flight.remove(id),
        }
        self.weight += change.weight();
        self.changes.push_back(change);
        while let Some(oldest) = self.changes.pop_front_if(|_| self.weight > MAX_WEIGHT) {
            self.weight -= oldest.weight();
        }
    }
}

/// What happens to requests.
impl Outbox {
    pub fn assigned(&mut self, id: RequestId, tracked: &RequestState) {
        let Some(load) = load(id, tracked) else { return };
        tracked.rank.into_iter().for_each(|rank| self.note(load.id, Note::Rank(rank)));
        let Request { conversation: name, priority, .. } = tracked.request;
        if name.is_some() || priority != 0 {
            self.note(load.id, Note::Conversation { name, priority });
        }
        tracked.request.open_slo().into_iter().for_each(|slo| self.pace(load.id, slo.tpot));
        let prompt = Some(&tracked.request.prompt).filter(|prompt| batch::weight(prompt) <= MAX_PROMPT_WEIGHT);
        let assigned =
            |load| Change::Assigned { load, prompt: prompt.map_or_else(Arc::default, Arc::clone), incarnation: None };
        self.push(assigned(load));
        // To other replicas a prefill is a request of its own.
        if let Some(prefill) = tracked.prefill.as_ref().filter(|prefill| prefill.outcome.is_none()) {
            prefill.rank.into_iter().for_each(|rank| self.note(!load.id, Note::Rank(rank)));
            self.push(assigned(Load { id: !load.id, address: prefill.on.address, answered: false, ..load }));
        }
    }

    pub fn prefilled(&mut self, id: RequestId, tracked: &RequestState) {
        if let Some(outcome) = tracked.prefill.as_ref().and_then(|prefill| prefill.outcome) {
            self.push(Change::Ended { id: !alias(id), ending: outcome.ending, usage: outcome.usage });
        }
    }

    /// The request did not follow its pick, and is on no known endpoint.
    pub fn unassigned(&mut self, id: RequestId) {
        self.in_flight.remove(&alias(id));
    }

    pub fn first_byte(&mut self, id: RequestId, tracked: &RequestState) {
        if tracked.endpoint.is_some() {
            self.push(Change::FirstByte { id: alias(id) });
        }
    }

    pub fn stored(&mut self, StoredResponse { key, address, prompt, output_tokens, .. }: &StoredResponse) {
        self.store(Stored { key: *key, address: *address, prompt: prompt.clone(), output_tokens: *output_tokens });
    }

    pub fn finished(&mut self, id: RequestId, tracked: &RequestState, outcome: &Outcome) {
        if tracked.endpoint.is_some() {
            if outcome.called_tool {
                self.note(alias(id), Note::CalledTool);
            }
            // A decoder reports its prefiller's hit.
            let usage = Usage {
                cached_tokens: outcome.usage.cached_tokens.filter(|_| tracked.prefill.is_none()),
                ..outcome.usage
            };
            self.push(Change::Ended { id: alias(id), ending: outcome.ending, usage });
        }
    }
}

fn load(id: RequestId, tracked: &RequestState) -> Option<Load> {
    let answered = tracked.first_byte.is_some() || tracked.prefill.is_some();
    Some(Load { id: alias(id), address: tracked.endpoint?, body_bytes: tracked.request.body_bytes, answered })
}

/// The name of a request in the store.
fn alias(id: RequestId) -> u64 {
    xxh3_64_with_seed(&id.serial.to_le_bytes(), id.origin)
}

#[cfg(test)]
mod tests {
    use usher_picker::Prompt;

    use super::*;

    #[test]
    fn with_nobody_to_empty_it_the_newest_changes_stay_and_fit_in_an_entry() {
        let prompt = Prompt::chain(0, (0..9000).map(|piece| (piece, 400_000))).into();
        let mut tracked =
            RequestState::new(Request { prompt, body_bytes: u64::MAX, ..Request::default() }, Instant::now());
        tracked.endpoint = "[1::1]:65535".parse().ok();
        let mut outbox = Outbox::new(0, tracked.arrived);
        let id = |serial| RequestId { origin: 1, serial };
        (0..1000).for_each(|serial| outbox.assigned(id(serial), &tracked));

        let (batch, last) = (outbox.take(tracked.arrived), load(id(999), &tracked).unwrap());
        assert!(matches!(batch.changes.last(), Some(Change::Assigned { load, .. }) if *load == last));
        let entry = Batch { in_flight: Some(vec![last; MAX_IN_FLIGHT]), ..batch }.encode();
        assert!(entry.len() + MAX_EXTRAS_WEIGHT <= batch::MAX_BYTES, "{}", entry.len());
    }
}
