//! What this replica has yet to tell the others.

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use usher_picker::{Request, RequestId, Usage};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::batch::{self, Change, Extras, Load, Note, Stored};
use crate::scheduler::{Finish, Observer, RequestState, StoredResponse};

/// Past this weight the oldest changes are dropped. With the largest heartbeat, a batch still fits in an entry.
const MAX_WEIGHT: usize = batch::MAX_BYTES / 2;
const MAX_IN_FLIGHT: usize = 100_000;
/// Past this, other replicas are not told of a stored response, and have to search for it.
const MAX_EXTRAS_WEIGHT: usize = 512 << 10;
/// A heavier prompt, which has over 30 MB of text or 60,000 messages, is shared as load alone.
const MAX_PROMPT_WEIGHT: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Outbox {
    pending: Mutex<Pending>,
    pub filled: Notify,
}

#[derive(Debug, Default)]
struct Pending {
    changes: VecDeque<Change>,
    weight: usize,
    /// The requests that are on an endpoint, by alias.
    in_flight: HashMap<u64, Load>,
    extras: Extras,
    extras_weight: usize,
}

impl Pending {
    fn take_changes(&mut self) -> Vec<Change> {
        self.weight = 0;
        std::mem::take(&mut self.changes).into()
    }

    fn follow(&mut self, change: &Change) {
        match change {
            Change::Assigned { load, .. } => _ = self.in_flight.insert(load.id, *load),
            Change::FirstByte { id } => _ = self.in_flight.entry(*id).and_modify(|load| load.answered = true),
            Change::Ended { id, .. } => _ = self.in_flight.remove(id),
        }
    }
}

impl Outbox {
    pub fn take(&self) -> Vec<Change> {
        self.pending.lock().take_changes()
    }

    /// The changes, and the requests that are open after exactly those.
    pub fn take_with_in_flight(&self) -> (Vec<Change>, Vec<Load>) {
        let mut pending = self.pending.lock();
        (pending.take_changes(), pending.in_flight.values().take(MAX_IN_FLIGHT).copied().collect())
    }

    pub fn take_extras(&self) -> Extras {
        let mut pending = self.pending.lock();
        pending.extras_weight = 0;
        std::mem::take(&mut pending.extras)
    }

    /// These could not be sent. They are older than what is pending, and so are the first to go if there is no room.
    pub fn put_back(&self, changes: Vec<Change>, extras: Extras) {
        extras.stored.into_iter().for_each(|response| self.store(response));
        extras.notes.iter().for_each(|&(id, note)| self.note(id, note));
        let mut pending = self.pending.lock();
        for change in changes.into_iter().rev() {
            if pending.weight + change.weight() > MAX_WEIGHT {
                break;
            }
            pending.weight += change.weight();
            pending.changes.push_front(change);
        }
    }

    fn note(&self, id: u64, note: Note) {
        let mut pending = self.pending.lock();
        if pending.extras_weight + size_of::<(u64, Note)>() <= MAX_EXTRAS_WEIGHT {
            pending.extras_weight += size_of::<(u64, Note)>();
            pending.extras.notes.push((id, note));
        }
    }

    fn store(&self, response: Stored) {
        let mut pending = self.pending.lock();
        if pending.extras_weight + batch::weight(&response.prompt) <= MAX_EXTRAS_WEIGHT {
            pending.extras_weight += batch::weight(&response.prompt);
            pending.extras.stored.push(response);
            self.filled.notify_one();
        }
    }

    fn push(&self, change: Change) {
        let mut pending = self.pending.lock();
        if pending.changes.is_empty() {
            self.filled.notify_one();
        }
        pending.follow(&change);
        pending.weight += change.weight();
        pending.changes.push_back(change);
        while pending.weight > MAX_WEIGHT
            && let Some(oldest) = pending.changes.pop_front()
        {
            pending.weight -= oldest.weight();
        }
    }
}

impl Observer for Outbox {
    fn assigned(&self, id: RequestId, tracked: &RequestState) {
        let Some(load) = load(id, tracked) else { return };
        tracked.rank.into_iter().for_each(|rank| self.note(load.id, Note::Rank(rank)));
        let Request { conversation: name, priority, .. } = tracked.request;
        if name.is_some() || priority != 0 {
            self.note(load.id, Note::Conversation { name, priority });
        }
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

    fn prefilled(&self, id: RequestId, tracked: &RequestState) {
        if let Some(outcome) = tracked.prefill.as_ref().and_then(|prefill| prefill.outcome) {
            self.push(Change::Ended { id: !alias(id), ending: outcome.ending, usage: outcome.usage });
        }
    }

    fn unassigned(&self, id: RequestId) {
        self.pending.lock().in_flight.remove(&alias(id));
    }

    fn first_byte(&self, id: RequestId, tracked: &RequestState) {
        if tracked.endpoint.is_some() {
            self.push(Change::FirstByte { id: alias(id) });
        }
    }

    fn stored(&self, StoredResponse { key, address, prompt, output_tokens, .. }: &StoredResponse) {
        self.store(Stored { key: *key, address: *address, prompt: prompt.clone(), output_tokens: *output_tokens });
    }

    fn finished(&self, id: RequestId, tracked: &RequestState, Finish { outcome, .. }: &Finish) {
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
    let (body_bytes, answered) =
        (tracked.request.body_bytes, tracked.first_byte.is_some() || tracked.prefill.is_some());
    Some(Load { id: alias(id), address: tracked.endpoint?, body_bytes, answered })
}

/// The name of a request in the store.
fn alias(id: RequestId) -> u64 {
    xxh3_64_with_seed(&id.serial.to_le_bytes(), id.origin)
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use usher_picker::Prompt;

    use super::{super::batch::Batch, *};

    #[test]
    fn with_nobody_to_empty_it_the_newest_changes_stay_and_fit_in_an_entry() {
        let prompt = Prompt::chain(0, (0..9000).map(|piece| (piece, 400_000))).into();
        let mut tracked =
            RequestState::new(Request { prompt, body_bytes: u64::MAX, ..Request::default() }, Instant::now());
        tracked.endpoint = "[1::1]:65535".parse().ok();
        let (outbox, id) = (Outbox::default(), |serial| RequestId { origin: 1, serial });
        (0..1000).for_each(|serial| outbox.assigned(id(serial), &tracked));

        let (changes, last) = (outbox.take(), load(id(999), &tracked).unwrap());
        assert!(matches!(changes.last(), Some(Change::Assigned { load, .. }) if *load == last));
        let entry =
            Batch { replica: 0, changes, in_flight: Some(vec![last; MAX_IN_FLIGHT]) }.encode(&Extras::default());
        assert!(entry.len() + MAX_EXTRAS_WEIGHT <= batch::MAX_BYTES, "{}", entry.len());
    }
}
