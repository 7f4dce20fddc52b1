//! The files of Envoy's certificates and authorities.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, ensure};
use rustls::pki_types::{CertificateDer, pem::PemObject as _};
use serde_json::{Value, json};

/// Where systems keep their authorities. Envoy's official image has the first.
const SYSTEM_AUTHORITIES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

pub fn secret(cert: &Path, key: &Path) -> anyhow::Result<Value> {
    Ok(json!({"resources": [{
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret",
        "name": "usher",
        "tls_certificate": {
            "certificate_chain": {"filename": locate(cert, "--tls-cert")?},
            "private_key": {"filename": locate(key, "--tls-key")?},
        },
    }]}))
}

pub fn authorities(path: Option<&Path>, flag: &str) -> anyhow::Result<Option<PathBuf>> {
    let Some(path) = path.map(|path| locate(path, flag)).transpose()? else { return Ok(None) };
    ensure!(CertificateDer::from_pem_file(&path).is_ok(), "{} ({flag}) holds no PEM certificate", path.display());
    Ok(Some(path))
}

pub fn system_authorities() -> &'static str {
    SYSTEM_AUTHORITIES.into_iter().find(|path| Path::new(path).exists()).unwrap_or(SYSTEM_AUTHORITIES[0])
}

/// Not canonical: Kubernetes renews a Secret by moving a link.
fn locate(path: &Path, flag: &str) -> anyhow::Result<PathBuf> {
    let absolute = fs::metadata(path).and_then(|_| std::path::absolute(path));
    absolute.with_context(|| format!("cannot find {} ({flag})", path.display()))
}
