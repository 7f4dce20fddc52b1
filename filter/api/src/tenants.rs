//! Who may use the gateway, and for which models.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// The SDKs of OpenAI send a key in the first, after `Bearer`, and those of Anthropic in the second.
pub const KEY_HEADERS: [&str; 2] = ["authorization", "x-api-key"];

/// The SHA-256 of an API key. The key itself is dropped as soon as its header has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeyHash([u8; 32]);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenants {
    /// Each with the name of its tenant.
    pub keys: BTreeMap<KeyHash, String>,
    pub grants: BTreeMap<String, Grant>,
    /// For a tenant that has no grant of its own, and for requests without a tenant.
    pub usual_grant: Grant,
}

/// What a tenant is given.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub objective: Option<String>,
    /// `None` is every model.
    pub models: Option<Vec<String>>,
}

/// The `authorization` headers that model servers get in place of a tenant's key.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServerKeys {
    pub usual: Option<String>,
    /// By endpoint.
    pub exceptions: BTreeMap<String, Option<String>>,
}

impl KeyHash {
    const PREFIX: &str = "sha256:";

    pub fn of(key: &[u8]) -> Self {
        Self(Sha256::digest(key).into())
    }

    /// Reads what `Display` writes.
    pub fn parse(text: &str) -> Option<Self> {
        let mut hash = [0; 32];
        hex::decode_to_slice(text.trim().strip_prefix(Self::PREFIX)?, &mut hash).ok().map(|()| Self(hash))
    }
}

impl fmt::Display for KeyHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", Self::PREFIX, hex::encode(self.0))
    }
}

impl Tenants {
    pub fn grant(&self, tenant: Option<&str>) -> &Grant {
        tenant.and_then(|name| self.grants.get(name)).unwrap_or(&self.usual_grant)
    }
}

impl Grant {
    pub fn has(&self, model: &str) -> bool {
        self.models.as_ref().is_none_or(|models| models.iter().any(|own| own == model))
    }
}

impl ServerKeys {
    /// The changes to the headers of a request that is going to `endpoint`.
    pub fn headers(&self, endpoint: &str) -> [(String, Option<String>); 2] {
        let [bearer, plain] = KEY_HEADERS;
        [(bearer.into(), self.exceptions.get(endpoint).unwrap_or(&self.usual).clone()), (plain.into(), None)]
    }
}

/// Without the keys.
impl fmt::Debug for ServerKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerKeys").finish_non_exhaustive()
    }
}
