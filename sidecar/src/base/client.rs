//! A small HTTP client. Every call has a deadline, and every response a size limit.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, ensure};
use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use http_body_util::{BodyExt as _, Full};
use hyper::body::{Body, Incoming};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, SignatureScheme, WantsVerifier,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject as _},
};

/// Shorter than the 5 s after which vLLM closes an idle connection, so that no request races with the close.
const IDLE: Duration = Duration::from_secs(4);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Each connection keeps a buffer of up to this size, and there is a connection to every pod.
const READ_BUFFER: usize = 64 << 10;
/// Asking for the classic format keeps colons in names: for OpenMetrics, some libraries turn them into underscores.
const PROMETHEUS_TEXT: HeaderValue = HeaderValue::from_static("text/plain;version=0.0.4,*/*;q=0.1");

/// Clones share their connections. Redirects are not followed, and proxy settings are not read.
#[derive(Clone, Debug)]
pub struct Client {
    pool: legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    deadline: Duration,
    limit: usize,
}

/// Which HTTPS servers to believe. By default, those that the system's authorities vouch for.
#[derive(Clone, Debug, Default)]
pub struct Trust {
    /// A PEM file of the authorities to use instead.
    pub ca_file: Option<PathBuf>,
    /// The name that the certificate must have, if not the URL's host.
    pub server_name: Option<String>,
    pub skip_verify: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("connection refused")]
    Refused,
    #[error("the server answered {0}")]
    Status(StatusCode),
    #[error("no complete response within {}", humantime::format_duration(*.0))]
    Deadline(Duration),
    #[error("the response is larger than {} MiB", .0 >> 20)]
    TooLarge(usize),
    #[error("{0}")]
    Transport(String),
}

impl Client {
    /// A client for `http://` URLs, with a deadline of 10 s and a limit of 16 MiB.
    pub fn plain() -> Self {
        Self::build(tls().with_root_certificates(RootCertStore::empty()).with_no_client_auth(), None)
    }

    /// Like [`Self::plain`], but for `https://` URLs too.
    pub fn secure(trust: &Trust) -> anyhow::Result<Self> {
        let config = if trust.skip_verify {
            let verifier = AnyCertificate(tls().crypto_provider().signature_verification_algorithms);
            tls().dangerous().with_custom_certificate_verifier(Arc::new(verifier))
        } else {
            tls().with_root_certificates(authorities(trust.ca_file.as_deref())?)
        };
        let name = trust.server_name.as_ref().map(|name| {
            ServerName::try_from(name.clone()).with_context(|| format!("{name:?} cannot be a certificate's name"))
        });
        Ok(Self::build(config.with_no_client_auth(), name.transpose()?))
    }

    fn build(config: ClientConfig, server_name: Option<ServerName<'static>>) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let mut connector = HttpsConnectorBuilder::new().with_tls_config(config).https_or_http();
        if let Some(name) = server_name {
            connector = connector.with_server_name_resolver(FixedServerNameResolver::new(name));
        }
        let pool = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE)
            .pool_max_idle_per_host(1)
            .http1_max_buf_size(READ_BUFFER)
            .build(connector.enable_http1().wrap_connector(tcp));
        Self { pool, deadline: Duration::from_secs(10), limit: 16 << 20 }
    }

    /// Sets how long a call may take, from connecting to the response's last byte.
    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    pub fn with_limit_mib(self, limit: usize) -> Self {
        Self { limit: limit << 20, ..self }
    }

    /// The body of a 2xx response. The error names the URL, and can be downcast to an [`Error`].
    pub async fn get(&self, url: &str) -> anyhow::Result<Bytes> {
        self.call(Method::GET, url, Bytes::new()).await
    }

    pub async fn post(&self, url: &str, body: impl Into<Bytes>) -> anyhow::Result<Bytes> {
        self.call(Method::POST, url, body.into()).await
    }

    async fn call(&self, method: Method, url: &str, body: Bytes) -> anyhow::Result<Bytes> {
        let request = Request::builder().method(&method).uri(parse_url(url)?).body(Full::new(body))?;
        self.send(request).await.with_context(|| format!("{method} {url}"))
    }

    /// Gets a page of metrics, or whatever else is there.
    pub async fn fetch(
        &self,
        url: &Uri,
        headers: impl IntoIterator<Item = (HeaderName, HeaderValue)>,
    ) -> Result<Bytes, Error> {
        let mut request = Request::default();
        *request.uri_mut() = url.clone();
        request.headers_mut().insert(header::ACCEPT, PROMETHEUS_TEXT);
        request.headers_mut().extend(headers);
        self.send(request).await
    }

    /// Leaves the response's body, and any deadline, to the caller.
    pub async fn open(&self, request: Request<Full<Bytes>>) -> Result<Response<Incoming>, Error> {
        self.pool.request(request).await.map_err(Error::transport)
    }

    async fn send(&self, request: Request<Full<Bytes>>) -> Result<Bytes, Error> {
        let exchange = async {
            let (head, body) = self.open(request).await?.into_parts();
            // An error's body is read too, or the connection could not be used again.
            let body = read(body, self.limit).await;
            if head.status.is_success() { body } else { Err(Error::Status(head.status)) }
        };
        tokio::time::timeout(self.deadline, exchange).await.unwrap_or(Err(Error::Deadline(self.deadline)))
    }
}

/// Reads a whole body of at most `limit` bytes.
pub async fn read<B>(body: B, limit: usize) -> Result<Bytes, Error>
where
    B: Body<Data = Bytes, Error: std::error::Error + 'static>,
{
    let mut body = std::pin::pin!(body);
    let mut whole = Vec::with_capacity(body.size_hint().lower().min(limit as u64) as usize);
    while let Some(frame) = body.frame().await {
        let data = frame.map_err(Error::transport)?.into_data().unwrap_or_default();
        if whole.len() + data.len() > limit {
            return Err(Error::TooLarge(limit));
        }
        whole.extend_from_slice(&data);
    }
    Ok(whole.into())
}

pub fn parse_url(url: &str) -> anyhow::Result<Uri> {
    let parsed = url.parse::<Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    parsed.with_context(|| format!("{url:?} is not a URL that starts with http:// or https://"))
}

impl Error {
    /// Keeps the root cause alone: the layers above it say only "client error (Connect)".
    pub fn transport(error: impl std::error::Error + 'static) -> Self {
        let mut cause: &dyn std::error::Error = &error;
        while let Some(source) = cause.source() {
            cause = source;
        }
        match cause.downcast_ref::<io::Error>().map(io::Error::kind) {
            Some(io::ErrorKind::ConnectionRefused) => Self::Refused,
            Some(io::ErrorKind::TimedOut) => Self::Deadline(CONNECT_TIMEOUT),
            _ => Self::Transport(cause.to_string()),
        }
    }
}

#[allow(deprecated, reason = "it takes ring, the only provider that is compiled in")]
pub fn tls() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder()
}

fn authorities(ca_file: Option<&Path>) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    if let Some(path) = ca_file {
        let pem = crate::base::text::read(path)?;
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
        ensure!(!roots.is_empty(), "{} holds no PEM certificate", path.display());
    } else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    Ok(roots)
}

/// Accepts whatever certificate a server shows, provided that the server holds its key.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
