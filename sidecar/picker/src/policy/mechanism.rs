//! The parts of the default policy that a measurement can leave out, to show what each is worth.

use std::fmt;

use super::term::Term;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Term(Term),
    /// Learning a pool's timing, a rank's own, and what responses say of their tokens.
    Timing,
    OwnTiming,
    Usage,
    /// Holding a request for a rank's prefills, and asking the rank to show first that they wait for each other.
    HoldForPrefills,
    ProofOfWaits,
    /// Holding it for a slot, by a rank's own limit or by one that it borrows from its peers, and for KV cache.
    HoldForSlot,
    BorrowedLimit,
    HoldForCache,
    /// Holding a lower priority back, so that there is room for a higher one that may come.
    Headroom,
    /// Learning which conversations are live, and keeping them within the caches.
    Conversations,
    /// The two departures from first come, first served.
    ShortFirst,
    NewestFirst,
    /// Pricing only a few servers of a large pool. It saves CPU, and must cost no latency.
    Shortlist,
}

impl Mechanism {
    /// The terms for adapters and transfers are left out. They are the only way to tell ranks apart in those respects.
    pub const ALL: [Self; 20] = [
        Self::Term(Term::Queue),
        Self::Term(Term::Prefill),
        Self::Term(Term::Decode),
        Self::Term(Term::Saturation),
        Self::Term(Term::Eviction),
        Self::Term(Term::Surplus),
        Self::Term(Term::Failures),
        Self::Term(Term::Rendezvous),
        Self::Timing,
        Self::OwnTiming,
        Self::Usage,
        Self::HoldForPrefills,
        Self::ProofOfWaits,
        Self::HoldForSlot,
        Self::BorrowedLimit,
        Self::HoldForCache,
        Self::Headroom,
        Self::Conversations,
        Self::ShortFirst,
        Self::NewestFirst,
    ];
}

impl fmt::Display for Mechanism {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Term(term) => out.pad(term.name()),
            other => out.pad(&format!("{other:?}")),
        }
    }
}
