//! Reads recorded traffic.

mod agents;
mod arrivals;
mod log;
mod mooncake;
mod reading;
mod record;
mod table;
#[cfg(test)]
mod tests;
mod time;
mod uneven;

use std::{
    fs,
    io::{self, BufRead as _, BufReader, Read},
    path::{Path, PathBuf},
};

pub(crate) use self::record::from_json;
use self::{log::Log, record::Flaw};
pub use self::{reading::Reading, time::TimeUnit};
use crate::Turn;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trace {
    /// Requests in order of time, the first at zero.
    Arrivals(Vec<Turn>),
    /// Each turn follows the response to the one before.
    Conversations(Vec<Vec<Turn>>),
    SharedPrefix,
    MultiTurn,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{}, line {line}: {problem}", path.display())]
    BadRecord { path: PathBuf, line: usize, problem: String },
    #[error("{} holds no requests", path.display())]
    Empty { path: PathBuf },
}

impl Flaw {
    fn within(self, path: &Path) -> Error {
        match self.line {
            Some(line) => Error::BadRecord { path: path.into(), line, problem: self.problem },
            None => Error::Unreadable { path: path.into(), cause: io::Error::other(self.problem) },
        }
    }
}

impl Trace {
    /// Opens a generated trace by its name, or a file or folder by what it holds. `open` gives a file as UTF-8.
    /// The notes tell the user all that had to be guessed or was left out.
    pub fn open<R: Read>(
        path: &Path,
        reading: &Reading,
        open: impl Fn(&Path) -> io::Result<R>,
    ) -> Result<(Self, Vec<String>), Error> {
        let open = |path: &Path| open(path).map_err(|cause| Error::Unreadable { path: path.into(), cause });
        let (trace, mut notes) = match path.to_str() {
            Some("shared-prefix") => (Self::SharedPrefix, vec![]),
            Some("multi-turn") => (Self::MultiTurn, vec![]),
            _ if path.is_dir() => {
                let files = json_files(path).map_err(|cause| Error::Unreadable { path: path.into(), cause })?;
                let parse = |file: &PathBuf| {
                    whole(open(file)?).and_then(|text| agents::parse(&text, reading)).map_err(|flaw| flaw.within(file))
                };
                (Self::conversations(files.iter().map(parse).collect::<Result<_, _>>()?), vec![])
            }
            _ => Self::read(open(path)?, reading).map_err(|flaw| flaw.within(path))?,
        };
        if reading.model.is_some() && !matches!(trace, Self::Arrivals(_)) {
            notes.push("--model does not apply to this kind of trace, and all of it is replayed".into());
        }
        match &trace {
            Self::Arrivals(turns) if turns.is_empty() => Err(Error::Empty { path: path.into() }),
            Self::Conversations(all) if all.is_empty() => Err(Error::Empty { path: path.into() }),
            _ => Ok((trace, notes)),
        }
    }

    /// What a load means for this trace.
    pub fn load_unit(&self) -> &'static str {
        match self {
            Self::Arrivals(_) => "speed-up of arrivals",
            Self::Conversations(_) | Self::MultiTurn => "concurrent users",
            Self::SharedPrefix => "requests a second",
        }
    }

    /// A log may be larger than memory, so its first line decides.
    fn read(file: impl Read, reading: &Reading) -> Result<(Self, Vec<String>), Flaw> {
        let (mut file, mut start) = (BufReader::with_capacity(1 << 20, file), String::new());
        while start.trim().is_empty() && file.read_line(&mut start).map_err(unreadable)? > 0 {}
        let file = start.as_bytes().chain(file);
        let log = if log::is_line(&start) {
            Log::of_lines(file)?
        } else {
            match whole(file)? {
                text if log::is_document(&text) => Log::of_document(&text)?,
                text => return Self::parse(&text, reading),
            }
        };
        log.into_turns(reading).map(|(turns, notes)| (Self::Arrivals(turns), notes))
    }

    fn parse(text: &str, reading: &Reading) -> Result<(Self, Vec<String>), Flaw> {
        let arrivals = match text.trim_start().chars().next() {
            None => return Ok((Self::Arrivals(vec![]), vec![])),
            Some('{') if agents::recognises(text) => {
                return Ok((Self::conversations(vec![agents::parse(text, reading)?]), vec![]));
            }
            Some('{') => mooncake::parse(text)?,
            Some(_) => table::parse(text)?,
        };
        arrivals.into_turns(reading).map(|(turns, notes)| (Self::Arrivals(turns), notes))
    }

    fn conversations(mut conversations: Vec<Vec<Turn>>) -> Self {
        conversations.retain(|turns| !turns.is_empty());
        Self::Conversations(conversations)
    }
}

fn whole(file: impl Read) -> Result<String, Flaw> {
    Ok(io::read_to_string(file).map_err(unreadable)?.replace("\r\n", "\n").replace('\r', "\n"))
}

fn unreadable(error: io::Error) -> Flaw {
    let is_binary = error.kind() == io::ErrorKind::InvalidData;
    Flaw::overall(if is_binary { "it is not text: save it as UTF-8".into() } else { error.to_string() })
}

/// Hidden files are left out: macOS puts a `._` file beside each one that it archives.
fn json_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        name.ends_with(".json") && !name.starts_with('.')
    });
    files.sort();
    Ok(files)
}
