//! Says once that something is wrong, and once that it is over.

use std::{
    fmt::Display,
    time::{Duration, Instant},
};

/// A fault that comes and goes is announced at most [`BURST`] times in this long.
const QUIET: Duration = Duration::from_secs(60);
const BURST: u32 = 3;

/// A recurring failure of one thing. Report every attempt to it; it logs only the changes.
#[derive(Debug)]
pub struct Fault {
    what: &'static str,
    subject: String,
    spell: Option<Spell>,
    /// How many spells of failure were announced lately, and when the first of them was.
    announced: Option<(u32, Instant)>,
}

#[derive(Debug)]
struct Spell {
    since: Instant,
    failures: u64,
    announced: bool,
}

impl Fault {
    /// `what` completes "… failed" and "… recovered", as in "metrics scrape". `subject` names the pod, file or URL.
    pub fn new(what: &'static str, subject: impl Display) -> Self {
        Self { what, subject: subject.to_string(), spell: None, announced: None }
    }

    pub fn is_active(&self) -> bool {
        self.spell.is_some()
    }

    pub fn fail(&mut self, cause: impl Display) {
        if self.begin(Instant::now()) {
            tracing::warn!(subject = self.subject, cause = format!("{cause:#}"), "{} failed", self.what);
        } else {
            tracing::trace!(subject = self.subject, cause = format!("{cause:#}"), "{} failed again", self.what);
        }
    }

    pub fn clear(&mut self) {
        if let Some(Spell { since, failures, announced: true }) = self.spell.take() {
            let duration_ms = since.elapsed().as_millis() as u64;
            tracing::info!(subject = self.subject, duration_ms, failures, "{} recovered", self.what);
        }
    }

    /// Reports an attempt, and passes on its value if it has one.
    pub fn observe<T>(&mut self, result: Result<T, impl Display>) -> Option<T> {
        result.inspect(|_| self.clear()).map_err(|cause| self.fail(cause)).ok()
    }

    /// Counts a failure, and says whether to announce it.
    fn begin(&mut self, now: Instant) -> bool {
        let spell = self.spell.get_or_insert(Spell { since: now, failures: 0, announced: false });
        spell.failures += 1;
        if spell.announced {
            return false;
        }
        self.announced.take_if(|(_, first)| now.duration_since(*first) >= QUIET);
        let (count, _) = self.announced.get_or_insert((0, now));
        spell.announced = *count < BURST;
        *count += u32::from(spell.announced);
        spell.announced
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_fault_is_announced_once() {
        let (mut fault, start) = (Fault::new("scrape", "pod"), Instant::now());
        let announced = (0..1000).filter(|&s| fault.begin(start + Duration::from_secs(s))).count();
        assert_eq!(announced, 1);
    }

    #[test]
    fn a_flapping_fault_goes_quiet_and_is_announced_again_if_it_stays() {
        let (mut fault, start) = (Fault::new("scrape", "pod"), Instant::now());
        let flaps = (0..50).filter(|_| {
            fault.clear();
            fault.begin(start)
        });
        assert_eq!(flaps.count(), BURST as usize);
        assert!(fault.begin(start + QUIET));
    }
}
