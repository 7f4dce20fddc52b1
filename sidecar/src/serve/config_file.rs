//! Notices when the config file is to be read again.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::{
    signal::unix::Signal,
    time::{Interval, MissedTickBehavior},
};

use crate::base::signals;

/// Kubernetes replaces a file by moving a link above it, so its content is compared, not its times.
const LOOK_PERIOD: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct ConfigFile {
    path: Option<PathBuf>,
    /// The content that was last acted on, and that of the last look.
    taken: Option<Vec<u8>>,
    seen: Option<Vec<u8>>,
    looks: Interval,
    hangups: Signal,
}

impl ConfigFile {
    /// Call this before the file is first read.
    pub fn watch(path: Option<&Path>) -> std::io::Result<Self> {
        // A pipe can be read only once.
        let path = path.filter(|path| path.is_file());
        let (content, mut looks) = (path.and_then(|path| fs::read(path).ok()), tokio::time::interval(LOOK_PERIOD));
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let path = path.map(Path::to_owned);
        Ok(Self { path, taken: content.clone(), seen: content, looks, hangups: signals::hangups()? })
    }

    /// Waits for SIGHUP, or for a change that has stood for one look, since an editor may write a file in steps.
    pub async fn changed(&mut self) -> PathBuf {
        let Some(path) = self.path.clone() else { return std::future::pending().await };
        loop {
            let is_asked = tokio::select! {
                _ = self.hangups.recv() => true,
                _ = self.looks.tick() => false,
            };
            let content = fs::read(&path).ok();
            let has_stood = std::mem::replace(&mut self.seen, content) == self.seen;
            if is_asked || (has_stood && self.seen != self.taken) {
                self.taken.clone_from(&self.seen);
                return path;
            }
        }
    }
}
