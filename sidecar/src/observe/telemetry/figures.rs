//! What is measured of one model's requests, under usher's names and the Go picker's alike.

use super::{
    exposition::{Exposition, Labels},
    histogram::{Histogram, LATENCY, TOKEN_TIME, TOKENS},
    record::{Outcome, Record},
};

#[derive(Clone, Debug)]
pub struct Figures {
    /// In the order of [`Outcome::ALL`].
    pub outcomes: [u64; Outcome::ALL.len()],
    duration: Histogram,
    first_token: Histogram,
    time_per_token: Histogram,
    input_tokens: Histogram,
    output_tokens: Histogram,
    cached_tokens: Histogram,
}

/// What to call each histogram.
#[derive(Debug)]
pub struct Names {
    pub duration: &'static str,
    pub first_token: &'static str,
    pub time_per_token: &'static str,
    pub input_tokens: &'static str,
    pub output_tokens: &'static str,
    pub cached_tokens: &'static str,
}

impl Default for Figures {
    fn default() -> Self {
        Self {
            outcomes: Default::default(),
            duration: Histogram::new(LATENCY),
            first_token: Histogram::new(LATENCY),
            time_per_token: Histogram::new(TOKEN_TIME),
            input_tokens: Histogram::new(TOKENS),
            output_tokens: Histogram::new(TOKENS),
            cached_tokens: Histogram::new(TOKENS),
        }
    }
}

impl Figures {
    pub fn count(&mut self, record: &Record) {
        self.outcomes[record.outcome.unwrap_or(Outcome::Abandoned) as usize] += 1;
        // Errors are quick, and would make an outage look like a gain in speed.
        self.duration.observe(record.is_served().then_some(record.duration.as_secs_f64()));
        self.first_token.observe(record.first_token.map(|time| time.as_secs_f64()));
        self.time_per_token.observe(record.time_per_token().map(|time| time.as_secs_f64()));
        self.input_tokens.observe(record.usage.prompt_tokens.map(f64::from));
        self.output_tokens.observe(record.usage.output_tokens.map(f64::from));
        self.cached_tokens.observe(record.usage.cached_tokens.map(f64::from));
    }

    /// `first_token_labels` are added to that histogram alone.
    pub fn write(&self, out: &mut Exposition, names: &Names, labels: Labels, first_token_labels: Labels) {
        let help = "Time from arrival to the first byte of a streamed response, the wait in the picker included.";
        out.histogram(names.first_token, &[labels, first_token_labels].concat(), &self.first_token, help);
        for (name, histogram, help) in [
            (names.duration, &self.duration, "Time from arrival to the end of a served request."),
            (names.time_per_token, &self.time_per_token, "Mean time between the tokens of a streamed response."),
            (names.input_tokens, &self.input_tokens, "Tokens in a prompt, where the response says."),
            (names.output_tokens, &self.output_tokens, "Tokens in a response, where it says."),
            (names.cached_tokens, &self.cached_tokens, "Tokens of a prompt that were cached, where the response says."),
        ] {
            out.histogram(name, labels, histogram, help);
        }
    }
}
