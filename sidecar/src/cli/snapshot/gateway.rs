//! Finds the parts of a running gateway through its debug listener.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context as _, anyhow};
use futures::{StreamExt as _, future::OptionFuture, stream};
use http::{HeaderValue, Uri};
use serde::{Deserialize, de::DeserializeOwned};

use super::grab::{Component, Grabber, shown};
use crate::{
    base::client::Client,
    sources::scrape::{self, Location},
};

const SERVERS_AT_ONCE: usize = 128;

/// What is used of `/debug/config`. It names the sidecar's token file too, but no response should choose which of the
/// user's files is sent where.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Settings {
    metrics_listen: SocketAddr,
    envoy_admin: Option<SocketAddr>,
    scrape: Location,
}

#[derive(Deserialize)]
struct Pool {
    endpoints: Vec<Endpoint>,
}

#[derive(Deserialize)]
struct Endpoint {
    name: String,
    address: Option<SocketAddr>,
}

pub async fn grab(grabber: &Grabber, client: &Client, debug: &Uri, token: Option<HeaderValue>) -> Vec<Component> {
    let found = async {
        tokio::try_join!(ask(grabber, client, debug, "/debug/config"), ask(grabber, client, debug, "/debug/endpoints"))
    };
    let found = grabber.in_time(found).await;
    let (settings, pool): (Settings, Pool) = match found {
        Ok(found) => found,
        Err(error) => {
            let error = error.context(format!("found no gateway at {} (--debug-url)", shown(debug)));
            return vec![Component::missing("sidecar", &error)];
        }
    };
    if settings.envoy_admin.is_none() {
        tracing::warn!("the sidecar knows no Envoy: add --target envoy=http://HOST:PORT/stats/prometheus");
    }
    let listener = async |name: &str, address, path| match reach(address, debug, path) {
        Ok(url) => grabber.url(name.into(), client, &url, None).await,
        Err(error) => Component::missing(name, &error),
    };
    let (sidecar, envoy, servers) = tokio::join!(
        listener("sidecar", settings.metrics_listen, "/metrics"),
        OptionFuture::from(settings.envoy_admin.map(|address| listener("envoy", address, "/stats/prometheus"))),
        servers(grabber, &settings.scrape, &pool.endpoints, token),
    );
    let servers = servers.unwrap_or_else(|error| vec![Component::missing("model-server", &error)]);
    servers.into_iter().chain([sidecar]).chain(envoy).collect()
}

async fn ask<T: DeserializeOwned>(grabber: &Grabber, client: &Client, debug: &Uri, path: &str) -> anyhow::Result<T> {
    let url = format!("{}{path}", shown(debug).trim_end_matches('/')).parse()?;
    serde_json::from_slice(&grabber.fetch(client, &url, None).await?).with_context(|| format!("{path} is not usher's"))
}

async fn servers(
    grabber: &Grabber,
    location: &Location,
    endpoints: &[Endpoint],
    token: Option<HeaderValue>,
) -> anyhow::Result<Vec<Component>> {
    let client = location.client()?;
    let mut grabs = Vec::new();
    for (name, address) in endpoints.iter().filter_map(|endpoint| Some((&endpoint.name, endpoint.address?))) {
        // A pod may serve on several ports, and a host name have several addresses.
        let is_shared = endpoints.iter().filter(|other| other.name == *name).count() > 1;
        let name = if is_shared { format!("model-server/{name}@{address}") } else { format!("model-server/{name}") };
        let client = &client;
        let url = location.metrics_url(address)?;
        let token = token.clone();
        grabs.push(async move {
            let page =
                async { grabber.fetch(client, &url, token).await.map_err(|error| anyhow!(scrape::explain(error))) };
            grabber.page(name, shown(&url), page).await
        });
    }
    Ok(stream::iter(grabs).buffer_unordered(SERVERS_AT_ONCE).collect().await)
}

/// The gateway's "every interface" is the debug listener's host, and its loopback is not ours unless we are beside it.
fn reach(listener: SocketAddr, debug: &Uri, path: &str) -> anyhow::Result<Uri> {
    let ip = listener.ip();
    let host = debug.host().unwrap_or_default();
    let is_beside =
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let url = if ip.is_unspecified() || (ip.is_loopback() && !is_beside) {
        format!("http://{host}:{}{path}", listener.port())
    } else {
        format!("http://{listener}{path}")
    };
    Ok(url.parse()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_is_reached_from_where_the_debug_listener_was() {
        for (listener, debug, expected) in [
            ("0.0.0.0:9090", "http://gateway:9091", "http://gateway:9090/"),
            ("[::]:9090", "http://[::1]:9091", "http://[::1]:9090/"),
            ("127.0.0.1:9901", "http://10.0.0.7:9091", "http://10.0.0.7:9901/"),
            ("127.0.0.2:9901", "http://localhost:9091", "http://127.0.0.2:9901/"),
            ("10.0.0.8:9090", "http://10.0.0.7:9091", "http://10.0.0.8:9090/"),
        ] {
            assert_eq!(reach(listener.parse().unwrap(), &Uri::from_static(debug), "/").unwrap(), expected);
        }
    }
}
