//! The URLs that a snapshot may be pointed at.

use anyhow::ensure;
use http::Uri;

use crate::base::client;

pub fn parse(text: &str) -> anyhow::Result<Uri> {
    let url = client::parse_url(text)?;
    let has_login = url.authority().is_some_and(|authority| authority.as_str().contains('@'));
    ensure!(!has_login, "a password in a URL is not supported: for a bearer token, use --target-token-file");
    Ok(url)
}
