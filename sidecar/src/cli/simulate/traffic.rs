//! The flags that say what to replay.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use usher_sim::{
    Trace,
    trace::{Reading, TimeUnit},
};

use super::notes::{Progress, say};
use crate::base::{flags, text};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// A gateway's or LiteLLM's log, a trace file, a folder of agent traces, `shared-prefix` or `multi-turn`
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
    /// Also gives the notes on how it was read, which have been said.
    pub fn open(&self, most_requests: Option<usize>) -> anyhow::Result<(Trace, Vec<String>)> {
        let Self { time_unit, max_pause, .. } = *self;
        let reading = Reading { time_unit, max_pause, model: self.model.clone(), most_requests };
        let bytes = fs::metadata(&self.trace).ok().filter(fs::Metadata::is_file).map(|file| file.len());
        let progress = Progress::of_bytes(&self.name(), bytes)?;
        let open = |path: &Path| fs::File::open(path).map(|file| text::as_utf8(progress.reader(file)));
        let (trace, notes) = Trace::open(&self.trace, &reading, open)?;
        drop(progress);
        notes.iter().for_each(|note| say(format_args!("{}: {note}", self.name())));
        Ok((trace, notes))
    }

    pub fn name(&self) -> String {
        self.trace.file_name().unwrap_or_default().to_string_lossy().into()
    }
}
