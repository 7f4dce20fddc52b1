//! A server that a command is pointed at.

use std::str::FromStr;

use http::Uri;

use crate::base::client::{self, Client, Trust};

#[derive(Clone, Debug)]
pub struct BaseUrl(Uri);

/// `HOST:PORT` will do, as the flags that listen have it.
impl FromStr for BaseUrl {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        if text.contains("://") { client::parse_url(text) } else { client::parse_url(&format!("http://{text}")) }
            .map(Self)
    }
}

impl BaseUrl {
    pub fn client(&self) -> anyhow::Result<Client> {
        Ok(if self.0.scheme_str() == Some("https") { Client::secure(&Trust::default())? } else { Client::plain() })
    }

    /// What routes are added to. It has no user or password, which the client would not send.
    pub fn base(&self) -> String {
        let host = self.0.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default();
        format!("{}://{host}{}", self.0.scheme_str().unwrap_or_default(), self.0.path().trim_end_matches('/'))
    }
}
