//! Logs the failures of many servers in a few lines.

use std::{
    collections::HashMap,
    fmt::Display,
    hash::Hash,
    time::{Duration, Instant},
};

use crate::base::fault::Fault;

const WINDOW: Duration = Duration::from_secs(60);

/// The first few servers to fail in a minute each get a line, and another when they recover. The rest share one pair.
#[derive(Debug)]
pub struct Outages<K> {
    what: &'static str,
    failing: HashMap<K, Outage>,
    /// When each of the lines that may name a server was last used.
    turns: Vec<Option<Instant>>,
    rest: Fault,
}

#[derive(Debug)]
struct Outage {
    cause: String,
    own: Option<Fault>,
}

impl<K: Clone + Eq + Hash> Outages<K> {
    /// Names up to `named` servers a minute, and calls the others `rest`.
    pub fn new(what: &'static str, named: usize, rest: &str) -> Self {
        Self { what, failing: HashMap::new(), turns: vec![None; named], rest: Fault::new(what, rest) }
    }

    pub fn cause(&self, server: &K) -> Option<String> {
        self.failing.get(server).map(|outage| outage.cause.clone())
    }

    pub fn fail(&mut self, server: &K, name: &str, cause: impl Display) {
        let outage = self.failing.entry(server.clone()).or_insert_with(|| {
            let turn = self.turns.iter_mut().find(|used| used.is_none_or(|used| used.elapsed() >= WINDOW));
            let own = turn.map(|turn| {
                *turn = Some(Instant::now());
                Fault::new(self.what, name)
            });
            Outage { cause: String::new(), own }
        });
        outage.cause = format!("{cause:#}");
        outage.own.as_mut().unwrap_or(&mut self.rest).fail(&outage.cause);
    }

    pub fn clear(&mut self, server: &K) {
        if let Some(mut fault) = self.forget(server) {
            fault.clear();
        }
    }

    /// For a server that has gone, and so will not recover.
    pub fn forget(&mut self, server: &K) -> Option<Fault> {
        let own = self.failing.remove(server)?.own;
        if self.failing.values().all(|outage| outage.own.is_some()) {
            self.rest.clear();
        }
        own
    }
}
