//! TLS for the ext_proc port: a certificate of its own making, or one from a folder that may be renewed.

use std::{convert::Infallible, io, path::Path, sync::Arc, time::Duration};

use anyhow::{Context as _, bail, ensure};
use parking_lot::Mutex;
use rustls::{
    ServerConfig, SupportedCipherSuite,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject as _},
    version::{TLS12, TLS13},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::args::{Args, TlsVersion};
use crate::base::{fault::Fault, text};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const RENEWAL_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Tls {
    args: Args,
    current: Mutex<(Pem, Arc<ServerConfig>)>,
    handshakes: Mutex<Fault>,
}

#[derive(PartialEq)]
struct Pem {
    chain: String,
    key: String,
}

impl Tls {
    /// `None` if the port is to be plain.
    pub fn new(args: &Args) -> anyhow::Result<Option<Arc<Self>>> {
        if !args.secure_serving {
            if args.cert_path.is_some() {
                tracing::warn!("--cert-path has no effect with --secure-serving=false");
            }
            return Ok(None);
        }
        let pem = args.cert_path.as_deref().map_or_else(Pem::self_signed, Pem::read)?;
        let config = pem.config(args)?;
        let handshakes = Mutex::new(Fault::new("TLS handshake", "--grpc-port"));
        Ok(Some(Arc::new(Self { args: args.clone(), current: Mutex::new((pem, config)), handshakes })))
    }

    pub async fn accept(&self, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
        let acceptor = TlsAcceptor::from(self.current.lock().1.clone());
        match tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await.ok()? {
            // A TCP probe only connects and leaves.
            Err(error) if error.kind() != io::ErrorKind::InvalidData => None,
            result => self.handshakes.lock().observe(result.map_err(explain)),
        }
    }

    /// Follows the folder. While its files are unusable, as between the writes of the two, the last good pair serves.
    pub async fn renew(self: &Arc<Self>) -> Infallible {
        let Some(folder) = &self.args.cert_path else { return std::future::pending().await };
        let mut fault = Fault::new("reloading the certificate", folder.display());
        loop {
            tokio::time::sleep(RENEWAL_PERIOD).await;
            let tls = self.clone();
            let folder = folder.clone();
            if let Ok(result) = tokio::task::spawn_blocking(move || tls.reload(&folder)).await {
                fault.observe(result);
            }
        }
    }

    fn reload(&self, folder: &Path) -> anyhow::Result<()> {
        let pem = Pem::read(folder)?;
        if pem != self.current.lock().0 {
            let config = pem.config(&self.args)?;
            *self.current.lock() = (pem, config);
            tracing::info!(folder = %folder.display(), "certificate reloaded");
        }
        Ok(())
    }
}

fn explain(error: io::Error) -> String {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidMessage(_)) => {
            format!("{error}; a gateway without TLS needs --secure-serving=false")
        }
        Some(rustls::Error::AlertReceived(_)) => format!("{error}; the gateway may not accept this certificate"),
        _ => error.to_string(),
    }
}

impl Pem {
    fn self_signed() -> anyhow::Result<Self> {
        // With its default settings Envoy refuses a certificate on any other curve.
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let certificate = rcgen::CertificateParams::new(["usher".into()])?.self_signed(&key)?;
        Ok(Self { chain: certificate.pem(), key: key.serialize_pem() })
    }

    fn read(folder: &Path) -> anyhow::Result<Self> {
        let read = |name| text::read(&folder.join(name)).context("--cert-path");
        Ok(Self { chain: read("tls.crt")?, key: read("tls.key")? })
    }

    fn config(&self, args: &Args) -> anyhow::Result<Arc<ServerConfig>> {
        let chain = CertificateDer::pem_slice_iter(self.chain.as_bytes()).collect::<Result<Vec<_>, _>>();
        let chain = chain.ok().filter(|chain| !chain.is_empty());
        let chain = chain.context("--cert-path: tls.crt holds no PEM certificate")?;
        // The parser's own error may quote the key.
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).ok();
        let key = key.context("--cert-path: tls.key holds no PEM private key without a password")?;

        #[allow(deprecated, reason = "ring is the only provider that is compiled in")]
        let mut provider = rustls::crypto::ring::default_provider();
        let signer = provider.key_provider.load_private_key(key.clone_key()).context("--cert-path: tls.key")?;
        if args.tls_min_version == TlsVersion::VersionTLS13 {
            provider.cipher_suites.retain(|suite| suite.version() == &TLS13);
        } else if !args.tls_cipher_suites.is_empty() {
            let name = |suite: &SupportedCipherSuite| suite.suite().as_str().unwrap_or_default();
            let (mut old, new): (Vec<SupportedCipherSuite>, _) =
                provider.cipher_suites.iter().partition(|one| one.version() == &TLS12);
            old.retain(|suite| suite.usable_for_signature_algorithm(signer.algorithm()));
            let usable = old.iter().map(name).collect::<Vec<_>>().join(", ");
            old.retain(|suite| args.tls_cipher_suites.iter().any(|allowed| allowed.trim() == name(suite)));
            ensure!(!old.is_empty(), "--tls-cipher-suites names none that usher has for this certificate: {usable}");
            provider.cipher_suites = [new, old].concat();
        }
        let builder = ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
        let mut config = match builder.with_no_client_auth().with_single_cert(chain, key) {
            Err(rustls::Error::InconsistentKeys(_)) => bail!("--cert-path: tls.key is not the key of tls.crt"),
            config => config.context("--cert-path: tls.crt")?,
        };
        config.alpn_protocols = vec![b"h2".into()];
        Ok(config.into())
    }
}

impl std::fmt::Debug for Pem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pem").finish_non_exhaustive()
    }
}
