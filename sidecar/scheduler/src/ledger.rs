//! Decides what each request is charged, and when.
//!
//! The engine answers a background request before it has begun. Such a request is charged by the first read that shows
//! its tokens, or else by an estimate.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use foldhash::HashMap;
use usher_api::{
    Account, Counts, Work,
    response::{End, Usage},
    stored::{COUNTED_WITHIN, ResponseKey},
};
use usher_wire::Report;

use crate::{budgets::Reservation, request::RequestState};

/// Past so many background responses, the oldest gets its estimate early.
const MAX_ENTRIES: usize = 100_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Charge {
    pub tenant: Option<Arc<str>>,
    pub model: Option<Arc<str>>,
    pub counts: Counts,
    pub has_overflowed: bool,
    /// Whether the response came to its own end.
    pub is_whole: bool,
    pub reservation: Option<Reservation>,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    /// The recent background responses, each with its estimate until it has been charged.
    entries: HashMap<ResponseKey, Option<Charge>>,
    oldest_first: VecDeque<(Instant, ResponseKey)>,
}

impl Ledger {
    /// What to charge now for a request that has ended. `was_counted` says whether any replica is known to have seen
    /// the tokens of a stored response.
    pub fn close(
        &mut self,
        tracked: &RequestState,
        report: &Report,
        was_counted: impl FnOnce(ResponseKey) -> bool,
        now: Instant,
    ) -> Option<Charge> {
        let (account, end) = report.account.as_ref().zip(report.end.as_ref())?;
        let charge = |counts| Charge {
            tenant: tracked.tenant.clone(),
            model: tracked.request.model.clone(),
            counts,
            has_overflowed: tracked.overflowed_after.is_some(),
            is_whole: end.complete && !matches!(account.work, Work::Background),
            reservation: tracked.reservation,
        };
        let shows_tokens = end.usage.output_tokens > Some(0);
        match (account.work, report.stored_as) {
            (Work::Background, Some(key)) if end.status < 400 => {
                self.enter(key, (!shows_tokens).then(|| charge(estimate(account, end))), now);
                shows_tokens.then(|| charge(account.complete(end.usage, end)))
            }
            (Work::Read { key, may_be_uncounted }, _) if shows_tokens => {
                let counts = account.complete(end.usage, end);
                if let Some(entry) = self.entries.get_mut(&key) {
                    return entry.take().map(|pending| Charge { counts, ..pending });
                }
                // Another replica, or an earlier sidecar, took the request.
                (may_be_uncounted && !was_counted(key)).then(|| {
                    self.enter(key, None, now);
                    charge(counts)
                })
            }
            _ => account.counts(end, report.prefill.as_ref()).map(charge),
        }
    }

    /// Another replica has charged for this response.
    pub fn settle(&mut self, key: ResponseKey) {
        self.entries.entry(key).and_modify(|entry| *entry = None);
    }

    /// The estimates for the responses that nobody has read in time.
    pub fn take_overdue(&mut self, now: Instant) -> Vec<Charge> {
        let mut overdue = Vec::new();
        while let Some((_, key)) = self
            .oldest_first
            .pop_front_if(|(made, _)| *made + COUNTED_WITHIN <= now || self.entries.len() > MAX_ENTRIES)
        {
            overdue.extend(self.entries.remove(&key).flatten());
        }
        overdue
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.oldest_first.front().map(|&(made, _)| made + COUNTED_WITHIN)
    }

    fn enter(&mut self, key: ResponseKey, pending: Option<Charge>, now: Instant) {
        self.entries.insert(key, pending);
        self.oldest_first.push_back((now, key));
    }
}

/// The engine has had all the time that it could need.
fn estimate(account: &Account, end: &End) -> Counts {
    account.complete(Usage::default(), &End { duration: COUNTED_WITHIN, has_output: false, ..*end })
}

#[cfg(test)]
mod tests {
    use usher_picker::Request;

    use super::*;

    fn close(ledger: &mut Ledger, work: Work, output_tokens: Option<u32>, now: Instant) -> Option<u32> {
        let usage = Usage { output_tokens, ..Usage::default() };
        let report = Report {
            account: Some(Account { work, prompt_tokens: 7, ..Account::default() }),
            stored_as: Some(ResponseKey::of("a", None)),
            end: Some(End { status: 200, complete: true, has_output: true, usage, ..End::default() }),
            ..Report::default()
        };
        let charge = ledger.close(&RequestState::new(Request::default(), now), &report, |_| false, now);
        charge.map(|charge| charge.counts.output.tokens)
    }

    #[test]
    fn a_background_response_is_charged_once_by_the_first_read_that_shows_its_tokens() {
        let read = Work::Read { key: ResponseKey::of("a", None), may_be_uncounted: true };
        let steps = [(Work::Background, None), (read, None), (read, Some(1500)), (read, Some(1500))];
        let now = Instant::now();
        // Without the first step, another sidecar took the request.
        for steps in [&steps[..], &steps[1..]] {
            let mut ledger = Ledger::default();
            let charged: Vec<_> =
                steps.iter().filter_map(|&(work, tokens)| close(&mut ledger, work, tokens, now)).collect();
            assert_eq!((charged, ledger.take_overdue(now + COUNTED_WITHIN)), (vec![1500], vec![]));
        }
    }

    #[test]
    fn one_that_nobody_reads_is_estimated() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        close(&mut ledger, Work::Background, None, now);
        assert_eq!(ledger.take_overdue(now), []);
        let input = ledger.take_overdue(ledger.next_due().unwrap())[0].counts.input;
        assert_eq!((input.tokens, input.is_estimate), (7, true));
    }
}
