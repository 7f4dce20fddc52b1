//! What `usher init` has told Envoy to do, as far as the sidecar must know.

use std::{fs, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{Dir, dir::replace};
use crate::base::client::Trust;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    pub retry_failed: bool,
    pub headers_only: bool,
    pub(super) memory_limit: Option<u64>,
    pub(super) model_server_tls_name: Option<String>,
    pub(super) model_server_ca_file: Option<PathBuf>,
}

impl Setup {
    pub fn read(dir: &Dir) -> Option<Self> {
        serde_json::from_slice(&fs::read(&dir.setup).ok()?).ok()
    }

    pub(super) fn write(&self, dir: &Dir) -> anyhow::Result<()> {
        replace(&dir.setup, serde_json::to_string(self)?)
    }

    /// The part of Envoy's memory that is for the bodies of waiting requests.
    pub fn queue_bytes(&self) -> u64 {
        self.memory_limit.map_or(u64::MAX, |limit| limit / 4)
    }

    /// How Envoy verifies the model servers, if it speaks TLS to them.
    pub fn model_server_trust(&self) -> Option<Trust> {
        let server_name = Some(self.model_server_tls_name.clone()?);
        Some(Trust { ca_file: self.model_server_ca_file.clone(), server_name, skip_verify: false })
    }
}
