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

/// Reads entries that are apart by line ends, spaces or commas. `#` starts a comment.
pub fn parse_file(text: &str) -> anyhow::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for (line, number) in text.lines().zip(1..) {
        let content = line.split('#').next().unwrap_or_default();
        for word in content.split(|c: char| c.is_whitespace() || c == ',').filter(|word| !word.is_empty()) {
            // The wrong file may have been named, so only the start of a word is repeated.
            let shown = || word.chars().take(60).collect::<String>();
            entries.push(word.parse().with_context(|| format!("line {number}: {:?}", shown()))?);
        }
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_has_addresses_names_and_comments() {
        let entries = parse_file("# pool\n10.0.0.1:80, [fd00::1]:81\n\n\tvllm-0.llm:82\u{a0}# spare\n").unwrap();
        assert_eq!(
            entries.iter().map(Entry::to_string).collect::<Vec<_>>(),
            ["10.0.0.1:80", "[fd00::1]:81", "vllm-0.llm:82"]
        );
        assert_eq!(entries.iter().map(|entry| entry.address().is_some()).collect::<Vec<_>>(), [true, true, false]);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (word, cause) in [
            ("vllm", "no port"),
            ("[::1]", "no port"),
            ("http://vllm:8000", "no scheme"),
            ("vllm:0", "1 to 65535"),
            ("vllm:80000", "1 to 65535"),
            ("fd00::1:8000", "brackets"),
            ("10.0.1:8000", "not an IP address"),
            (":8000", "not an IP address"),
            ("\"vllm:8000", "not an IP address"),
            ("0.0.0.0:8000", "for listening"),
        ] {
            let error = format!("{:#}", parse_file(&format!("a:1\n{word}")).unwrap_err());
            assert!(error.starts_with("line 2: ") && error.contains(cause), "{word}: {error}");
        }
    }
}
