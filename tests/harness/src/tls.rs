//! A certificate authority, and TLS in front of a plain server.

#![allow(deprecated, reason = "the builders take ring, the only provider that is compiled in")]

use std::{net::SocketAddr, sync::Arc};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::NamedTempFile;
use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _, copy_bidirectional},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::{
    TlsAcceptor, TlsConnector,
    rustls::{
        ClientConfig, RootCertStore, ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject as _},
    },
};

use crate::{client::Error, free_address};

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    pub file: NamedTempFile,
}

/// A certificate and its key, as PEM files.
pub struct Identity {
    pub cert: NamedTempFile,
    pub key: NamedTempFile,
}

fn file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

impl Authority {
    pub fn named(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        Self { file: file(&issuer.pem()), issuer }
    }

    pub fn issue(&self, name: &str) -> Identity {
        let key = KeyPair::generate().unwrap();
        let cert = CertificateParams::new([name.into()]).unwrap().signed_by(&key, &self.issuer).unwrap();
        Identity { cert: file(&cert.pem()), key: file(&key.serialize_pem()) }
    }

    /// Sends a GET to a server that has a certificate for `name` from this authority, and returns its status line.
    pub async fn get(&self, address: SocketAddr, name: &str, client: Option<&Identity>) -> Result<String, Error> {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone())?;
        let config = ClientConfig::builder().with_root_certificates(roots);
        let config = match client.map(Identity::load) {
            Some((chain, key)) => config.with_client_auth_cert(chain, key)?,
            None => config.with_no_client_auth(),
        };
        let socket = TcpStream::connect(address).await?;
        let mut stream = TlsConnector::from(Arc::new(config)).connect(name.to_owned().try_into()?, socket).await?;
        stream.write_all(b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n").await?;
        let mut line = [0; 12];
        stream.read_exact(&mut line).await?;
        Ok(String::from_utf8_lossy(&line).into())
    }
}

impl Identity {
    fn load(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        (vec![CertificateDer::from_pem_file(&self.cert).unwrap()], PrivateKeyDer::from_pem_file(&self.key).unwrap())
    }

    /// Serves TLS at the returned address, and passes what it carries to `plain`.
    pub async fn in_front_of(&self, plain: SocketAddr) -> (SocketAddr, JoinSet<()>) {
        let (chain, key) = self.load();
        let config = ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key).unwrap();
        let (acceptor, address, mut server) = (TlsAcceptor::from(Arc::new(config)), free_address(), JoinSet::new());
        let listener = TcpListener::bind(address).await.unwrap();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                let handshake = acceptor.accept(socket);
                connections.spawn(async move {
                    copy_bidirectional(&mut handshake.await?, &mut TcpStream::connect(plain).await?).await
                });
            }
        });
        (address, server)
    }
}
