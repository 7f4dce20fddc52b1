//! The flags that say which responses are in time.

use std::time::Duration;

use usher_picker::WhenLate;
use usher_sim::Slo;

use super::numbers::parse_share;
use crate::base::flags;

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "The SLO")]
pub struct Args {
    /// How long a first token may take
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = flags::duration)]
    slo_ttft: Duration,
    /// How much longer it may take for each 1,000 tokens of prompt
    #[arg(long, value_name = "DURATION", default_value = "62.5ms", value_parser = flags::duration)]
    slo_ttft_per_1k: Duration,
    /// How long each further token may take, on average. A response gets half a second on top
    #[arg(long, value_name = "DURATION", default_value = "50ms", value_parser = flags::duration)]
    slo_tpot: Duration,
    /// The share of requests, from 0 to 1, that --find keeps within the SLO
    #[arg(long = "slo-share", value_name = "SHARE", default_value_t = 0.9, value_parser = parse_share)]
    pub share: f64,
    /// Give usher the SLO as its default objective, with this whenLate: wait or refuse
    #[arg(long, value_name = "WHAT", value_parser = parse_when_late)]
    pub when_late: Option<WhenLate>,
}

impl Args {
    pub fn slo(&self) -> Slo {
        Slo { ttft: self.slo_ttft, ttft_per_1k: self.slo_ttft_per_1k, tpot: self.slo_tpot }
    }
}

/// To a simulated pool, a request that overflows is one that is refused.
fn parse_when_late(text: &str) -> Result<WhenLate, String> {
    match text.parse().map_err(|_| "expected wait or refuse")? {
        WhenLate::Overflow => Ok(WhenLate::Refuse),
        other => Ok(other),
    }
}
