//! The Kubernetes components, reached with the user's own kubeconfig.

use anyhow::{Context as _, anyhow, bail, ensure};
use bytes::Bytes;
use futures::{StreamExt as _, future::join_all, stream};
use http::{Request, Uri, header};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, api::ListParams, client::Body};
use rustls::pki_types::{CertificateDer, pem::PemObject as _};

use super::grab::{Component, Grabber, PAGE_MIB, shown};
use crate::base::{
    client::{self, Trust},
    kubernetes::{self, Problem},
    text,
};

const KUBELETS_AT_ONCE: usize = 64;
/// A kubelet's whole page, times every node, would swamp the file. These follow a pod from the kubelet's queue to its
/// start.
const KUBELET_FAMILIES: &[&str] = &[
    "kubelet_cgroup_manager_duration_seconds",
    "kubelet_pod_start_duration_seconds",
    "kubelet_pod_start_sli_duration_seconds",
    "kubelet_pod_start_total_duration_seconds",
    "kubelet_pod_status_sync_duration_seconds",
    "kubelet_pod_worker_duration_seconds",
    "kubelet_pod_worker_start_duration_seconds",
    "kubelet_runtime_operations_duration_seconds",
    "kubelet_runtime_operations_errors_total",
];

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Kubernetes")]
pub struct Args {
    /// Take these components of the kubeconfig's cluster; with no list, all but the kubelets
    #[arg(long, value_name = "COMPONENT,...", value_delimiter = ',', num_args = 0..=1)]
    #[arg(default_missing_value = "api-server,scheduler,controller-manager")]
    kubernetes: Vec<Kind>,

    /// Take the scheduler from here, with the kubeconfig's credentials, and not through the API server's proxy
    #[arg(long, value_name = "URL", value_parser = https)]
    scheduler_url: Option<Uri>,

    /// The same for the controller manager
    #[arg(long, value_name = "URL", value_parser = https)]
    controller_manager_url: Option<Uri>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    #[value(alias = "apiserver")]
    ApiServer,
    Scheduler,
    ControllerManager,
    #[value(alias = "kubelet")]
    Kubelets,
}

impl Kind {
    /// The name of the component's program, which is also its name in a snapshot.
    pub fn name(self) -> &'static str {
        match self {
            Self::ApiServer => "kube-apiserver",
            Self::Scheduler => "kube-scheduler",
            Self::ControllerManager => "kube-controller-manager",
            Self::Kubelets => "kubelet",
        }
    }
}

impl Args {
    pub fn is_empty(&self) -> bool {
        self.wanted().next().is_none()
    }

    fn wanted(&self) -> impl Iterator<Item = (Kind, Option<&Uri>)> {
        let kinds = [
            (Kind::ApiServer, None),
            (Kind::Scheduler, self.scheduler_url.as_ref()),
            (Kind::ControllerManager, self.controller_manager_url.as_ref()),
            (Kind::Kubelets, None),
        ];
        kinds.into_iter().filter(|(kind, url)| url.is_some() || self.kubernetes.contains(kind))
    }
}

pub async fn grab(grabber: &Grabber, args: &Args, trust: &Trust) -> Vec<Component> {
    let grabs = args.wanted().map(async |(kind, url)| {
        let components = match url {
            Some(url) => direct(grabber, kind, url, trust).await,
            None => through_api_server(grabber, kind).await,
        };
        components.unwrap_or_else(|error| vec![Component::missing(kind.name(), &error)])
    });
    join_all(grabs).await.into_iter().flatten().collect()
}

async fn through_api_server(grabber: &Grabber, kind: Kind) -> anyhow::Result<Vec<Component>> {
    let kube = grabber.in_time(kubernetes::client()).await?;
    match kind {
        Kind::ApiServer => Ok(vec![grabber.page(kind.name().into(), "/metrics".into(), get(&kube, "/metrics")).await]),
        Kind::Scheduler => pods(grabber, &kube, kind, 10259, "--scheduler-url").await,
        Kind::ControllerManager => pods(grabber, &kube, kind, 10257, "--controller-manager-url").await,
        Kind::Kubelets => kubelets(&grabber.keeping(KUBELET_FAMILIES), &kube).await,
    }
}

/// Static pods are named for their program and their node.
async fn pods(
    grabber: &Grabber,
    kube: &kube::Client,
    kind: Kind,
    port: u16,
    flag: &str,
) -> anyhow::Result<Vec<Component>> {
    let pods = grabber.in_time(names(Api::<Pod>::namespaced(kube.clone(), "kube-system"))).await?;
    let grabs = pods.iter().filter_map(|pod| Some((pod, pod.strip_prefix(kind.name())?.strip_prefix('-')?)));
    let grabs = grabs.map(async |(pod, node)| {
        let path = format!("/api/v1/namespaces/kube-system/pods/https:{pod}:{port}/proxy/metrics");
        // The proxy passes on no credentials, and cannot reach a component that listens on its node's loopback.
        let page =
            async { get(kube, &path).await.map_err(|error| anyhow!("{error:#}; forward its port, and give {flag}")) };
        grabber.page(format!("{}/{node}", kind.name()), path.clone(), page).await
    });
    let components = join_all(grabs).await;
    ensure!(
        !components.is_empty(),
        "kube-system has no such pod, as in a managed cluster: if it can be reached, give {flag}"
    );
    Ok(components)
}

async fn kubelets(grabber: &Grabber, kube: &kube::Client) -> anyhow::Result<Vec<Component>> {
    let nodes = grabber.in_time(names(Api::<Node>::all(kube.clone()))).await?;
    let grabs = stream::iter(nodes).map(async |node| {
        let path = format!("/api/v1/nodes/{node}/proxy/metrics");
        grabber.page(format!("{}/{node}", Kind::Kubelets.name()), path.clone(), get(kube, &path)).await
    });
    Ok(grabs.buffer_unordered(KUBELETS_AT_ONCE).collect().await)
}

async fn direct(grabber: &Grabber, kind: Kind, url: &Uri, trust: &Trust) -> anyhow::Result<Vec<Component>> {
    let mut config =
        kube::Config::infer().await.map_err(|error| anyhow!("found no Kubernetes credentials ({error})"))?;
    config.cluster_url = format!("https://{}", url.authority().context("the URL has no host")?).parse()?;
    config.tls_server_name = None;
    config.proxy_url = None;
    config.default_retry = false;
    config.accept_invalid_certs = trust.skip_verify;
    if let Some(path) = &trust.ca_file {
        let pem = text::read(path)?;
        config.root_cert =
            Some(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().map(|der| der.to_vec()).collect());
    }
    let kube = kube::Client::try_from(config).context("cannot use the Kubernetes credentials")?;
    let path = if url.path() == "/" { "/metrics" } else { url.path() };
    Ok(vec![grabber.page(kind.name().into(), shown(url), get(&kube, path)).await])
}

async fn names<K>(api: Api<K>) -> anyhow::Result<Vec<String>>
where
    K: kube::Resource + Clone + std::fmt::Debug + serde::de::DeserializeOwned,
{
    let list = api.list_metadata(&ListParams::default()).await.map_err(Problem::from)?;
    Ok(list.items.into_iter().filter_map(|object| object.metadata.name).collect())
}

async fn get(kube: &kube::Client, path: &str) -> anyhow::Result<Bytes> {
    let request = Request::get(path).header(header::ACCEPT, "text/plain;version=0.0.4,*/*;q=0.1").body(Body::empty())?;
    let (head, body) = kube.send(request).await.map_err(client::Error::transport)?.into_parts();
    let body = client::read(body, PAGE_MIB << 20).await?;
    if !head.status.is_success() {
        let refusal = client::Error::Status(head.status);
        match serde_json::from_slice::<kube::core::Status>(&body) {
            Ok(status) if !status.message.is_empty() => bail!("{refusal}: {}", status.message),
            _ => bail!(refusal),
        }
    }
    Ok(body)
}

fn https(text: &str) -> anyhow::Result<Uri> {
    let url = super::url::parse(text)?;
    ensure!(url.scheme_str() == Some("https"), "the kubeconfig's credentials are sent there, so it must be https://");
    Ok(url)
}
