//! A bearer token in a file that may be rotated.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context as _, ensure};
use http::HeaderValue;
use parking_lot::Mutex;

use crate::base::{fault::Fault, text};

const FRESH: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Token {
    path: PathBuf,
    last: Mutex<Last>,
}

#[derive(Debug)]
struct Last {
    header: HeaderValue,
    read: Instant,
    fault: Fault,
}

impl Token {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let fault = Fault::new("reading a token", path.display());
        Ok(Self { path: path.into(), last: Mutex::new(Last { header: read(path)?, read: Instant::now(), fault }) })
    }

    /// The `authorization` header. While the file cannot be read, the last good token stands.
    pub fn header(&self) -> HeaderValue {
        let mut last = self.last.lock();
        if last.read.elapsed() >= FRESH {
            last.read = Instant::now();
            if let Some(header) = last.fault.observe(read(&self.path)) {
                last.header = header;
            }
        }
        last.header.clone()
    }
}

fn read(path: &Path) -> anyhow::Result<HeaderValue> {
    let text = text::read(path)?;
    ensure!(!text.trim().is_empty(), "{} is empty: it should hold a token", path.display());
    bearer(&text).with_context(|| format!("{} should hold a token alone, on one line", path.display()))
}

/// None if the token cannot be sent in a header.
pub fn bearer(token: &str) -> Option<HeaderValue> {
    let mut header = HeaderValue::try_from(format!("Bearer {}", token.trim())).ok()?;
    header.set_sensitive(true);
    Some(header)
}
