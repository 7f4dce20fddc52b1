//! A watch for each kind and API version that the cluster serves.
//!
//! usher asks which are served, since the API server checks rights first: to a Role that lists one API group, a kind
//! that is not installed under the other would look forbidden.

use std::{collections::BTreeMap, time::Duration};

use futures::{FutureExt as _, future};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use tokio::sync::watch::Receiver;

use super::{
    object::{Kind, Labels, Object, Pool},
    rule_set::RuleSet,
};
use crate::base::kubernetes::{Cluster, Objects, Problem, Watch};

/// In order of precedence.
const VERSIONS: [(&str, &str); 3] =
    [("llm-d.ai", "v1"), ("llm-d.ai", "v1alpha2"), ("inference.networking.x-k8s.io", "v1alpha2")];
/// The place in [`VERSIONS`] of the version whose objects can choose pools by their labels.
const WITH_SELECTORS: usize = 0;
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Sources {
    cluster: Cluster,
    pool: Pool,
    /// By place in [`VERSIONS`].
    watches: BTreeMap<(usize, Kind), Receiver<Objects<Object>>>,
    pool_labels: Option<Receiver<Objects<Labels>>>,
}

impl Sources {
    pub fn new(cluster: Cluster, pool: Pool) -> Self {
        Self { cluster, pool, watches: BTreeMap::new(), pool_labels: None }
    }

    /// Starts and stops watches, and says whether the API server answered. The pool's own watch logs if it does not.
    pub async fn survey(&mut self) -> bool {
        let answers = future::join_all(VERSIONS.map(|(group, version)| self.served(group, version))).await;
        for (place, served) in answers.iter().enumerate() {
            let Some(served) = served else { continue };
            self.watches.retain(|(at, kind), _| *at != place || served.contains(kind));
            served.iter().for_each(|&kind| self.watch(place, kind));
        }
        answers.iter().all(Option::is_some)
    }

    /// `None` while a watch has neither its first list nor a reason for that.
    pub fn read(&mut self) -> Option<RuleSet> {
        let labels = self.pool_labels.as_mut().map_or(Some(Vec::new()), items)?;
        let mut objects = Vec::new();
        for (&(_, kind), watch) in &mut self.watches {
            let ours = items(watch)?.into_iter().filter(|object| object.applies(labels.first()));
            objects.extend(ours.map(|object| (kind, object)));
        }
        Some(RuleSet::new(objects))
    }

    pub async fn changed(&mut self) {
        let objects = self.watches.values_mut().map(|watch| change(watch).boxed());
        let labels = self.pool_labels.iter_mut().map(|watch| change(watch).boxed());
        future::select_all(objects.chain(labels).chain([future::pending().boxed()])).await;
    }

    async fn served(&self, group: &str, version: &str) -> Option<Vec<Kind>> {
        let mut kinds = vec![Kind::Objective, Kind::Rewrite];
        let api_version = format!("{group}/{version}");
        let answer = tokio::time::timeout(TIMEOUT, self.cluster.client.list_api_group_resources(&api_version));
        match answer.await.ok()?.map_err(Problem::from) {
            Ok(list) => kinds.retain(|kind| list.resources.iter().any(|resource| resource.kind == kind.name())),
            Err(Problem::NotInstalled) => kinds.clear(),
            // Without the right to list the kinds, only trying to watch each can tell.
            Err(Problem::Forbidden(_)) => {}
            Err(_) => return None,
        }
        Some(kinds)
    }

    fn watch(&mut self, place: usize, kind: Kind) {
        let cluster = &self.cluster;
        let pool = self.pool.clone();
        if place == WITH_SELECTORS && self.pool_labels.is_none() {
            let version = if pool.group == "inference.networking.k8s.io" { "v1" } else { "v1alpha2" };
            let watch = optional(cluster, (pool.group, version), "InferencePool").named(&pool.name);
            self.pool_labels = Some(watch.start(|pool| Some(pool.metadata.labels.unwrap_or_default())));
        }
        self.watches.entry((place, kind)).or_insert_with(|| {
            optional(cluster, VERSIONS[place], kind.name()).start(move |object| Object::read(kind, &object, &pool))
        });
    }
}

fn optional(cluster: &Cluster, (group, version): (&str, &str), kind: &str) -> Watch<DynamicObject> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    let api = Api::namespaced_with(cluster.client.clone(), &cluster.namespace, &resource);
    Watch::new(api, format!("{}.{version}.{group} in namespace {}", resource.plural, cluster.namespace)).optional()
}

fn items<T: Clone>(watch: &mut Receiver<Objects<T>>) -> Option<Vec<T>> {
    let Objects { items, problem } = &*watch.borrow_and_update();
    (items.is_some() || problem.is_some()).then(|| items.iter().flat_map(BTreeMap::values).cloned().collect())
}

async fn change<T>(watch: &mut Receiver<T>) {
    if watch.changed().await.is_err() {
        future::pending().await
    }
}
