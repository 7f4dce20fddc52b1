//! The filter's configuration, which the sidecar changes while Envoy runs.
//!
//! Envoy loads the filter afresh when `filter.yaml` is replaced. That is a link, so that the file behind it can change
//! without a reload: an Envoy that starts while the sidecar is down finds the sidecar's last settings there.

use std::{convert::Infallible, fs, io, os::unix, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context as _;
use tokio::sync::watch;
use usher_wire::EncodedSettings;

use super::{Dir, dir::replace};
use crate::base::fault::Fault;

const CURRENT: &str = "filter.current.yaml";
const SETTINGS: &str = r#""settings": ""#;
/// Each line as `usher init` writes it, and as it is while requests need a key: a filter that fails must let nobody in.
const LOCK: [(&str, &str); 2] = [
    ("fail_open: true", "failure_policy: FAIL_CLOSED # for the keys"),
    (r#""needs_key": false"#, r#""needs_key": true"#),
];
/// The settings are written no more often than this.
const PAUSE: Duration = Duration::from_millis(250);

/// The generation of the filter as it is now configured.
pub fn generation(dir: &Dir) -> Option<u64> {
    let text = fs::read_to_string(&dir.filter).ok()?;
    text.split_once("\"usher-generation-")?.1.split('"').next()?.parse().ok()
}

/// Has Envoy load this configuration. It keeps the settings of the last one, and its need for a key.
pub(super) fn write(dir: &Dir, text: &str) -> anyhow::Result<()> {
    let old = fs::read_to_string(&dir.filter).unwrap_or_default();
    let text = with_settings(text, split(&old).map_or("", |(_, settings, _)| settings));
    load(dir, &with_lock(text, old.contains(LOCK[1].1)))
}

pub fn needs_key(dir: &Dir) -> bool {
    fs::read_to_string(&dir.filter).is_ok_and(|text| text.contains(LOCK[1].1))
}

/// Saves the settings. If their need for a key is new, or over, Envoy loads the filter afresh, which cuts no stream.
pub fn save(dir: &Dir, settings: &EncodedSettings) -> anyhow::Result<()> {
    let Some(old) = read(dir)? else { return Ok(()) };
    let new = with_lock(with_settings(&old, &hex::encode(settings.as_bytes())), settings.needs_key());
    match generation(dir) {
        Some(generation) if old.contains(LOCK[1].1) != new.contains(LOCK[1].1) => load(dir, &next(&new, generation)),
        _ => replace(&current(dir), new),
    }
}

fn load(dir: &Dir, text: &str) -> anyhow::Result<()> {
    replace(&current(dir), text)?;
    let staged = dir.filter.with_added_extension("new");
    let _ = fs::remove_file(&staged);
    unix::fs::symlink(CURRENT, &staged)
        .and_then(|()| fs::rename(&staged, &dir.filter))
        .with_context(|| format!("cannot write {}", dir.filter.display()))
}

/// Has Envoy load the filter afresh, if `generation` is still the current one. Says whether it was.
pub fn reload(dir: &Dir, generation: u64) -> anyhow::Result<bool> {
    let Some(old) = read(dir)? else { return Ok(false) };
    let new = next(&old, generation);
    if new != old {
        load(dir, &new)?;
    }
    Ok(new != old)
}

/// Writes each new value of the `settings`.
pub async fn keep_settings(dir: Dir, mut settings: watch::Receiver<Option<Arc<EncodedSettings>>>) -> Infallible {
    let mut fault = Fault::new("saving the filter's settings", dir.filter.display());
    loop {
        let newest = settings.borrow_and_update().clone();
        fault.observe(newest.map_or(Ok(()), |newest| save(&dir, &newest)));
        tokio::time::sleep(PAUSE).await;
        if !fault.is_active() && settings.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}

fn current(dir: &Dir) -> PathBuf {
    dir.root.join(CURRENT)
}

/// `None` if the user's own Envoy configuration loads the filter.
fn read(dir: &Dir) -> anyhow::Result<Option<String>> {
    match fs::read_to_string(&dir.filter) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {}", dir.filter.display())),
    }
}

/// With the generation after this one, if the text has this one.
fn next(text: &str, generation: u64) -> String {
    let marks = |n: u64| [format!("\"usher-generation-{n}\""), format!("\"generation\": {n},")];
    let pairs = marks(generation).into_iter().zip(marks(generation.wrapping_add(1)));
    pairs.fold(text.into(), |text, (from, to)| text.replace(&from, &to))
}

fn with_lock(text: String, needs_key: bool) -> String {
    LOCK.iter()
        .fold(text, |text, (open, shut)| if needs_key { text.replace(open, shut) } else { text.replace(shut, open) })
}

fn with_settings(text: &str, hex: &str) -> String {
    split(text).map_or_else(|| text.into(), |(before, _, after)| format!("{before}{SETTINGS}{hex}\"{after}"))
}

/// What is before the field `settings`, its value, and what is after it.
fn split(text: &str) -> Option<(&str, &str, &str)> {
    let (before, rest) = text.split_once(SETTINGS)?;
    rest.split_once('"').map(|(value, after)| (before, value, after))
}
