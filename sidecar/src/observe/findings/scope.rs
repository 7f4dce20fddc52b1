//! One base model with its pods, its queue and its recent requests. Each is diagnosed by itself.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use foldhash::HashMap;

use super::finding::{Culprits, names};
use crate::observe::telemetry::{Ending, Endpoint, Fate, Outcomes, Pool, Queue, State, Times, base_of, by_tenant};

/// Fewer requests than this show nothing.
const FEWEST: usize = 3;
/// The shares of a model's or a tenant's requests that matter if they are lost, and if they are late.
const LOST_SHARE: f64 = 0.01;
const LATE_SHARE: f64 = 0.1;

#[derive(Debug, Default)]
pub struct Scope<'a> {
    /// `None` for the pods and the requests whose model is not known.
    pub model: Option<&'a Arc<str>>,
    /// All of the model's names.
    pub names: Vec<&'a Arc<str>>,
    /// Such as " for llama", where the pool has several models.
    pub suffix: String,
    pub is_whole_pool: bool,
    pub pods: Vec<&'a Endpoint>,
    pub queue: Queue,
    pub needed_pods: f64,
    pub endings: Vec<&'a Ending>,
    /// The time that the `endings` span.
    pub seconds: f64,
    pub by_endpoint: HashMap<SocketAddr, Vec<&'a Ending>>,
    tenants: HashMap<Arc<str>, Vec<&'a Ending>>,
}

impl<'a> Scope<'a> {
    pub fn all(pool: &'a Pool, endings: &[&'a Ending], seconds: f64) -> Vec<Self> {
        let pods = pool.endpoints.iter();
        let first_names = pods.flat_map(|pod| pod.base_models.iter().map(|name| (name, &pod.base_models[0])));
        let first_names: HashMap<_, _> = first_names.collect();
        let first_name = |name| first_names.get(name).copied().unwrap_or(name);
        let mut scopes = BTreeMap::<_, Self>::new();
        for model in &pool.models {
            let Self { names, queue, .. } = scopes.entry(Some(first_name(&model.name))).or_default();
            names.push(&model.name);
            queue.requests += model.queue.requests;
            queue.longest_wait_ms = queue.longest_wait_ms.max(model.queue.longest_wait_ms);
        }
        let is_alone = scopes.len() <= 1;
        let rest = scopes.keys().next().copied().filter(|_| is_alone).flatten();
        if is_alone {
            scopes.entry(rest).or_default().queue = pool.queue;
        }
        let key = |name: &str| base_of(&pool.bases, name).map(first_name).or(rest);
        for pod in &pool.endpoints {
            scopes.entry(pod.base_models.first().map(first_name).or(rest)).or_default().pods.push(pod);
        }
        for &ending in endings {
            let scope = scopes.entry(key(ending.model.as_deref().unwrap_or_default())).or_default();
            scope.endings.push(ending);
            ending.endpoint.into_iter().for_each(|address| scope.by_endpoint.entry(address).or_default().push(ending));
        }
        for (name, pods) in &pool.needed {
            scopes.entry(key(name)).and_modify(|scope| scope.needed_pods += pods);
        }
        let finish = |(model, scope): (Option<&'a Arc<str>>, Self)| {
            let suffix = model.filter(|_| !is_alone).map(|model| format!(" for {model}")).unwrap_or_default();
            Self { model, suffix, is_whole_pool: is_alone, seconds, tenants: by_tenant(&scope.endings), ..scope }
        };
        scopes.into_iter().map(finish).collect()
    }

    pub fn serving(&self) -> impl Iterator<Item = &'a Endpoint> {
        self.pods.iter().copied().filter(|pod| pod.state == State::Ready)
    }

    /// How many of its endpoints are ready for clients' requests.
    pub fn decoders(&self) -> usize {
        self.serving().filter(|pod| pod.role.decodes()).count()
    }

    /// The ready pods for which there is a reason.
    pub fn culprits(&self, reason: impl Fn(&Endpoint) -> Option<String>) -> Culprits {
        self.serving().filter_map(|pod| Some((pod.name.clone(), reason(pod)?))).collect()
    }

    pub fn tenants(&self) -> impl Iterator<Item = (&Arc<str>, &Vec<&'a Ending>)> {
        self.tenants.iter()
    }

    pub fn requests_of(&self, tenant: &str) -> usize {
        self.tenants.get(tenant).map_or(0, Vec::len)
    }

    pub fn count(&self, is_it: impl Fn(Fate) -> bool) -> usize {
        count(&self.endings, is_it)
    }

    /// Whether the model, or any of its tenants, loses more than a few requests so. The picker soon avoids a pod that
    /// does that, so there a single one counts if it has had few since.
    pub fn loses(&self, is_it: impl Fn(Fate) -> bool) -> bool {
        let is_shunned = |own: &Vec<&Ending>| own.iter().rev().take(FEWEST).any(|it| is_it(it.fate));
        let has_lost_one =
            |own: &Vec<&Ending>| is_shunned(own) && own.len() * self.by_endpoint.len() < self.endings.len();
        self.has_share(LOST_SHARE, &is_it) || self.by_endpoint.values().any(has_lost_one)
    }

    pub fn is_late(&self) -> bool {
        self.has_share(LATE_SHARE, is_late)
    }

    fn has_share(&self, share: f64, is_it: impl Fn(Fate) -> bool) -> bool {
        self.tenants.values().chain([&self.endings]).any(|endings| has_share(endings, share, &is_it))
    }

    /// The sum over the requests that were served.
    pub fn times(&self) -> Times {
        self.endings.iter().filter_map(|ending| ending.times).sum()
    }

    /// What its clients get, in a sentence, if that is bad.
    pub fn harm(&self) -> Option<String> {
        (self.loses(is_lost) || self.is_late()).then(|| {
            let Outcomes { requests, failed, refused, late, .. } = Outcomes::of(&self.endings);
            let parts = [(failed, "failed"), (refused, "were refused"), (late, "were late")];
            let parts = parts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"));
            let parts = names(parts).unwrap_or_default();
            let is_hit = |endings| has_share(endings, LOST_SHARE, is_lost) || has_share(endings, LATE_SHARE, is_late);
            let mut hit: Vec<_> =
                self.tenants().filter(|(name, endings)| !name.is_empty() && is_hit(endings)).collect();
            hit.sort_by_cached_key(|&(name, endings)| {
                (std::cmp::Reverse(count(endings, |it| it != Fate::OnTime)), name)
            });
            let tenants = names(hit.iter().map(|(name, _)| name)).map(|names| format!(", which hit {names}"));
            format!("Of the last {requests} requests{}, {parts}{}.", self.suffix, tenants.unwrap_or_default())
        })
    }
}

pub fn is_lost(fate: Fate) -> bool {
    matches!(fate, Fate::Failed | Fate::GaveUp | Fate::Refused(_) | Fate::Throttled)
}

pub fn is_late(fate: Fate) -> bool {
    matches!(fate, Fate::Delayed | Fate::TooSlow)
}

pub fn count(endings: &[&Ending], is_it: impl Fn(Fate) -> bool) -> usize {
    endings.iter().filter(|ending| is_it(ending.fate)).count()
}

/// Whether more than a few of the `endings`, and at least this `share`, are of one kind.
pub fn has_share(endings: &[&Ending], share: f64, is_it: impl Fn(Fate) -> bool) -> bool {
    let count = count(endings, is_it);
    count >= FEWEST && count as f64 >= share * endings.len() as f64
}
