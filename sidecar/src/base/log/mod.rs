//! The log. It speaks only when something changes.
//!
//! - error: usher cannot go on.
//! - warn: a fault has begun. See [`crate::base::fault`].
//! - info: a fault has ended, or the pool or the program has changed state.
//! - debug: a change that only someone looking for a bug wants.
//! - trace: anything that happens for each request or each refresh.

mod writer;

use std::{
    io::{self, IsTerminal as _},
    sync::{Arc, OnceLock},
    time::Duration,
};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    Layer as _, Registry,
    filter::Targets,
    fmt::{self, writer::BoxMakeWriter},
    layer::SubscriberExt as _,
    reload,
};

use self::writer::Writer;

/// How long the end of the process waits for its last lines to be written.
const LAST_WORDS: Duration = Duration::from_secs(2);

static WRITER: OnceLock<Arc<Writer>> = OnceLock::new();
static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

#[derive(Clone, Copy, Debug, clap::Args)]
#[group(id = "log")]
#[command(next_help_heading = "Log")]
pub struct Args {
    /// error, warn, info, debug or trace
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info", value_parser = parse_level)]
    pub log_level: LevelFilter,
    /// By default text on a terminal, and JSON otherwise
    #[arg(long, global = true, value_name = "FORMAT", default_value = "auto")]
    pub log_format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Auto,
    Text,
    Json,
}

impl Format {
    pub fn is_json(self) -> bool {
        self == Self::Json || self == Self::Auto && !io::stderr().is_terminal()
    }
}

pub fn start(args: Args) {
    let (filter, handle) = reload::Layer::new(only_ours(args.log_level));
    let writer = match Writer::start(io::stderr()) {
        Ok(writer) => BoxMakeWriter::new(WRITER.get_or_init(|| writer).clone()),
        Err(_) => BoxMakeWriter::new(io::stderr),
    };
    // A closed standard error must not take the sidecar down.
    let lines = fmt::layer().with_writer(writer).with_target(false).log_internal_errors(false);
    let lines = if args.log_format.is_json() {
        lines.json().flatten_event(true).boxed()
    } else {
        lines.with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).boxed()
    };
    if tracing::subscriber::set_global_default(Registry::default().with(filter).with(lines)).is_ok() {
        FILTER.get_or_init(|| handle);
    }
}

/// Call this before the process ends.
pub fn flush() {
    if let Some(writer) = WRITER.get() {
        writer.drain(LAST_WORDS);
    }
}

pub fn level() -> LevelFilter {
    LevelFilter::current()
}

pub fn set_level(level: LevelFilter) {
    // Reloading fails only if the log is gone.
    let _ = FILTER.get().map(|filter| filter.reload(only_ours(level)));
}

pub fn parse_level(name: &str) -> Result<LevelFilter, String> {
    match name.trim().to_ascii_lowercase().as_str() {
        "error" => Ok(LevelFilter::ERROR),
        "warn" | "warning" => Ok(LevelFilter::WARN),
        "info" => Ok(LevelFilter::INFO),
        "debug" => Ok(LevelFilter::DEBUG),
        "trace" => Ok(LevelFilter::TRACE),
        _ => Err("the level is one of error, warn, info, debug and trace".into()),
    }
}

/// Libraries are silent at every level: they log each retry, and their traces hold headers and bodies.
fn only_ours(level: LevelFilter) -> Targets {
    Targets::new().with_target("usher", level)
}
