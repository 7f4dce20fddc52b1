//! The ranks that other replicas have pinned their open requests to.

use foldhash::HashMap;
use usher_picker::{Event, Input, RequestId};

/// A request whose end was lost would stay for ever.
const MAX_REQUESTS: usize = 200_000;

#[derive(Debug, Default)]
pub struct Ranks(HashMap<RequestId, u16>);

impl Ranks {
    pub fn note(&mut self, replica: u64, ranks: Vec<(u64, u16)>) {
        if self.0.len() > MAX_REQUESTS {
            self.0.clear();
        }
        self.0.extend(ranks.into_iter().map(|(serial, rank)| (RequestId { origin: replica, serial }, rank)));
    }

    pub fn add_to(&mut self, events: Vec<Event>) -> Vec<Input> {
        let input = |event| match event {
            Event::Adopt { id, address, load } => Input::Adopt { id, address, load, rank: self.0.get(&id).copied() },
            Event::End { id, .. } => {
                self.0.remove(&id);
                event.into()
            }
            _ => event.into(),
        };
        events.into_iter().map(input).collect()
    }
}
