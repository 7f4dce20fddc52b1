//! Keeps a copy of a set of objects up to date.
//!
//! This is its own loop rather than kube's `watcher`, whose stream says nothing when a quiet watch stalls or resumes,
//! so that its reader cannot tell a healthy pool from a stale one.

use std::{collections::BTreeMap, fmt::Debug, pin::pin, time::Duration};

use futures::TryStreamExt as _;
use kube::{
    Api, Resource, ResourceExt as _,
    api::{ListParams, WatchEvent, WatchParams},
};
use serde::de::DeserializeOwned;
use tokio::{sync::watch, time::Instant};

use super::problem::{Problem, within};
use crate::base::fault::Fault;

/// Only one page of whole objects is in memory at a time.
const PAGE: u32 = 200;
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// The server is asked to end each watch after this long. That is its sign of life when nothing changes.
const WATCH_SECONDS: u32 = 15;
const SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 5);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// How often to look for an optional kind of resource that is not installed.
const OPTIONAL_PAUSE: Duration = Duration::from_secs(15);

/// The last known objects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Objects<T> {
    /// By `namespace/name`. `None` until the first complete list; empty if the kind is not installed.
    pub items: Option<BTreeMap<String, T>>,
    /// Why `items` is absent or stale. It has been logged already.
    pub problem: Option<Problem>,
}

/// What to watch. For a custom resource, `K` is `DynamicObject`.
#[derive(Debug)]
pub struct Watch<K> {
    api: Api<K>,
    subject: String,
    labels: Option<String>,
    fields: Option<String>,
    optional: bool,
}

impl<K> Watch<K>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    /// `subject` names the objects in the log, as in "pods in namespace llm".
    pub fn new(api: Api<K>, subject: impl Into<String>) -> Self {
        Self { api, subject: subject.into(), labels: None, fields: None, optional: false }
    }

    pub fn labels(self, selector: &str) -> Self {
        Self { labels: Some(selector.into()), ..self }
    }

    /// Watches one object, which a Role can allow by `resourceNames`.
    pub fn named(self, name: &str) -> Self {
        Self { fields: Some(format!("metadata.name={name}")), ..self }
    }

    /// A kind that is not installed is then an empty set, and no problem.
    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// Watches until every receiver is dropped. Only what `project` returns is kept, and only a change of that, or of
    /// the problem, wakes the receivers.
    pub fn start<T, P>(self, project: P) -> watch::Receiver<Objects<T>>
    where
        T: PartialEq + Send + Sync + 'static,
        P: Fn(K) -> Option<T> + Send + Sync + 'static,
    {
        let (objects, receiver) = watch::channel(Objects { items: None, problem: None });
        let fault = Fault::new("Kubernetes watch", &self.subject);
        let mirror = Mirror { watch: self, project, objects: objects.clone(), fault, version: None };
        tokio::spawn(async move {
            tokio::select! {
                () = mirror.run() => {}
                () = objects.closed() => {}
            }
        });
        receiver
    }
}

struct Mirror<K, T, P> {
    watch: Watch<K>,
    project: P,
    objects: watch::Sender<Objects<T>>,
    fault: Fault,
    /// Where the next watch resumes. Without it, a list comes first.
    version: Option<String>,
}

impl<K, T, P> Mirror<K, T, P>
where
    K: Resource + Clone + Debug + DeserializeOwned,
    T: PartialEq,
    P: Fn(K) -> Option<T>,
{
    async fn run(mut self) {
        let mut pause = FIRST_PAUSE;
        loop {
            let started = Instant::now();
            match self.follow().await {
                Ok(()) => {}
                Err(Problem::Expired) => {
                    tracing::trace!(subject = self.watch.subject, "the watch has expired: listing again");
                    self.version = None;
                }
                Err(Problem::NotInstalled) if self.version.take().is_some() => {}
                // A kind's objects are deleted before the kind is, so this 404 is likelier to be a proxy's.
                Err(Problem::NotInstalled) if self.has_items() => {
                    self.report(Some(Problem::Refused { code: 404, message: "not found".into() }));
                }
                Err(Problem::NotInstalled) => {
                    self.replace(BTreeMap::new(), (!self.watch.optional).then_some(Problem::NotInstalled));
                    if self.watch.optional {
                        pause = OPTIONAL_PAUSE;
                    }
                }
                Err(problem) => {
                    // The server may be refusing the resource version, as after a restore of etcd. An overloaded server
                    // is spared a new list.
                    self.version.take_if(|_| matches!(problem, Problem::Refused { code, .. } if code != 429));
                    self.report(Some(problem));
                }
            }
            // Whatever ends an attempt early, even a proxy that closes watches politely, slows the next one.
            if started.elapsed() > LONGEST_PAUSE {
                pause = FIRST_PAUSE;
            } else {
                tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }

    /// Lists if need be, then applies changes until the server ends the watch.
    async fn follow(&mut self) -> Result<(), Problem> {
        let version = match self.version.clone() {
            Some(version) => version,
            None => self.list().await?,
        };
        let params = WatchParams {
            label_selector: self.watch.labels.clone(),
            field_selector: self.watch.fields.clone(),
            timeout: Some(WATCH_SECONDS),
            ..WatchParams::default()
        };
        let api = self.watch.api.clone();
        let mut events = pin!(within(SILENCE, api.watch(&params, &version)).await?);
        self.report(None);
        while let Some(event) = within(SILENCE, events.try_next()).await? {
            match event {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                    self.version = object.resource_version();
                    self.update(key(&object), (self.project)(object));
                }
                WatchEvent::Deleted(object) => {
                    self.version = object.resource_version();
                    self.update(key(&object), None);
                }
                WatchEvent::Bookmark(bookmark) => self.version = Some(bookmark.metadata.resource_version),
                WatchEvent::Error(status) => {
                    self.version = None;
                    return Err((*status).into());
                }
            }
        }
        Ok(())
    }

    /// Swaps in a whole new list, so that nobody sees part of one, and returns its version.
    async fn list(&mut self) -> Result<String, Problem> {
        let mut params = ListParams {
            label_selector: self.watch.labels.clone(),
            field_selector: self.watch.fields.clone(),
            limit: Some(PAGE),
            ..ListParams::default()
        };
        let mut items = BTreeMap::new();
        loop {
            let page = within(PAGE_TIMEOUT, self.watch.api.list(&params)).await?;
            items.extend(page.items.into_iter().filter_map(|object| Some((key(&object), (self.project)(object)?))));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                self.objects.send_if_modified(|objects| assign(&mut objects.items, Some(items)));
                return Ok(self.version.insert(page.metadata.resource_version.unwrap_or_default()).clone());
            }
        }
    }

    fn has_items(&self) -> bool {
        self.objects.borrow().items.as_ref().is_some_and(|items| !items.is_empty())
    }

    fn update(&self, key: String, item: Option<T>) {
        self.objects.send_if_modified(|objects| {
            let items = objects.items.get_or_insert_default();
            match item {
                Some(item) if items.get(&key) == Some(&item) => false,
                Some(item) => {
                    items.insert(key, item);
                    true
                }
                None => items.remove(&key).is_some(),
            }
        });
    }

    fn replace(&mut self, items: BTreeMap<String, T>, problem: Option<Problem>) {
        self.log(problem.as_ref());
        self.objects.send_if_modified(|objects| assign(objects, Objects { items: Some(items), problem }));
    }

    fn report(&mut self, problem: Option<Problem>) {
        self.log(problem.as_ref());
        self.objects.send_if_modified(|objects| assign(&mut objects.problem, problem));
    }

    fn log(&mut self, problem: Option<&Problem>) {
        self.fault.observe(problem.map_or(Ok(()), Err));
    }
}

fn key(object: &impl Resource) -> String {
    format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any())
}

/// Stores `value`, and says whether that changed anything.
fn assign<T: PartialEq>(place: &mut T, value: T) -> bool {
    std::mem::replace(place, value) != *place
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use k8s_openapi::api::core::v1::Pod;
    use warp::{Filter as _, Reply as _};

    use super::*;
    use crate::base::listener;

    #[tokio::test]
    async fn a_proxys_404s_do_not_empty_the_list() {
        static HAS_LISTED: AtomicBool = AtomicBool::new(false);
        let proxy = warp::any().map(|| match HAS_LISTED.swap(true, Ordering::Relaxed) {
            false => {
                r#"{"metadata": {"resourceVersion": "1"}, "items": [{"metadata": {"name": "p"}}]}"#.into_response()
            }
            true => warp::reply::with_status("404 page not found", http::StatusCode::NOT_FOUND).into_response(),
        });
        let socket = listener::bind(([127, 0, 0, 1], 0).into(), "proxy").unwrap();
        let config = kube::Config::new(format!("http://{}", socket.local_addr().unwrap()).parse().unwrap());
        tokio::spawn(listener::serve(socket, proxy.boxed()));

        let api = Api::<Pod>::namespaced(config.try_into().unwrap(), "llm");
        let mut pods = Watch::new(api, "pods").start(|_| Some(()));
        let objects = pods.wait_for(|objects| objects.problem.is_some()).await.unwrap();
        assert_eq!(objects.items.as_ref().map(BTreeMap::len), Some(1));
    }
}
