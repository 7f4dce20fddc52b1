//! What the user is told beside the results.

use std::{
    fmt,
    io::{self, Read, Write as _},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

/// Where there is no terminal for a bar, reading says how far it is this often.
const PERIOD: Duration = Duration::from_secs(5);

/// A closed standard error is no reason to stop.
pub fn say(line: fmt::Arguments) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// How much of a file has been read. It is shown until this is dropped.
pub struct Progress {
    bar: ProgressBar,
    _until: mpsc::Sender<()>,
}

impl Progress {
    pub fn of_bytes(name: &str, all: Option<u64>) -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template("Reading {wide_bar} {bytes}")?;
        let bar = all
            .map_or_else(ProgressBar::no_length, ProgressBar::new)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        let ((until, dropped), name, watched) = (mpsc::channel(), name.to_owned(), bar.clone());
        let all = all.map(|all| format!(" of {}", HumanBytes(all))).unwrap_or_default();
        thread::spawn(move || {
            while watched.is_hidden() && dropped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                say(format_args!("{name}: read {}{all}", HumanBytes(watched.position())));
            }
        });
        Ok(Self { bar, _until: until })
    }

    pub fn reader<R: Read>(&self, file: R) -> impl Read + use<R> {
        self.bar.wrap_read(file)
    }
}
