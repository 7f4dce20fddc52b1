//! Notices when the config file is to be read again, and keeps a copy of the last good one.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, ensure};
use tokio::{
    signal::unix::Signal,
    time::{Instant, Interval, MissedTickBehavior},
};

use super::{args::Options, config::Config};
use crate::{
    base::{fault::Fault, signals, text},
    envoy::{Dir, replace},
};

/// Kubernetes replaces a file by moving a link above it, so its content is compared, not its times.
const LOOK_PERIOD: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct ConfigFile {
    path: Option<PathBuf>,
    /// The content that was last acted on, and that of the last look with the time when it first showed.
    taken: Option<Vec<u8>>,
    seen: (Option<Vec<u8>>, Instant),
    looks: Interval,
    hangups: Signal,
    copy: Option<PathBuf>,
    copying: Fault,
}

/// A config, with the text that it was read from.
#[derive(Clone, Debug, Default)]
pub struct Loaded {
    pub config: Config,
    text: String,
}

impl ConfigFile {
    /// Call this before the file is first read.
    pub fn watch(options: &Options, dir: Option<&Dir>) -> std::io::Result<Self> {
        // A pipe can be read only once.
        let path = options.config.clone().filter(|path| path.is_file());
        let content = path.as_ref().and_then(|path| fs::read(path).ok());
        let mut looks = tokio::time::interval(LOOK_PERIOD);
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            path,
            taken: content.clone(),
            seen: (content, Instant::now()),
            looks,
            hangups: signals::hangups()?,
            copy: copy_path(options, dir),
            copying: Fault::new("keeping a copy of the config", "--last-good-config"),
        })
    }

    /// Waits for SIGHUP, or for a change that has stood for a while, since a file may be written in steps.
    pub async fn changed(&mut self) -> PathBuf {
        let Some(path) = self.path.clone() else { return std::future::pending().await };
        loop {
            let is_asked = tokio::select! {
                _ = self.hangups.recv() => true,
                _ = self.looks.tick() => false,
            };
            let content = fs::read(&path).ok();
            let is_blank = content.as_ref().is_some_and(|content| content.trim_ascii().is_empty());
            let has_stood = content == self.seen.0 && (!is_blank || self.seen.1.elapsed() >= text::BLANK_GRACE);
            if content != self.seen.0 {
                self.seen = (content, Instant::now());
            }
            if is_asked || (has_stood && self.seen.0 != self.taken) {
                self.taken.clone_from(&self.seen.0);
                return path;
            }
        }
    }

    /// This config has been put to use.
    pub fn keep(&mut self, good: &Loaded) {
        self.copying.observe(self.copy.as_ref().map_or(Ok(()), |copy| replace(copy, &good.text)));
    }
}

impl Loaded {
    /// An empty file may be one that a command has yet to write, so it does not take the place of an `earlier` config.
    pub fn read(path: &Path, earlier: Option<&Self>) -> anyhow::Result<Self> {
        let text = text::read(path)?;
        let would_wipe = text.trim().is_empty() && earlier.is_some_and(|earlier| !earlier.text.trim().is_empty());
        ensure!(!would_wipe, "the config file {} is empty; to have no settings, write {{}} in it", path.display());
        let config = Config::parse(&text).with_context(|| format!("bad config file {}", path.display()))?;
        Ok(Self { config, text })
    }

    /// The config that an earlier sidecar last used.
    pub fn last_good(options: &Options, dir: Option<&Dir>) -> Option<Self> {
        Self::read(&copy_path(options, dir)?, None).ok()
    }
}

fn copy_path(options: &Options, dir: Option<&Dir>) -> Option<PathBuf> {
    let name = format!("last-good-{:016x}.yaml", options.config_id()?);
    options.last_good_config.clone().or_else(|| Some(dir?.root.join(name)))
}
