//! The traffic of one run: who sends what, and when.

use std::time::Duration;

use fastrand::Rng;

use crate::{Trace, Turn, generate};

const RECORDED_TURNS_PER_USER: usize = 150;
const GENERATED_TURNS_PER_USER: usize = 30;
/// Users start at random within this long.
const RAMP: Duration = Duration::from_secs(60);

/// Sends its turns one after the other. Traffic that does not wait for responses has a client for each request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Client {
    pub turns: Vec<Turn>,
    /// The number that is the name of the model that it asks for.
    pub model: u8,
    pub priority: i32,
    pub tenant: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workload {
    pub clients: Vec<Client>,
}

impl Workload {
    /// [`Trace::load_unit`] says what `load` means. It must be positive.
    pub fn new(trace: &Trace, load: f64, pods: usize, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        match trace {
            Trace::Arrivals(turns) => {
                Self::arrivals(turns.iter().map(|turn| Turn { pause: turn.pause.div_f64(load), ..turn.clone() }))
            }
            Trace::SharedPrefix => Self::arrivals(generate::shared_prefix(load, pods, &mut rng)),
            Trace::Conversations(conversations) => {
                let mut deck: Vec<_> = conversations.iter().collect();
                rng.shuffle(&mut deck);
                let mut deck = deck.into_iter().cycle();
                Self::users(load, RECORDED_TURNS_PER_USER, &mut rng, |rng| {
                    let salt = rng.u64(..);
                    let turns = deck.next().into_iter().flatten();
                    turns.map(|turn| Turn { prompt: turn.prompt.salted(salt), ..*turn }).collect()
                })
            }
            Trace::MultiTurn => Self::users(load, GENERATED_TURNS_PER_USER, &mut rng, generate::conversation),
        }
    }

    /// Requests that are each sent at their own time, whatever becomes of the others.
    pub fn arrivals(turns: impl IntoIterator<Item = Turn>) -> Self {
        Self { clients: turns.into_iter().map(|turn| Client { turns: vec![turn], ..Client::default() }).collect() }
    }

    fn users(count: f64, turns: usize, rng: &mut Rng, mut conversation: impl FnMut(&mut Rng) -> Vec<Turn>) -> Self {
        let user = |_| {
            let numbered = (0..turns as u64).flat_map(|number| {
                let turns = conversation(rng).into_iter();
                turns.map(move |turn| Turn { prompt: turn.prompt.in_conversation(number), ..turn })
            });
            let mut turns: Vec<_> = numbered.take(turns).collect();
            if let Some(first) = turns.first_mut() {
                first.pause = RAMP.mul_f64(rng.f64());
            }
            Client { turns, ..Client::default() }
        };
        Self { clients: (0..count.ceil() as usize).map(user).collect() }
    }

    pub fn requests(&self) -> usize {
        self.clients.iter().map(|client| client.turns.len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::Content;

    #[test]
    fn a_conversation_that_is_played_again_shares_nothing_with_its_first_playing() {
        let turn = Turn { pause: Duration::from_secs(1), prompt: Content::new(64, 64, [1], 0), output_tokens: 1 };
        let workload = Workload::new(&Trace::Conversations(vec![vec![turn; 50]]), 2.0, 1, 1);
        assert_eq!(workload.requests(), 300);
        let turns = workload.clients.iter().flat_map(|client| &client.turns);
        assert_eq!(turns.flat_map(|turn| turn.prompt.blocks()).collect::<HashSet<_>>().len(), 6);
    }

    #[test]
    fn shared_prefix_arrives_at_the_rate_asked_for_in_28_groups_a_pod() {
        let workload = Workload::new(&Trace::SharedPrefix, 10.0, 2, 1);
        let turns = || workload.clients.iter().map(|client| &client.turns[0]);
        let span = turns().map(|turn| turn.pause.as_secs()).max().unwrap();
        assert!((570..630).contains(&span), "{span}");
        assert_eq!(turns().map(|turn| turn.prompt.blocks().nth(11)).collect::<HashSet<_>>().len(), 56);
        assert_eq!(turns().map(|turn| turn.prompt.blocks().nth(12)).collect::<HashSet<_>>().len(), 6000);
    }
}
