//! Reads recorded traffic.

mod agents;
mod azure;
mod mooncake;
mod record;
#[cfg(test)]
mod tests;

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

pub use self::mooncake::{BLOCK_TOKENS as MOONCAKE_BLOCK_TOKENS, Record as MooncakeRecord};
use self::record::Flaw;
use crate::Turn;

const MAX_SPAN: Duration = Duration::from_secs(366 * 24 * 3600);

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
        Error::BadRecord { path: path.into(), line: self.line, problem: self.problem }
    }
}

impl Trace {
    /// Opens a generated trace by its name, or a file or folder by what it holds. `read` gives a file's text.
    pub fn open(path: &Path, read: impl Fn(&Path) -> io::Result<String>) -> Result<Self, Error> {
        let read = |path: &Path| read(path).map_err(|cause| Error::Unreadable { path: path.into(), cause });
        let trace = match path.to_str() {
            Some("shared-prefix") => Self::SharedPrefix,
            Some("multi-turn") => Self::MultiTurn,
            _ if path.is_dir() => {
                let files = json_files(path).map_err(|cause| Error::Unreadable { path: path.into(), cause })?;
                let parse = |file: &PathBuf| agents::parse(&read(file)?).map_err(|flaw| flaw.within(file));
                Self::conversations(files.iter().map(parse).collect::<Result<_, _>>()?)
            }
            _ => Self::parse(&read(path)?).map_err(|flaw| flaw.within(path))?,
        };
        match &trace {
            Self::Arrivals(turns) if turns.is_empty() => Err(Error::Empty { path: path.into() }),
            Self::Conversations(all) if all.is_empty() => Err(Error::Empty { path: path.into() }),
            _ => Ok(trace),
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

    fn parse(text: &str) -> Result<Self, Flaw> {
        match text.trim_start().chars().next() {
            None => Ok(Self::Arrivals(vec![])),
            Some('{') if agents::recognises(text) => Ok(Self::conversations(vec![agents::parse(text)?])),
            Some('{') => Self::arrivals(mooncake::parse(text)?),
            Some(_) => Self::arrivals(azure::parse(text)?),
        }
    }

    fn conversations(mut conversations: Vec<Vec<Turn>>) -> Self {
        conversations.retain(|turns| !turns.is_empty());
        Self::Conversations(conversations)
    }

    /// Takes turns in any order and from any epoch, each with its line.
    fn arrivals(mut turns: Vec<(usize, Turn)>) -> Result<Self, Flaw> {
        turns.sort_by_key(|(_, turn)| turn.pause);
        let (first_line, start) = turns.first().map(|(line, turn)| (*line, turn.pause)).unwrap_or_default();
        let rebase = |(line, turn): (usize, Turn)| match turn.pause - start {
            pause if pause <= MAX_SPAN => Ok(Turn { pause, ..turn }),
            _ => Err(Flaw { line, problem: format!("its time is over a year after that of line {first_line}") }),
        };
        turns.into_iter().map(rebase).collect::<Result<_, _>>().map(Self::Arrivals)
    }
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
