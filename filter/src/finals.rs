//! The final reports that the sidecar has not acknowledged. They hold tenants' token counts, so each is kept until a
//! call that carried it is answered.

use std::collections::VecDeque;

use usher_wire::Report;

/// So many are on their way at once.
const WINDOW: usize = 1000;
/// So many more are kept, in about 20 MB.
const MAX_BACKLOG: usize = 50_000;

/// `Token` names a call.
#[derive(Debug)]
pub struct Finals<Token> {
    /// The oldest, each with the call that is carrying it.
    window: Vec<(Report, Option<Token>)>,
    backlog: VecDeque<Report>,
    /// How many there was no room for.
    pub lost: u64,
}

impl<Token> Default for Finals<Token> {
    fn default() -> Self {
        Self { window: Vec::new(), backlog: VecDeque::new(), lost: 0 }
    }
}

impl<Token: Copy + PartialEq> Finals<Token> {
    pub fn push(&mut self, report: Report) {
        if self.window.len() < WINDOW {
            self.window.push((report, None));
        } else if self.backlog.len() < MAX_BACKLOG {
            self.backlog.push_back(report);
        } else {
            self.lost += 1;
        }
    }

    /// Those that no call is carrying.
    pub fn unsent(&self) -> impl Iterator<Item = &Report> {
        self.window.iter().filter(|(_, call)| call.is_none()).map(|(report, _)| report)
    }

    /// The others. The sidecar remembers that it has counted a report for as long as heartbeats list it.
    pub fn on_their_way(&self) -> impl Iterator<Item = &Report> {
        self.window.iter().filter(|(_, call)| call.is_some()).map(|(report, _)| report)
    }

    /// This call carries all that were unsent.
    pub fn sent(&mut self, token: Token) {
        self.window.iter_mut().for_each(|(_, call)| _ = call.get_or_insert(token));
    }

    pub fn acknowledged(&mut self, token: Token) {
        self.window.retain(|(_, call)| *call != Some(token));
        let room = (WINDOW - self.window.len()).min(self.backlog.len());
        self.window.extend(self.backlog.drain(..room).map(|report| (report, None)));
    }

    pub fn failed(&mut self, token: Token) {
        self.window.iter_mut().for_each(|(_, call)| _ = call.take_if(|call| *call == token));
    }
}
