//! The Kubernetes sources: pods by a selector, which an InferencePool may supply.

use std::cmp::Reverse;

use k8s_openapi::api::core::v1 as api;
use kube::{Api, api::DynamicObject};
use tokio::sync::watch;

use super::{
    pod::{Pod, Selection},
    pool::Group,
    publisher::Publisher,
};
use crate::base::kubernetes::{Cluster, Objects, Watch};

pub async fn follow_pods(cluster: Cluster, selection: Selection, mut publisher: Publisher) {
    let mut pods = Pods::watch(&cluster, selection);
    while pods.objects.changed().await.is_ok() {
        pods.publish(&mut publisher, None);
    }
}

pub async fn follow_pool(cluster: Cluster, group: Group, name: String, mut publisher: Publisher) {
    let subject = format!("InferencePool {}/{name}", cluster.namespace);
    let api = Api::<DynamicObject>::namespaced_with(cluster.client.clone(), &cluster.namespace, &group.resource());
    let mut pools = Watch::new(api, &subject).named(&name).start(move |pool| Some(group.selection(&pool.data["spec"])));
    let mut pods = None::<Pods>;
    loop {
        let changed = match &mut pods {
            None => pools.changed().await,
            Some(pods) => tokio::select! {
                changed = pools.changed() => changed,
                changed = pods.objects.changed() => changed,
            },
        };
        if changed.is_err() {
            return;
        }
        let Objects { items, problem } = pools.borrow_and_update().clone();
        let problem = problem.map(|problem| format!("{subject}: {problem}"));
        match items.map(|items| items.into_values().next()) {
            None => publisher.stall(problem),
            Some(Some(Ok(selection))) => {
                // After an edit of the labels, the old pods serve until the new ones are listed.
                pods.take_if(|pods| pods.selection.labels != selection.labels);
                let pods = pods.get_or_insert_with(|| Pods::watch(&cluster, selection.clone()));
                pods.selection = selection;
                pods.publish(&mut publisher, problem);
            }
            Some(unusable) => {
                pods = None;
                let cause = unusable.and_then(Result::err).map(|cause| format!("is not valid: {cause}"));
                let cause = cause.as_deref().unwrap_or("does not exist");
                publisher.publish(Vec::new(), problem, format_args!("{subject} {cause}"));
            }
        }
    }
}

/// A running pod watch.
struct Pods {
    namespace: String,
    selection: Selection,
    objects: watch::Receiver<Objects<Pod>>,
}

impl Pods {
    fn watch(Cluster { client, namespace }: &Cluster, selection: Selection) -> Self {
        let api = Api::<api::Pod>::namespaced(client.clone(), namespace);
        let watch = Watch::new(api, format!("pods in namespace {namespace}")).labels(&selection.labels);
        Self { namespace: namespace.clone(), selection, objects: watch.start(|pod| Some(pod.into())) }
    }

    fn publish(&mut self, publisher: &mut Publisher, pool_problem: Option<String>) {
        let Self { namespace, selection: Selection { labels, ports }, objects } = self;
        let objects = objects.borrow_and_update();
        let problem = objects.problem.as_ref().map(|problem| format!("pods in namespace {namespace}: {problem}"));
        let problem = problem.or(pool_problem);
        let Some(pods) = &objects.items else { return publisher.stall(problem) };
        // If two pods claim an address, the older one's status is the stale one.
        let mut pods: Vec<_> = pods.iter().collect();
        pods.sort_by_key(|(_, pod)| Reverse(pod.created));
        let members = pods.into_iter().flat_map(|(name, pod)| {
            let role = publisher.roles.of(&pod.labels, labels);
            pod.members(name, ports).map(move |member| member.cast(role, &pod.labels))
        });
        let members = members.collect();
        publisher.publish(members, problem, format_args!("no pod in namespace {namespace} matches {labels}"));
    }
}
