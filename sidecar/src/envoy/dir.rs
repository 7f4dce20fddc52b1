//! The folder that Envoy and the sidecar share.

use std::{
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, bail, ensure};
use serde::Serialize;

/// `sun_path`, less its final zero.
const MAX_SOCKET_PATH: usize = 107;

/// Absolute paths, so that Envoy can run from any folder.
#[derive(Clone, Debug, Serialize)]
pub struct Dir {
    pub root: PathBuf,
    pub bootstrap: PathBuf,
    pub filter: PathBuf,
    pub module: PathBuf,
    pub endpoints: PathBuf,
    pub health: PathBuf,
    pub tls: PathBuf,
    pub setup: PathBuf,
    pub socket: PathBuf,
    /// Envoy's admin address, for `usher snapshot`.
    pub admin: PathBuf,
}

impl Dir {
    /// Creates the folder if need be.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let root = fs::create_dir_all(path)
            .and_then(|()| fs::canonicalize(path))
            .with_context(|| format!("cannot use {} as --dir", path.display()))?;
        ensure!(root.to_str().is_some(), "--dir {} is not UTF-8, which Envoy's configuration must be", root.display());
        let socket = root.join("usher.sock");
        ensure!(
            socket.as_os_str().len() <= MAX_SOCKET_PATH,
            "--dir is too long: the path of a socket may have {MAX_SOCKET_PATH} bytes, and {} has more",
            socket.display()
        );
        Ok(Self {
            bootstrap: root.join("envoy.yaml"),
            filter: root.join("filter.yaml"),
            module: root.join("usher.wasm"),
            endpoints: root.join("endpoints.json"),
            health: root.join("health.json"),
            tls: root.join("tls.json"),
            setup: root.join("setup.json"),
            admin: root.join("envoy-admin"),
            socket,
            root,
        })
    }

    /// Makes this the folder's only sidecar for as long as the returned file is open.
    pub fn claim(&self) -> anyhow::Result<File> {
        let path = self.root.join("usher.lock");
        let file = File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another `usher serve` is using --dir {}", self.root.display()),
            // A file system without locks is no reason not to serve.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
        }
    }
}

/// Writes a file whole or not at all. Envoy notices only a rename.
pub fn replace(path: &Path, content: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let staged = path.with_added_extension("new");
    fs::write(&staged, content)
        .and_then(|()| fs::rename(&staged, path))
        .with_context(|| format!("cannot write {}", path.display()))
}
