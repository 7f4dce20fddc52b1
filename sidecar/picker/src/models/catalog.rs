//! Which servers list which models. A change costs as much as one server's list, however many servers there are.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use foldhash::HashMap;

use super::served::ServedModels;
use crate::base::Moment;

const MAX_DEPARTED: usize = 4096;
/// A model whose last server left this long ago has been retired, unless the config names it.
const RETIRED_AFTER: Duration = Duration::from_hours(1);

#[derive(Debug, Default)]
pub(crate) struct Catalog {
    entries: HashMap<Arc<str>, Entry>,
    /// How many servers there are, how many have said what they serve, and the length of all their lists.
    servers: usize,
    known: usize,
    listings: usize,
    /// The servers that have answered "not found" for some model lately.
    denying: HashMap<SocketAddr, ServedModels>,
    pub absent: Arc<Absent>,
    /// Whether the servers differ in their models, or a new one may have a model that none has.
    pub is_mixed: bool,
    /// False when any server will do for every model.
    pub routes_by_model: bool,
    /// A server has served a name that it does not list, as llama.cpp does.
    pub any_name_will_do: bool,
    /// A server that checks names has served one that nobody listed, so servers load adapters when they are asked for.
    pub loads_on_demand: bool,
}

#[derive(Debug, Default)]
struct Entry {
    /// In order.
    listed_by: Vec<SocketAddr>,
    /// How many lists call the model an adapter.
    as_adapter: usize,
    /// The model that the last of those says it adapts.
    base: Option<Arc<str>>,
}

/// The models that exist although no server lists them. Their requests wait for a pod, or get 503, and not another
/// model's 404.
#[derive(Clone, Debug, Default)]
pub(crate) struct Absent {
    /// The models whose last server has left, each with its base model and the time.
    departed: BTreeMap<Arc<str>, (Arc<str>, Moment)>,
    pub named: Vec<Arc<str>>,
}

impl Absent {
    /// Each name, with its base model. A server may list a named one.
    pub fn models(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<str>)> {
        self.departed().chain(self.named.iter().map(|name| (name, name)))
    }

    pub fn departed(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<str>)> {
        self.departed.iter().map(|(name, (base, _))| (name, base))
    }
}

/// The servers that may get a request for one model, unless they have denied it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Serving<'a> {
    Any,
    Listed {
        by: &'a [SocketAddr],
        /// The servers of its base model, if they may load it.
        of_base: &'a [SocketAddr],
        /// Set if some servers do not say what they serve. It tells whether those must have been asked first.
        silent_once_asked: Option<bool>,
    },
}

impl Serving<'_> {
    pub fn surely_includes(self, address: SocketAddr) -> bool {
        match self {
            Self::Any => true,
            Self::Listed { by, .. } => by.binary_search(&address).is_ok(),
        }
    }
}

impl Catalog {
    pub fn serving(&self, model: Option<&str>) -> Serving<'_> {
        let silent = |once_asked| (self.known < self.servers).then_some(once_asked);
        match model {
            Some(model) if self.routes_by_model && self.serves(model) => {
                let Entry { listed_by, base, .. } = &self.entries[model];
                let base = base.as_ref().filter(|_| self.loads_on_demand).and_then(|base| self.entries.get(base));
                let of_base = base.map_or(&[][..], |base| &base.listed_by);
                Serving::Listed { by: listed_by, of_base, silent_once_asked: silent(self.is_mixed) }
            }
            Some(model) if self.is_absent(model) => {
                Serving::Listed { by: &[], of_base: &[], silent_once_asked: silent(true) }
            }
            _ => Serving::Any,
        }
    }

    /// Whether a server lists the model, and has not denied it.
    pub fn serves(&self, model: &str) -> bool {
        let has_denied = |address| self.denying.get(address).is_some_and(|models| models.denies(model));
        self.entries.get(model).is_some_and(|entry| !entry.listed_by.iter().all(has_denied))
    }

    pub fn exists(&self, model: &str) -> bool {
        self.entries.contains_key(model)
            || self.absent.departed.contains_key(model)
            || self.absent.named.iter().any(|name| **name == *model)
    }

    pub fn is_absent(&self, model: &str) -> bool {
        !self.entries.contains_key(model) && self.exists(model)
    }

    /// A model that no server lists may be an adapter that is about to be loaded.
    pub fn may_be_adapter(&self, model: &str) -> bool {
        self.entries.get(model).is_none_or(|entry| entry.as_adapter > 0) || !self.serves(model)
    }

    /// The name under which servers list what a request asks for, if that is not its `model`. SGLang takes an adapter
    /// as `base:adapter`, or in a field of its own.
    pub fn listed_name(&self, model: Option<&str>, adapter: Option<&Arc<str>>) -> Option<Arc<str>> {
        let unknown = model.filter(|model| !self.exists(model));
        let mut splits = unknown.into_iter().flat_map(|name| name.match_indices(':').map(|(at, _)| name.split_at(at)));
        let in_name = splits.find(|(base, _)| self.exists(base.trim())).map(|(_, rest)| rest[1..].trim().into());
        in_name.or_else(|| adapter.filter(|&adapter| self.entries.contains_key(adapter)).cloned())
    }

    /// The server at `address` had the models `before`, and has those `after`. It is new or gone if one is `None`.
    pub fn update(&mut self, address: SocketAddr, before: Option<&ServedModels>, after: Option<&ServedModels>) {
        if before.zip(after).is_none_or(|(before, after)| !after.has_names_of(before)) {
            before.into_iter().for_each(|models| self.remove(address, models));
            after.into_iter().for_each(|models| self.add(address, models));
        }
        match after.filter(|models| models.denied().len() > 0) {
            Some(models) => self.denying.insert(address, models.clone()),
            None => self.denying.remove(&address),
        };
    }

    /// A server with these `models` and their bases has been taken out. Any server of a base model may be able to load its adapters.
    pub fn note_departure<'a>(&mut self, models: impl Iterator<Item = (&'a Arc<str>, &'a Arc<str>)>, now: Moment) {
        let departed = &mut Arc::make_mut(&mut self.absent).departed;
        let gone = models.filter(|&(name, base)| self.entries.get(name).or(self.entries.get(base)).is_none());
        departed
            .extend(gone.take(MAX_DEPARTED - departed.len()).map(|(name, base)| (name.clone(), (base.clone(), now))));
    }

    /// Forgets the models that have been retired, and returns whether there were any.
    pub fn retire(&mut self, now: Moment) -> bool {
        forget(&mut self.absent, |_, &(_, left)| now >= left + RETIRED_AFTER)
    }

    /// Call this after any change. Returns whether the map from models to servers may have changed.
    pub fn settle(&mut self) -> bool {
        let has_absent = self.absent.models().any(|(name, _)| !self.entries.contains_key(name));
        self.is_mixed = has_absent || self.listings < self.entries.len() * self.known;
        let denies_served = self.denying.values().flat_map(ServedModels::denied).any(|model| self.serves(model));
        std::mem::replace(&mut self.routes_by_model, self.is_mixed || denies_served) || self.routes_by_model
    }

    fn add(&mut self, address: SocketAddr, models: &ServedModels) {
        self.servers += 1;
        self.known += usize::from(models.is_known());
        for (name, base) in models.with_bases() {
            let entry = self.entries.entry(name.clone()).or_default();
            entry.as_adapter += usize::from(name != base);
            entry.base = (name != base).then(|| base.clone());
            if let Err(position) = entry.listed_by.binary_search(&address) {
                entry.listed_by.insert(position, address);
                self.listings += 1;
            }
        }
        // An adapter that its returning server does not list is not waiting for a pod.
        forget(&mut self.absent, |name, (base, _)| self.entries.contains_key(name) || self.entries.contains_key(base));
    }

    fn remove(&mut self, address: SocketAddr, models: &ServedModels) {
        self.servers -= 1;
        self.known -= usize::from(models.is_known());
        for (name, base) in models.with_bases() {
            let Some(entry) = self.entries.get_mut(name) else { continue };
            entry.as_adapter -= usize::from(name != base);
            if let Ok(position) = entry.listed_by.binary_search(&address) {
                entry.listed_by.remove(position);
                self.listings -= 1;
            }
            if entry.listed_by.is_empty() {
                self.entries.remove(name);
            }
        }
    }
}

/// Returns whether any departed model `is_gone`. Only then is the list copied from under its readers.
fn forget(absent: &mut Arc<Absent>, is_gone: impl Fn(&Arc<str>, &(Arc<str>, Moment)) -> bool) -> bool {
    let has_any = absent.departed.iter().any(|(name, departure)| is_gone(name, departure));
    if has_any {
        Arc::make_mut(absent).departed.retain(|name, departure| !is_gone(name, departure));
    }
    has_any
}
