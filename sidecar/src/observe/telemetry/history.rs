//! The last requests. A slow or failed one moves on to a ring of its own kind, which ordinary traffic does not turn.

use std::{cmp::Reverse, collections::VecDeque, sync::Arc};

use foldhash::HashSet;
use usher_picker::RequestId;

use super::record::{Record, clip};
use crate::scheduler::{Finish, RequestState};

const RECENT: usize = 512;
const KEPT_LONGER: usize = 256;

#[derive(Debug, Default)]
pub struct History {
    recent: VecDeque<Arc<Record>>,
    slow: VecDeque<Arc<Record>>,
    failed: VecDeque<Arc<Record>>,
}

#[derive(Clone, Debug)]
pub struct Search {
    pub request_id: Option<String>,
    pub only_open: bool,
    pub only_slow: bool,
    pub only_failed: bool,
    pub limit: usize,
}

impl Default for Search {
    fn default() -> Self {
        Self { request_id: None, only_open: false, only_slow: false, only_failed: false, limit: 100 }
    }
}

impl Search {
    /// The newest come first. A request that is both `open` and `ended` has ended.
    pub(super) fn run(
        &self,
        mut open: Vec<(RequestId, Arc<RequestState>)>,
        ended: Vec<Arc<Record>>,
    ) -> Vec<Arc<Record>> {
        let ended_ids: HashSet<_> = ended.iter().map(|record| record.id).collect();
        open.retain(|(id, tracked)| self.names(&tracked.request_id) && !ended_ids.contains(id));
        open.sort_unstable_by_key(|(_, tracked)| Reverse(tracked.arrived));
        let open = open.iter().map(|(id, tracked)| Record::new(*id, tracked, None));

        let mut found: Vec<_> = ended.into_iter().filter(|record| self.finds(record)).collect();
        found.extend(open.filter(|record| self.finds(record)).take(self.limit).map(Arc::new));
        found.sort_by_key(|record| Reverse(record.arrived));
        found.truncate(self.limit);
        found
    }

    fn names(&self, request_id: &str) -> bool {
        self.request_id.as_deref().is_none_or(|wanted| clip(wanted) == clip(request_id))
    }

    fn finds(&self, record: &Record) -> bool {
        self.names(&record.request_id)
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
        let search = Search { request_id: request_id.map(String::from), limit: usize::MAX, ..Search::default() };
        search.run(Vec::new(), history.records()).len()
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
