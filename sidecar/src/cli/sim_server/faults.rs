//! The flags that make a simulated server fail. To crash or freeze one, send its process a signal.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use http::StatusCode;

use crate::{base::flags, cli::simulate::numbers::parse_share};

static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Status(StatusCode),
    /// A response is a 200 that holds only an error.
    ErrorEvent,
    /// A response breaks off at its first token.
    Reset,
    /// The engine is stopped. The server takes requests, and its page shows the last values.
    Hang,
    /// The engine has dropped its cache and parks requests, and its page says so.
    Sleep,
}

#[derive(Clone, Copy, Debug, Default, clap::Args)]
#[command(next_help_heading = "Faults")]
pub struct Faults {
    /// How to fail: a status from 400 to 599, error-event, reset, hang or sleep
    #[arg(long, value_name = "KIND", value_parser = parse)]
    fault: Option<Fault>,
    /// The share of requests that fail, where the kind allows [default: 1]
    #[arg(long, value_name = "SHARE", requires = "fault", value_parser = parse_share)]
    fault_share: Option<f64>,
    /// When the fault begins [default: at once]
    #[arg(long, value_name = "DURATION", requires = "fault", value_parser = flags::duration)]
    fault_after: Option<Duration>,
    /// How long the fault lasts [default: for ever]
    #[arg(long, value_name = "DURATION", requires = "fault", value_parser = flags::duration)]
    fault_for: Option<Duration>,
}

impl Faults {
    /// The clock starts with the first call.
    pub fn current(&self) -> Option<Fault> {
        let age = STARTED.elapsed().checked_sub(self.fault_after.unwrap_or_default())?;
        self.fault.filter(|_| self.fault_for.is_none_or(|length| age < length))
    }

    /// The fault that the next request meets.
    pub fn draw(&self) -> Option<Fault> {
        self.current().filter(|_| self.fault_share.is_none_or(|share| fastrand::f64() < share))
    }
}

fn parse(text: &str) -> Result<Fault, &'static str> {
    match text {
        "error-event" => Ok(Fault::ErrorEvent),
        "reset" => Ok(Fault::Reset),
        "hang" => Ok(Fault::Hang),
        "sleep" => Ok(Fault::Sleep),
        _ => (text.parse().ok())
            .filter(|status: &StatusCode| (400..600).contains(&status.as_u16()))
            .map(Fault::Status)
            .ok_or("expected a status from 400 to 599, error-event, reset, hang or sleep"),
    }
}
