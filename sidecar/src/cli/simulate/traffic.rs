//! The flags that say what to replay.

use std::{fs, path::PathBuf, time::Duration};

use usher_sim::{
    Trace,
    trace::{Reading, TimeUnit},
};

use super::notes::say;
use crate::base::{flags, text};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// A Mooncake JSON Lines file, an Azure or BurstGPT CSV file, a folder of agent traces, `shared-prefix` or
    /// `multi-turn`
    #[arg(long, value_name = "PATH")]
    trace: PathBuf,
    /// The unit of the file's timestamps: s, ms, us or ns [default: what its format and their size say]
    #[arg(long, value_name = "UNIT")]
    time_unit: Option<TimeUnit>,
    /// The longest pause between two turns of an agent
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = flags::duration)]
    max_pause: Duration,
    /// Replay only this model's requests, and with --engine-from copy only its pods
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,
}

impl Args {
    pub fn open(&self) -> anyhow::Result<Trace> {
        let reading = Reading { time_unit: self.time_unit, max_pause: self.max_pause, model: self.model.clone() };
        let (trace, notes) = Trace::open(&self.trace, &reading, |path| fs::read(path).and_then(text::decode))?;
        notes.iter().for_each(|note| say(format_args!("{}: {note}", self.name())));
        Ok(trace)
    }

    pub fn name(&self) -> String {
        self.trace.file_name().unwrap_or_default().to_string_lossy().into()
    }
}
