//! The value of `--engine`.

use std::path::Path;

use anyhow::anyhow;
use usher_sim::engine::Profile;

use crate::base::text;

/// A shipped profile by its name, or else a file. That is kept for as long as the process lives.
pub fn parse_profile(value: &str) -> Result<&'static Profile, String> {
    let read = |path: &Path| {
        let names: Vec<_> = Profile::shipped().iter().map(|profile| &*profile.name).collect();
        anyhow::ensure!(path.exists(), "it is neither a file nor one of {}", names.join(", "));
        Profile::parse(value, &text::read(path)?).map_err(|problem| anyhow!("it is not a profile: {problem}"))
    };
    match Profile::named(value.trim()) {
        Some(profile) => Ok(profile),
        None => Ok(Box::leak(read(value.as_ref()).map_err(|error| format!("{error:#}"))?.into())),
    }
}
