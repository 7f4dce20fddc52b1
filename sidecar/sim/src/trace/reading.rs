//! What a trace file leaves for its reader to say.

use std::time::Duration;

use super::TimeUnit;

#[derive(Clone, Debug)]
pub struct Reading {
    /// That of timestamps that are numbers. Without it the file's format and the numbers' size decide.
    pub time_unit: Option<TimeUnit>,
    /// A longer pause between the turns of a recorded conversation is cut to this.
    pub max_pause: Duration,
    /// Keeps only the requests for this model.
    pub model: Option<String>,
    /// Of a file with more requests than this, only the busiest stretch is kept.
    pub most_requests: Option<usize>,
}

impl Default for Reading {
    fn default() -> Self {
        Self { time_unit: None, max_pause: Duration::from_secs(30), model: None, most_requests: None }
    }
}
