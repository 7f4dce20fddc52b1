//! An API server behind a company's proxy, and credentials from its identity provider.

use std::{
    fs,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt as _, AsyncWriteExt as _, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
};
use usher_harness::{MockPod, control_plane::ControlPlane, free_address, tls::Authority};

use crate::{observed::Observed as _, site::Site};

/// A proxy that leads only to `server`, and the count of its tunnels.
async fn proxy(server: SocketAddr) -> (String, Arc<AtomicUsize>) {
    let (address, tunnels) = (free_address(), Arc::new(AtomicUsize::new(0)));
    let (listener, count) = (TcpListener::bind(address).await.unwrap(), tunnels.clone());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            count.fetch_add(1, Ordering::SeqCst);
            tokio::spawn(async move {
                let (mut client, mut head) = (BufReader::new(socket), String::new());
                while client.read_line(&mut head).await? > 2 {}
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await
            });
        }
    });
    (format!("http://{address}"), tunnels)
}

#[tokio::test]
async fn the_api_server_is_reached_through_a_proxy_unless_it_is_exempt() {
    let plane = &ControlPlane::start().await;
    let site = Site::new(plane, "proxied", 1).await;
    site.add(0).await;
    let (url, tunnels) = proxy(plane.address()).await;
    let by_variable = site.selecting().env("HTTPS_PROXY", &url).env("no_proxy", "");
    by_variable.clone().env("NO_PROXY", "127.0.0.0/8").start().await.routes_to(&site.addresses).await;
    assert_eq!(tunnels.load(Ordering::SeqCst), 0);
    by_variable.env("NO_PROXY", "").start().await.routes_to(&site.addresses).await;
    assert!(tunnels.swap(0, Ordering::SeqCst) > 0);

    let mut config: Value = serde_json::from_slice(&fs::read(&site.kubeconfig).unwrap()).unwrap();
    config["clusters"][0]["cluster"]["proxy-url"] = url.into();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, config.to_string()).unwrap();
    let by_file = site.selecting().env("KUBECONFIG", file.path()).env("NO_PROXY", "").env("no_proxy", "");
    by_file.start().await.routes_to(&site.addresses).await;
    assert!(tunnels.load(Ordering::SeqCst) > 0);
}

#[tokio::test]
async fn an_oidc_token_that_has_expired_is_refreshed() {
    let plane = &ControlPlane::start().await;
    let site = Site::new(plane, "oidc", 1).await;
    site.add(0).await;
    site.namespace
        .grant("default", "pods", json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}]))
        .await;
    let (provider, authority) = (MockPod::start(), Authority::named("login"));
    let (login, _server) = authority.issue(&free_address().ip().to_string()).in_front_of(provider.address).await;
    // One answer serves for both the discovery and the refresh. A service account's token is a JWT that the server takes.
    let answer = json!({"token_endpoint": format!("https://{login}/token"), "id_token": plane.token_of("oidc", "default").await});
    provider.state().reply = Some(answer.to_string());

    let mut config: Value = serde_json::from_slice(&fs::read(&site.kubeconfig).unwrap()).unwrap();
    // The middle of the token is {"exp":1}.
    let oidc = json!({
        "id-token": "e30.eyJleHAiOjF9.e30",
        "refresh-token": "again",
        "idp-issuer-url": format!("https://{login}"),
        "client-id": "usher",
        "client-secret": "secret",
    });
    config["users"][0]["user"] = json!({"auth-provider": {"name": "oidc", "config": oidc}});
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, config.to_string()).unwrap();
    let gateway = site.selecting().env("KUBECONFIG", file.path()).env("SSL_CERT_FILE", authority.file.path());
    gateway.start().await.routes_to(&site.addresses).await;
}
