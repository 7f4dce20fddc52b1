//! What this replica has yet to tell the others.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Notify;
use usher_picker::RequestId;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::batch::{self, Load, Note};
use crate::scheduler::{Desk, Finish, Journey, Observer};

/// Past this weight the oldest notes are dropped. With the largest census, a batch still fits in an entry.
const MAX_WEIGHT: usize = batch::MAX_BYTES / 2;
const MAX_CENSUS: usize = 100_000;
/// A heavier prompt, which has over 30 MB of text or 60,000 messages, is shared as load alone.
const MAX_PROMPT_WEIGHT: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Outbox {
    pending: Mutex<Pending>,
    pub filled: Notify,
}

#[derive(Debug, Default)]
struct Pending {
    notes: VecDeque<Note>,
    weight: usize,
}

impl Outbox {
    pub fn take(&self) -> Vec<Note> {
        std::mem::take(&mut *self.pending.lock()).notes.into()
    }

    /// The notes, and the requests that are open after exactly those: no note is made while `desk` is held.
    pub fn take_with_census(&self, desk: &Desk) -> (Vec<Note>, Vec<Load>) {
        (self.take(), desk.journeys().filter_map(|(&id, journey)| load(id, journey)).take(MAX_CENSUS).collect())
    }

    fn push(&self, note: Note) {
        let mut pending = self.pending.lock();
        if pending.notes.is_empty() {
            self.filled.notify_one();
        }
        pending.weight += note.weight();
        pending.notes.push_back(note);
        while pending.weight > MAX_WEIGHT
            && let Some(oldest) = pending.notes.pop_front()
        {
            pending.weight -= oldest.weight();
        }
    }
}

impl Observer for Outbox {
    fn booked(&self, id: RequestId, journey: &Journey) {
        let Some(load) = load(id, journey) else { return };
        let prompt = Some(&journey.request.prompt).filter(|prompt| batch::weight(prompt) <= MAX_PROMPT_WEIGHT);
        self.push(Note::Booked { load, prompt: prompt.map_or_else(Arc::default, Arc::clone), incarnation: None });
    }

    fn first_byte(&self, id: RequestId, journey: &Journey) {
        if journey.endpoint.is_some() {
            self.push(Note::FirstByte { id: alias(id) });
        }
    }

    fn finished(&self, id: RequestId, journey: &Journey, Finish { outcome, .. }: &Finish) {
        if journey.endpoint.is_some() {
            self.push(Note::Ended { id: alias(id), ending: outcome.ending, usage: outcome.usage });
        }
    }
}

fn load(id: RequestId, journey: &Journey) -> Option<Load> {
    let (body_bytes, answered) = (journey.request.body_bytes, journey.first_byte.is_some());
    Some(Load { id: alias(id), address: journey.endpoint?, body_bytes, answered })
}

/// The name of a request in the store.
fn alias(id: RequestId) -> u64 {
    xxh3_64_with_seed(&id.serial.to_le_bytes(), id.origin)
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use usher_picker::{Prompt, Request};

    use super::{super::batch::Batch, *};

    #[test]
    fn with_nobody_to_empty_it_the_newest_notes_stay_and_fit_in_an_entry() {
        let prompt = Prompt::chain(0, (0..9000).map(|piece| (piece, 400_000))).into();
        let mut journey = Journey::new(Request { prompt, body_bytes: u64::MAX, ..Request::default() }, Instant::now());
        journey.endpoint = "[1::1]:65535".parse().ok();
        let (outbox, id) = (Outbox::default(), |serial| RequestId { origin: 1, serial });
        (0..1000).for_each(|serial| outbox.booked(id(serial), &journey));

        let (notes, last) = (outbox.take(), load(id(999), &journey).unwrap());
        assert!(matches!(notes.last(), Some(Note::Booked { load, .. }) if *load == last));
        let entry = Batch { replica: 0, notes, census: Some(vec![last; MAX_CENSUS]) }.encode();
        assert!(entry.len() <= batch::MAX_BYTES, "{}", entry.len());
    }
}
