//! The numbers by which requests name a server's ranks, as its refusals show them.

use std::time::Duration;

use crate::base::Moment;

/// A server may be scaled up again, which only a request can show.
const ABSENCE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(crate) struct Numbering {
    /// The number of its first rank on its page. Above 0 its ranks are some of a larger group's, and its front end
    /// may count from 0 or from this.
    pub first_on_page: u16,
    counts_as_page: bool,
    /// When that was last changed, and whether a request has been served since.
    guessed: Moment,
    is_proven: bool,
    /// The first of the ranks that it has lost, though its page still shows them, and when to try them again.
    lost: Option<(u16, Moment)>,
}

impl Numbering {
    /// The number that a request gives for the first rank.
    pub fn first(&self) -> u16 {
        if self.counts_as_page { self.first_on_page } else { 0 }
    }

    /// How many of its ranks may be named.
    #[inline]
    pub fn usable(&self, now: Moment) -> usize {
        self.lost.filter(|&(_, until)| now < until).map_or(usize::MAX, |(first, _)| first.into())
    }

    pub fn note_served(&mut self, sent: Moment) {
        self.is_proven |= sent >= self.guessed;
    }

    /// A request for the rank at `index` got a 400, which may have said that there is `no_such_rank`.
    pub fn note_refused(&mut self, index: u16, no_such_rank: bool, sent: Moment, now: Moment) {
        if sent < self.guessed {
            return;
        }
        if self.first_on_page > 0 && !self.is_proven {
            self.counts_as_page ^= true;
            self.guessed = now;
        } else if no_such_rank && index > 0 && usize::from(index) < self.usable(now) {
            self.lost = Some((index, now + ABSENCE));
        }
    }
}
