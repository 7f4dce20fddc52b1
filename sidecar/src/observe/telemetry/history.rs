//! The last requests. A slow or failed one moves on to a ring of its own kind, which ordinary traffic does not turn.

use std::{cmp::Reverse, collections::VecDeque, sync::Arc};

use foldhash::HashSet;
use usher_picker::RequestId;
use usher_scheduler::{Finish, RequestState};

use super::record::{Record, clip};

const RECENT: usize = 512;
const KEPT_LONGER: usize = 256;

#[derive(Debug, Default)]
pub struct History {
    recent: VecDeque<Arc<Record>>,
    slow: VecDeque<Arc<Record>>,
    failed: VecDeque<Arc<Record>>,
}

#[derive(Clone, Debug, Default)]
pub struct Search {
    /// A whole `x-request-id`.
    pub request_id: Option<String>,
    /// A part of one, or of the name of a pod, the model or the tenant. In lower case.
    pub text: Option<String>,
    pub ids: Option<HashSet<RequestId>>,
    pub only_open: bool,
    pub only_slow: bool,
    pub only_failed: bool,
    pub limit: Option<usize>,
}

#[derive(Debug)]
pub struct Found {
    /// Newest first.
    pub records: Vec<Arc<Record>>,
    /// How many there would be without the limit.
    pub matches: usize,
}

impl Search {
    /// A request that is both `open` and `ended` has ended.
    pub(super) fn run(&self, open: Vec<(RequestId, Arc<RequestState>)>, ended: Vec<Arc<Record>>) -> Found {
        let ended_ids: HashSet<_> = ended.iter().map(|record| record.id).collect();
        let open = open.iter().filter(|(id, tracked)| self.names(*id, &tracked.request_id) && !ended_ids.contains(id));
        let open = open.map(|(id, tracked)| Arc::new(Record::new(*id, tracked, None)));
        let mut records: Vec<_> = ended.into_iter().chain(open).filter(|record| self.finds(record)).collect();
        let matches = records.len();
        records.sort_by_key(|record| Reverse(record.arrived));
        records.truncate(self.limit.unwrap_or(matches));
        Found { records, matches }
    }

    fn names(&self, id: RequestId, request_id: &str) -> bool {
        self.request_id.as_deref().is_none_or(|wanted| clip(wanted) == clip(request_id))
            && self.ids.as_ref().is_none_or(|ids| ids.contains(&id))
    }

    fn finds(&self, record: &Record) -> bool {
        let prefiller = record.prefill.as_ref().map(|prefill| &prefill.on);
        let pods = record.server().into_iter().chain(prefiller).map(|server| &*server.name);
        let tenant = record.tenant.as_deref();
        let mut texts = [&*record.request_id, &record.model].into_iter().chain(pods).chain(tenant);
        self.names(record.id, &record.request_id)
            && self.text.as_deref().is_none_or(|wanted| texts.any(|text| text.to_lowercase().contains(clip(wanted))))
            && (!self.only_open || record.outcome.is_none())
            && (!self.only_slow || record.is_slow())
            && (!self.only_failed || record.is_failed())
    }
}

impl History {
    pub fn remember(
        &mut self,
        id: RequestId,
        tracked: &RequestState,
        finish: &Finish,
        note: Option<&'static str>,
    ) -> &Record {
        let mut record = match self.make_room().and_then(Arc::into_inner) {
            Some(forgotten) => forgotten.recycle(id, tracked, finish),
            None => Record::new(id, tracked, Some(finish)),
        };
        record.note = note;
        self.recent.push_back_mut(Arc::new(record))
    }

    pub fn records(&self) -> Vec<Arc<Record>> {
        self.recent.iter().chain(&self.slow).chain(&self.failed).cloned().collect()
    }

    /// Makes room for one more record, and gives the one that is forgotten for that, if any.
    fn make_room(&mut self) -> Option<Arc<Record>> {
        let oldest = overflow(&mut self.recent, RECENT)?;
        let ring = match &oldest {
            record if record.is_failed() => &mut self.failed,
            record if record.is_slow() => &mut self.slow,
            _ => return Some(oldest),
        };
        let forgotten = overflow(ring, KEPT_LONGER);
        ring.push_back(oldest);
        forgotten
    }
}

fn overflow(ring: &mut VecDeque<Arc<Record>>, size: usize) -> Option<Arc<Record>> {
    if ring.len() < size { None } else { ring.pop_front() }
}

#[cfg(test)]
mod tests {
    use usher_picker::Ending;

    use super::*;
    use crate::observe::telemetry::record::tests::{ID, candidate, finish, tracked};

    fn send(history: &mut History, request_id: &str, waited_ms: u64, ending: Ending) {
        let tracked = RequestState { request_id: request_id.into(), ..tracked(vec![candidate(1, 0, &[])], waited_ms) };
        history.remember(ID, &tracked, &finish(ending, 200), None);
    }

    fn count(history: &History, request_id: Option<&str>) -> usize {
        let search = Search { request_id: request_id.map(String::from), ..Search::default() };
        search.run(Vec::new(), history.records()).matches
    }

    #[test]
    fn slow_and_failed_requests_outlive_ordinary_ones() {
        let mut history = History::default();
        send(&mut history, "ordinary", 0, Ending::Served);
        send(&mut history, "slow", 5000, Ending::Served);
        send(&mut history, "failed", 0, Ending::Failed);
        (0..10 * RECENT).for_each(|_| send(&mut history, "", 0, Ending::Served));
        assert_eq!(["ordinary", "slow", "failed"].map(|id| count(&history, Some(id))), [0, 1, 1]);

        (0..10 * RECENT).for_each(|_| send(&mut history, "", 0, Ending::Failed));
        assert_eq!(["slow", "failed"].map(|id| count(&history, Some(id))), [1, 0]);
        (0..10 * RECENT).for_each(|_| send(&mut history, "", 5000, Ending::Served));
        assert_eq!(count(&history, None), RECENT + 2 * KEPT_LONGER);
    }
}
