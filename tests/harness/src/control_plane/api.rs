//! The API server's REST interface, in JSON values.

use std::{error::Error, net::SocketAddr, path::Path};

use bytes::Bytes;
use http::{Request, header};
use http_body_util::{BodyExt as _, Full};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject as _},
};
use serde_json::{Value, json};

/// Every method but [`Api::send`] panics unless the server agrees.
#[derive(Clone)]
pub struct Api {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    address: SocketAddr,
    token: String,
}

impl Api {
    pub(super) fn new(address: SocketAddr, ca_file: &Path, token: &str) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(ca_file).unwrap()).unwrap();
        #[allow(deprecated, reason = "it takes ring, the only provider that is compiled in")]
        let tls = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let connector =
            HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_http1().wrap_connector(tcp);
        // A kept connection would be dead after a restart of the server.
        let client = Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector);
        Self { client, address, token: token.into() }
    }

    /// The same credentials, for another component.
    pub fn at(&self, address: SocketAddr) -> Self {
        Self { address, ..self.clone() }
    }

    pub fn token(&self) -> &str {
        &self.token
    }

    /// The status and the body. A body that is not JSON is returned as a string. A `PATCH` is a JSON merge patch.
    pub async fn send(
        &self,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<(u16, Value), Box<dyn Error + Send + Sync>> {
        let request = Request::builder()
            .method(method)
            .uri(format!("https://{}{path}", self.address))
            .header(header::AUTHORIZATION, format!("Bearer {}", self.token))
            .header(
                header::CONTENT_TYPE,
                if method == "PATCH" { "application/merge-patch+json" } else { "application/json" },
            )
            .body(Full::from(body.map(Value::to_string).unwrap_or_default()))?;
        let response = self.client.request(request).await?;
        let status = response.status().as_u16();
        let body = response.into_body().collect().await?.to_bytes();
        Ok((status, serde_json::from_slice(&body).unwrap_or_else(|_| String::from_utf8_lossy(&body).into())))
    }

    pub async fn get(&self, path: &str) -> Value {
        self.succeed("GET", path, None).await
    }

    /// `path` is that of the collection.
    pub async fn create(&self, path: &str, object: Value) -> Value {
        self.succeed("POST", path, Some(&object)).await
    }

    pub async fn patch(&self, path: &str, patch: Value) -> Value {
        self.succeed("PATCH", path, Some(&patch)).await
    }

    pub async fn delete(&self, path: &str) -> Value {
        self.succeed("DELETE", path, None).await
    }

    pub async fn token_of(&self, namespace: &str, account: &str) -> String {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let reply = self.create(&path, json!({"spec": {"expirationSeconds": 86_400}})).await;
        reply["status"]["token"].as_str().unwrap().into()
    }

    async fn succeed(&self, method: &str, path: &str, body: Option<&Value>) -> Value {
        let (status, reply) =
            self.send(method, path, body).await.unwrap_or_else(|error| panic!("{method} {path}: {error:?}"));
        assert!((200..300).contains(&status), "{method} {path}: {status} {reply}");
        reply
    }
}
