//! Under default settings there is no wrong count, no leak, and no harm that one client can do to others.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod clients;
mod counts;
mod memory;
mod models;
mod paths;
mod stored;

use std::{any::Any, net::SocketAddr, rc::Rc};

use serde_json::Value;
use usher_harness::{
    Gateway, MockPod, Reply,
    client::{self, post_to},
    extproc::{Host, Picker},
    get, until,
};

/// The filter, or ext_proc behind an Envoy.
struct Front {
    listen: SocketAddr,
    metrics: SocketAddr,
    debug: SocketAddr,
    _processes: Box<dyn Any>,
}

impl Front {
    /// One of each kind, which trust the tenant's header and have read their pods' lists of models.
    async fn each(endpoints: impl IntoIterator<Item = SocketAddr>, config: &str) -> [Self; 3] {
        let list = Vec::from_iter(endpoints.into_iter().map(|address| address.to_string())).join(",");
        let file = Rc::new(tempfile::NamedTempFile::new().unwrap());
        std::fs::write(file.path(), config).unwrap();
        let flags = ["--trust-headers=tenant", "--endpoints", &list, "--config", file.path().to_str().unwrap()];
        let filter = async {
            let gateway = Gateway::builder().serve(flags).start().await;
            Self {
                listen: gateway.listen,
                metrics: gateway.metrics,
                debug: gateway.debug,
                _processes: Box::new((gateway, file.clone())),
            }
        };
        let ext_proc = async |host: Host| {
            let picker = Picker::start(flags.iter().chain(&["--secure-serving=false"])).await;
            let proxy = host.start(picker.grpc).await;
            Self {
                listen: proxy.listen,
                metrics: picker.metrics,
                debug: picker.debug,
                _processes: Box::new((picker, proxy, file.clone())),
            }
        };
        let fronts = <[Self; 3]>::from(tokio::join!(
            filter,
            ext_proc(Host::default()),
            ext_proc(Host::modes("BUFFERED", "STREAMED"))
        ));
        for front in &fronts {
            let pods = async || get(front.debug, "/debug/endpoints").await.json()["endpoints"].take();
            until("the lists to be read", async || {
                pods().await.as_array().unwrap().iter().all(|pod| pod["models"].is_array())
            })
            .await;
        }
        fronts
    }

    async fn post(&self, tenant: &str, path: &str, body: &Value) -> Reply {
        client::send(self.listen, post_to(path, body, &[("x-usher-tenant", tenant)])).await
    }

    /// A tenant's input and output tokens from one `source`, once so many of its `requests` have ended.
    async fn tokens(&self, tenant: &str, requests: u32, source: &str) -> [u32; 2] {
        tokens(self.metrics, tenant, requests, source).await
    }
}

async fn tokens(metrics: SocketAddr, tenant: &str, requests: u32, source: &str) -> [u32; 2] {
    let tenant = format!("tenant=\"{tenant}\"");
    let ended = async || get(metrics, "/metrics").await.metric_of("usher_tenant_requests_total", &[&tenant]);
    until(&format!("{requests} requests of {tenant} to end"), async || ended().await == f64::from(requests)).await;
    // A page takes the scheduler's lock, under which the last request is counted and then charged.
    get(metrics, "/metrics").await;
    let page = get(metrics, "/metrics").await;
    ["input", "output"].map(|kind| page.metric_of("usher_tenant_tokens_total", &[&tenant, source, kind]) as u32)
}

fn serving(models: &[&str]) -> Vec<MockPod> {
    models.iter().map(|model| MockPod::serving(model)).collect()
}

fn addresses(pods: &[MockPod]) -> Vec<SocketAddr> {
    pods.iter().map(|pod| pod.address).collect()
}

/// The body of the request that got this reply.
fn body_behind(pods: &[MockPod], reply: &Reply) -> Value {
    let request = pods.iter().find(|pod| pod.address == reply.pod()).unwrap().state().requests.pop().unwrap();
    serde_json::from_slice(request.body()).unwrap()
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}
