//! What other replicas have said of their open requests, beside the changes that every release reads.

use foldhash::HashMap;
use usher_picker::{Event, Input, Lineage, RequestId};

use super::batch::Note;

/// A request whose end was lost would stay for ever.
const MAX_REQUESTS: usize = 200_000;

#[derive(Debug, Default)]
pub struct Notes(HashMap<RequestId, Noted>);

#[derive(Clone, Copy, Debug, Default)]
struct Noted {
    rank: Option<u16>,
    lineage: Lineage,
    called_tool: bool,
}

impl Notes {
    pub fn add(&mut self, replica: u64, notes: Vec<(u64, Note)>) {
        if self.0.len() > MAX_REQUESTS {
            self.0.clear();
        }
        for (serial, note) in notes {
            let noted = self.0.entry(RequestId { origin: replica, serial }).or_default();
            match note {
                Note::Rank(rank) => noted.rank = Some(rank),
                Note::Lineage(lineage) => noted.lineage = lineage,
                Note::CalledTool => noted.called_tool = true,
            }
        }
    }

    pub fn add_to(&mut self, events: Vec<Event>) -> Vec<Input> {
        let mut inputs = Vec::with_capacity(events.len());
        for event in events {
            match event {
                Event::Adopt { id, address, load } => {
                    let Noted { rank, lineage, .. } = self.0.get(&id).copied().unwrap_or_default();
                    inputs.push(Input::Adopt { id, address, load, rank, lineage });
                }
                Event::End { id, .. } => {
                    inputs
                        .extend(self.0.remove(&id).filter(|noted| noted.called_tool).map(|_| Input::CalledTool { id }));
                    inputs.push(event.into());
                }
                _ => inputs.push(event.into()),
            }
        }
        inputs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_reach_the_picker_with_the_events_of_their_request() {
        let (id, lineage) = (RequestId { origin: 1, serial: 7 }, Lineage { session: Some(3), priority: 2 });
        let mut notes = Notes::default();
        notes.add(1, vec![(7, Note::Rank(4)), (7, Note::Lineage(lineage)), (7, Note::CalledTool)]);
        let adopt = Event::Adopt { id, address: "10.0.0.7:80".parse().unwrap(), load: <_>::default() };
        let inputs = notes.add_to(vec![adopt, Event::End { id, outcome: <_>::default() }]);
        let [Input::Adopt { rank, lineage: told, .. }, Input::CalledTool { .. }, Input::Event(Event::End { .. })] =
            &inputs[..]
        else {
            panic!("{inputs:?}")
        };
        assert_eq!((*rank, *told, notes.0.len()), (Some(4), lineage, 0));
    }
}
