//! Scrapes the exporters of one source, each in a task of its own, so that none waits for another.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use http::Uri;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore, watch},
    task::AbortHandle,
};

use super::{
    Source,
    config::Rule,
    readings::{self, Reading},
    slices::{self, Place},
};
use crate::{
    base::{
        client::Client,
        fault::Fault,
        kubernetes::{Objects, Watch},
        outages::Outages,
    },
    sources::{discovery::Member, scrape::jittered},
};

const PAGE_MIB: usize = 8;
const AT_ONCE: usize = 32;

pub struct Exporters {
    pub slices: watch::Receiver<Objects<Vec<Place>>>,
    shared: Arc<Shared>,
    running: HashMap<Uri, Exporter>,
    /// A wrong selector or label would otherwise show only as values that stay unknown.
    barren: Fault,
}

struct Shared {
    source: Source,
    client: Client,
    turns: Semaphore,
    outages: Mutex<Outages<Uri>>,
    changed: Arc<Notify>,
}

struct Exporter {
    node: String,
    /// `None` until the first scrape has ended, and while it fails.
    readings: watch::Receiver<Option<Vec<Reading>>>,
    task: AbortHandle,
}

impl Exporters {
    /// `changed` is notified when an exporter's readings change.
    pub fn watch(source: Source, kube: kube::Client, changed: Arc<Notify>) -> Self {
        let subject = format!("EndpointSlices with {} in namespace {}", source.endpoint_selector, source.namespace);
        let api = kube::Api::<EndpointSlice>::namespaced(kube, &source.namespace);
        let projected = source.clone();
        let watch = Watch::new(api, &subject).labels(&source.endpoint_selector);
        let shared = Shared {
            source,
            client: Client::plain().with_limit_mib(PAGE_MIB),
            turns: Semaphore::new(AT_ONCE),
            outages: Mutex::new(Outages::new("usage scrape", 3, "exporters on more nodes")),
            changed,
        };
        Self {
            slices: watch.start(move |slice| slices::places(slice, &projected)),
            shared: Arc::new(shared),
            running: HashMap::new(),
            barren: Fault::new("finding usage metrics", subject),
        }
    }

    /// Starts and stops tasks, so that exactly the ready exporters on these members' nodes are scraped.
    pub fn follow(&mut self, members: &[Member]) {
        let nodes: HashSet<_> = members.iter().filter_map(|member| member.node.as_deref()).collect();
        let slices = self.slices.borrow_and_update();
        let wanted = slices::on_nodes(slices.items.iter().flat_map(|items| items.values().flatten()), &nodes);
        for (url, exporter) in self.running.extract_if(|url, exporter| wanted.get(url) != Some(&&*exporter.node)) {
            drop(exporter);
            self.shared.outages.lock().forget(&url);
        }
        for (url, node) in wanted {
            self.running.entry(url.clone()).or_insert_with(|| {
                let (sender, readings) = watch::channel(None);
                let task = tokio::spawn(self.shared.clone().scrape(url.clone(), format!("node {node}"), sender));
                Exporter { node: node.into(), readings, task: task.abort_handle() }
            });
        }
        if slices.items.is_some() && !nodes.is_empty() && self.running.is_empty() {
            self.barren.fail("no ready exporter is on a node of the pool: check the namespace, selector and portName");
        } else if nodes.is_empty() && members.iter().any(|member| member.eligible().is_some()) {
            self.barren.fail("the pool's nodes are not known: use --endpoint-selector or --pool-name");
        }
    }

    /// Each rule, with its value for each of `members`.
    pub fn values(&mut self, members: &[Member]) -> Vec<(&Rule, Vec<Option<f64>>)> {
        let mut by_node = HashMap::<_, Vec<_>>::new();
        for exporter in self.running.values() {
            by_node.entry(&*exporter.node).or_default().push(exporter.readings.borrow());
        }
        let rules = self.shared.source.metrics.iter().enumerate().map(|(place, rule)| {
            let value = |member: &Member| {
                let readings = by_node.get(member.node.as_deref()?)?.iter().flat_map(|page| page.iter().flatten());
                let own = readings.filter(|reading| reading.rule == place && reading.is_about(&member.name));
                readings::aggregate(rule, own.map(|reading| reading.value))
            };
            (rule, members.iter().map(value).collect::<Vec<_>>())
        });
        let rules: Vec<_> = rules.collect();

        if rules.iter().flat_map(|(_, values)| values).any(Option::is_some) {
            self.barren.clear();
        } else if !by_node.is_empty() && by_node.values().flatten().all(|page| page.is_some()) {
            self.barren.fail("no sample names a pod of the pool: check the rules' metric and label names");
        }
        rules
    }
}

impl Shared {
    async fn scrape(self: Arc<Self>, url: Uri, subject: String, readings: watch::Sender<Option<Vec<Reading>>>) {
        let mut failing = false;
        loop {
            // Exporters that hang must not hold every turn.
            let turn = if failing { None } else { self.turns.acquire().await.ok() };
            let page = self.client.fetch(&url, None).await.map(|page| readings::read(&page, &self.source.metrics));
            drop(turn);
            failing = page.is_err();
            {
                let mut outages = self.outages.lock();
                match &page {
                    _ if readings.is_closed() => return,
                    Ok(_) => outages.clear(&url),
                    Err(error) => outages.fail(&url, &subject, format_args!("{url}: {error}")),
                }
            }
            if readings.send_replace(page.ok()) != *readings.borrow() {
                self.changed.notify_one();
            }
            tokio::time::sleep(jittered(self.source.interval)).await;
        }
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.task.abort();
    }
}
