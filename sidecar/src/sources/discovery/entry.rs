//! `HOST:PORT`, as people write it on a command line or in a file.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
    sync::Arc,
};

use anyhow::{Context as _, bail, ensure};
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(transparent)]
pub struct Entry(Arc<str>);

impl Entry {
    pub fn name(&self) -> &Arc<str> {
        &self.0
    }

    /// The entry's address, unless the entry has a name to resolve.
    pub fn address(&self) -> Option<SocketAddr> {
        self.0.parse().ok()
    }
}

impl From<SocketAddr> for Entry {
    fn from(address: SocketAddr) -> Self {
        Self(address.to_string().into())
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Entry {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let text = text.trim();
        ensure!(!text.contains('/'), "write HOST:PORT, with no scheme or path");
        let (host, port) = text.rsplit_once(':').context("it has no port: write HOST:PORT")?;
        ensure!(!text.ends_with(']'), "it has no port: write [ADDRESS]:PORT");
        let is_port = port.bytes().all(|byte| byte.is_ascii_digit()) && port.parse::<u16>().is_ok_and(|port| port > 0);
        ensure!(is_port, "the port must be a number from 1 to 65535");
        match text.parse::<SocketAddr>().map(|address| address.ip()) {
            Ok(ip) if IpAddr::is_unspecified(&ip) => bail!("{ip} is for listening: write the server's own address"),
            Ok(_) => {}
            Err(_) if host.contains(':') => bail!("write an IPv6 address in brackets, as in [fd00::1]:8000"),
            // The resolver would read a mistyped IP address, such as 10.0.1, as another one.
            Err(_) if host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') => {
                bail!("the host is not an IP address or a name")
            }
            Err(_) => ensure!(
                host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)),
                "the host is not an IP address or a name"
            ),
        }
        Ok(Self(text.into()))
    }
}
