//! The usage that is in memory: this sidecar's own, and all that has yet to be saved or shared.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::civil::Date;
use parking_lot::Mutex;
use usher_scheduler::Charge;

use super::row::{Key, Rows, Tally, today};
use crate::scheduler::Observer;

/// Some servers take any name for their model. Past so many in a day, a tenant's further ones are counted as `other`.
const MAX_MODELS: usize = 256;

#[derive(Debug)]
pub struct Book {
    pub sidecar: u64,
    own: Mutex<Own>,
    pub(super) unsaved: Mutex<Rows>,
    /// `None` without a store.
    pub(super) unshared: Option<Mutex<Rows>>,
}

#[derive(Debug, Default)]
struct Own {
    /// Today's rows, and yesterday's.
    rows: HashMap<Key, Tally>,
    /// How many of them each tenant has.
    models: HashMap<(Date, Arc<str>), usize>,
    changed: HashSet<Key>,
    /// The rows that had changed at the last turn, as they were then.
    ripening: Rows,
    day: Date,
}

impl Book {
    pub fn new(is_shared: bool) -> Arc<Self> {
        let unshared = is_shared.then(Mutex::default);
        Arc::new(Self { sidecar: fastrand::u64(..), own: Mutex::default(), unsaved: Mutex::default(), unshared })
    }

    /// Passes on what had changed by the turn before this one.
    ///
    /// A filter repeats a request's last report until it is answered. If the request were saved before that answer had left,
    /// and the sidecar then died, the next one would count it again.
    pub(super) fn turn(&self) {
        let ripe = {
            let Own { rows, models, changed, ripening, day } = &mut *self.own.lock();
            let fresh =
                changed.drain().filter_map(|key| Some((*rows.get(&key)?, key))).map(|(tally, key)| (key, tally));
            let ripe = std::mem::replace(ripening, Rows(fresh.collect()));
            let last = std::mem::replace(day, today());
            if last != *day {
                rows.retain(|key, _| key.day >= last);
                models.retain(|(own, _), _| *own >= last);
            }
            ripe
        };
        self.unshared.iter().for_each(|unshared| unshared.lock().merge(ripe.0.clone()));
        self.unsaved.lock().merge(ripe.0);
    }

    /// Every row that the database may not have yet.
    pub(super) fn recent(&self) -> Rows {
        let own = self.own.lock().rows.clone();
        let mut rows = self.unsaved.lock().clone();
        rows.merge(own);
        rows
    }
}

impl Observer for Book {
    fn charged(&self, Charge { tenant, model, counts, has_overflowed, .. }: &Charge) {
        let [tenant, model] = [tenant, model].map(|name| name.clone().unwrap_or_default());
        let mut key = Key { day: today(), tenant, model, has_overflowed: *has_overflowed, sidecar: self.sidecar };
        let Own { rows, models, changed, .. } = &mut *self.own.lock();
        if !rows.contains_key(&key) {
            match models.entry((key.day, key.tenant.clone())).or_default() {
                MAX_MODELS.. => key.model = "other".into(),
                count => *count += 1,
            }
        }
        let [input_tokens, cached_tokens, output_tokens] = counts.by_kind().map(|(_, count)| count.tokens.into());
        *rows.entry(key.clone()).or_default() += Tally { requests: 1, input_tokens, cached_tokens, output_tokens };
        changed.insert(key);
    }
}
