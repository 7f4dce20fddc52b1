//! The flags that name the store. Its URL holds a password, which never leaves this file but to be sent to the store.

use std::{convert::Infallible, fmt, path::PathBuf};

use anyhow::{Context as _, bail, ensure};
use redis::{Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo as _, TlsCertificates};
use rustls::pki_types::{CertificateDer, pem::PemObject as _};
use serde::{Serialize, Serializer};
use xxhash_rust::xxh3::xxh3_64;

const LONGEST_POOL_NAME: usize = 200;

#[derive(Clone, Debug, Default, clap::Args, Serialize)]
#[serde(rename_all = "camelCase")]
#[group(skip)]
#[command(next_help_heading = "Replicas")]
pub struct Args {
    /// A Valkey or Redis server through which replicas share their picks: redis[s]://[[USER]:PASSWORD@]HOST[:PORT][/DB]
    #[arg(long, value_name = "URL", value_parser = Url::unchecked)]
    state_url: Option<Url>,
    /// The PEM certificates to trust for a rediss:// URL, in place of the system's
    #[arg(long, value_name = "FILE", requires = "state_url")]
    state_ca_file: Option<PathBuf>,
    /// The key of the stream that the replicas of one pool share [default: made from the source of endpoints]
    #[arg(long, value_name = "KEY", requires = "state_url", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    state_key: Option<String>,
}

impl Args {
    /// A client that has not connected yet, if there is a store.
    pub(super) fn client(&self) -> anyhow::Result<Option<Client>> {
        let Some(url) = &self.state_url else { return Ok(None) };
        let target = url.target().context("invalid --state-url")?;
        let Some(path) = &self.state_ca_file else { return Ok(Some(Client::open(target)?)) };
        ensure!(is_secure(&target), "--state-ca-file needs a --state-url that begins with rediss://");
        let pem = crate::base::text::read(path).context("invalid --state-ca-file")?.into_bytes();
        let unusable = || format!("invalid --state-ca-file: {} holds no usable PEM certificate", path.display());
        ensure!(CertificateDer::from_pem_slice(&pem).is_ok(), unusable());
        let certificates = TlsCertificates { client_tls: None, root_cert: Some(pem) };
        Client::build_with_tls(target, certificates).map(Some).with_context(unusable)
    }

    pub(super) fn key(&self, pool: &str) -> String {
        match &self.state_key {
            Some(key) => key.clone(),
            None if pool.len() > LONGEST_POOL_NAME => format!("usher:{:016x}", xxh3_64(pool.as_bytes())),
            None => format!("usher:{pool}"),
        }
    }
}

/// The URL without its credentials.
pub(super) fn public_name(target: &ConnectionInfo) -> String {
    let scheme = if is_secure(target) { "rediss" } else { "redis" };
    format!("{scheme}://{}/{}", target.addr(), target.redis_settings().db())
}

fn is_secure(target: &ConnectionInfo) -> bool {
    matches!(target.addr(), ConnectionAddr::TcpTls { .. })
}

#[derive(Clone)]
struct Url(String);

impl Url {
    /// clap would print a value that its parser refused.
    fn unchecked(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.trim().into()))
    }

    /// No error quotes the URL.
    fn target(&self) -> anyhow::Result<ConnectionInfo> {
        let Some(("redis" | "rediss" | "valkey" | "valkeys", rest)) = self.0.split_once("://") else {
            bail!("it must begin with redis:// or rediss://");
        };
        // Otherwise the start of the password could pass for the port.
        let credentials = rest.rsplit_once('@').unwrap_or_default().0;
        ensure!(!credentials.contains(['/', '?', '#']), "write / ? and # in the password as %2F %3F and %23");
        ensure!(!rest.contains(['?', '#']), "it takes no query and no fragment");
        let target = self.0.as_str().into_connection_info().ok();
        target.context("expected redis[s]://[[USER]:PASSWORD@]HOST[:PORT][/DB]")
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.target().map_or_else(|_| "(invalid)".into(), |target| public_name(&target)))
    }
}

impl Serialize for Url {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{self:?}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn args(url: &str) -> Args {
        Args { state_url: Url::unchecked(url).ok(), ..Args::default() }
    }

    #[test]
    fn the_password_is_used_and_not_shown() {
        let args = args("rediss://me:hunter%2F2@store:7000/3\n");
        let client = args.client().unwrap().unwrap();
        assert_eq!(client.get_connection_info().redis_settings().password(), Some("hunter/2"));
        assert_eq!(serde_json::json!(args)["stateUrl"], "rediss://store:7000/3");
        assert!(!format!("{args:?}").contains("hunter"));
    }

    #[test]
    fn a_mistake_is_named_without_the_password() {
        for (url, cause) in [
            ("", "redis://"),
            ("me:7777@store", "redis://"),
            ("http://me:7777@store", "redis://"),
            ("redis://me:7777#x@store", "%23"),
            ("redis://:7777/x@store", "%2F"),
            ("redis://store?password=7777", "query"),
            ("redis://:7777@", "HOST"),
            ("redis://:7777@store:port", "PORT"),
        ] {
            let shown = format!("{:#} {:?}", args(url).client().unwrap_err(), args(url));
            assert!(shown.contains(cause) && !shown.contains("7777"), "{url}: {shown}");
        }
    }

    #[test]
    fn an_authority_that_could_not_be_used_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let error = |url| Args { state_ca_file: Some(file.path().into()), ..args(url) }.client().unwrap_err();
        assert!(error("redis://store").to_string().contains("rediss://"));
        assert!(error("rediss://store").to_string().contains("no usable PEM certificate"));
    }

    #[test]
    fn each_pool_has_a_short_key_of_its_own() {
        let key = |pool: &str| Args::default().key(pool);
        assert_eq!(key("llm/llama"), "usher:llm/llama");
        assert_ne!(key(&"a".repeat(999)), key(&"a".repeat(998)));
        assert_eq!(key(&"a".repeat(999)).len(), 22);
    }
}
